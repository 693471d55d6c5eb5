"""Where a run's models come from: the reference, its golden, and each variant's files. It knows no cell."""
