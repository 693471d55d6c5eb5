"""The reference: a whole transformers model, run in plain ways."""
