"""Writes a corrected copy of an artifact whose settings, tokenizer, template or side files are wrong."""
