"""Limits, and the comparisons that several checks share. Arrays go in, and a frozen result comes out."""
