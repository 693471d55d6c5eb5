"""vLLM, as a server that is running already."""
