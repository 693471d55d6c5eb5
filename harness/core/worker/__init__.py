"""The process that runs one step, and the fork server that starts it."""
