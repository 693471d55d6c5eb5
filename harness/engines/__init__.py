"""One package an engine. `engine.py` is its light half; only `harness.registry` names it."""
