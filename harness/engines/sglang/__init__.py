"""SGLang: a server that is running already, or one that the harness starts on a cell's ranks."""
