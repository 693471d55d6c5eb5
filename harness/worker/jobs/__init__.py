"""One module a kind of job. Each has `run(context, **arguments)`, and returns a JSON value."""
