"""Answers of several hundred tokens, which reach speculative decoding, batched kernels and a growing cache."""
