"""One package an engine. Nothing imports them: `harness.registry` loads each one's `engine.py` by name."""
