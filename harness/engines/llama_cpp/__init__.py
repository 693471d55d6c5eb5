"""llama.cpp, and its GGUF files."""
