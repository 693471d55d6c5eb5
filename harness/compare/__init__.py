"""Judging: arrays in, a frozen result out. Nothing here prints, or touches files or processes."""
