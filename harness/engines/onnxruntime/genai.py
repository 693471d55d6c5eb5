"""What is particular to onnxruntime-genai's exports: their config, and their tables for RoPE."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.core.finding import OUTPUT, Finding, checked, harmless, not_examined
from harness.engines.onnxruntime.graphs import Graph, initializers, rope_tables
from harness.golden.declared import Declared, end_ids_in
from harness.inventory import settings
from harness.inventory.side_files import stops
from harness.support.files import read_table

CONFIG = "genai_config.json"
_SETTINGS = {
    "vocab_size": settings.VOCABULARY,
    "head_size": settings.HEAD_WIDTH,
    "hidden_size": settings.WIDTH,
    "num_attention_heads": settings.HEADS,
    "num_hidden_layers": settings.LAYERS,
    "num_key_value_heads": settings.KEY_VALUE_HEADS,
}
_UNUSED = ("bos_token_id", "pad_token_id", "type", "session_options")
_ANGLE_ERROR = 0.05  # of float32's angles at a hundred thousand positions


def config_items(file: Path, graph: Graph, reference: Declared) -> Iterator[Finding]:
    config = read_table(file)
    model = dict(config.get("model", {}))
    yield stops(f"{CONFIG}: eos_token_id", end_ids_in(model), reference)
    model.pop("eos_token_id", None)
    for key, value in (model.pop("decoder", {}) | model).items():
        name = f"{CONFIG}: {key}"
        if key in _SETTINGS:
            yield settings.held_to(name, value, _SETTINGS[key], reference)
        elif key == "context_length":
            yield settings.context_length(name, value, reference)
        elif key in _UNUSED:
            yield harmless(name, "the model's output does not depend on it")
        elif _names_the_graphs_own(key, value, graph):
            yield checked(name, OUTPUT)
        else:
            yield not_examined(name)
    for key, value in config.get("search", {}).items():
        yield settings.serving_default(f"{CONFIG}: {key}", value, reference.generation.get(key))
    yield from (not_examined(f"{CONFIG}: {key}") for key in config.keys() - {"model", "search"})


def _names_the_graphs_own(key: str, value: Any, graph: Graph) -> bool:
    if key in ("inputs", "outputs"):
        return all(name.replace("%d", "0") in getattr(graph, key) for name in value.values())
    return key == "filename" and bool(value == graph.path.name)


def table_items(graph: Graph) -> Iterator[Finding]:
    """Inputs reach only a table's start. The rest has to go on turning as that does."""
    stored = initializers(graph.model)
    for names in rope_tables(graph.model):
        cosines, sines = (graph.array(stored[name]).astype(np.float32) for name in names)
        turns, name = cosines + 1j * sines, f"the tables {' and '.join(names)}"
        is_regular = np.abs(turns[1:] - turns[:-1] * turns[1] / turns[0]).max() <= _ANGLE_ERROR
        yield checked(name, OUTPUT) if is_regular else not_examined(name, "their angles do not grow evenly")
