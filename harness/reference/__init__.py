"""The reference: a whole transformers model, which is seeded, loaded, run, rounded and recorded."""
