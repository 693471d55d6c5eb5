"""Results as data, and the forms in which they are shown."""
