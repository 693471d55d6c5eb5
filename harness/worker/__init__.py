"""A worker's process, and its jobs."""
