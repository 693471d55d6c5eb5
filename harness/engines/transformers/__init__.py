"""transformers, as a variant. As the reference, it lives in `harness.reference`."""
