"""Finds the cause of a server's wrong numbers, by planting each known fault in the reference."""
