"""vLLM, as a server that is running already or that the harness starts."""
