"""Faults to plant, for the tests and for the power benchmark."""
