"""A model behind an API: its requests, its log-probabilities, and its cache, batches and streams."""
