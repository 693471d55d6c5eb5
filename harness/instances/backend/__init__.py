"""A model that a backend has loaded in the worker's own process."""
