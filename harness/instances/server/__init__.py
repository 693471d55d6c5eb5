"""A model behind an HTTP server: one that is already running, or one that the harness starts."""
