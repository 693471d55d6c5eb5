"""Sketches, traces and goldens, and their files. Shared by workers and the comparator."""
