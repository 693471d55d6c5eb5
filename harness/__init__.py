"""Checks that a converted or sharded model is still the same model."""
