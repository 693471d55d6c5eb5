"""A model behind an HTTP server: how it is asked, and how its answers are judged."""
