"""Reads the matrices of a quantized checkpoint."""
