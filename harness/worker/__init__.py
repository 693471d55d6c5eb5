"""Runs the jobs that touch a model. Only this and the engines' heavy halves import the model libraries."""
