"""Running models. Each kind has an `Instance`, which lives in a worker, and a `Driver`, which the runner asks."""
