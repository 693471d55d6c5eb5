"""Jobs that touch a model: JSON in, files out. The only place that imports the model libraries."""
