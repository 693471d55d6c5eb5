"""Plumbing that every package uses: errors, files, the cache and words."""
