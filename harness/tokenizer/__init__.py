"""Tokenizers: how prompts become ids, and one comparison with the reference's for every engine."""
