"""What SGLang and vLLM share: each is a Python server that splits a checkpoint over its own ranks."""
