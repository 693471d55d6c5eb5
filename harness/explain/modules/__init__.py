"""Finds the first of a model's modules whose output differs from the reference's."""
