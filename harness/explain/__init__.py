"""Hypotheses about a failed cell. Only what the numbers confirm is reported."""
