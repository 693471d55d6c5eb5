"""What is particular to onnxruntime-genai's exports: their config, and their tables for RoPE."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.core.finding import OUTPUT, Finding, checked, not_examined, out_of_scope
from harness.engines.onnxruntime.graphs import Graph, initializers, rope_tables
from harness.golden.declared import Declared, end_ids_in
from harness.inventory import generation, settings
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
_OF_ITS_LOOP = ("type", "session_options", "max_length", "early_stopping", "past_present_share_buffer")
_NOT_RUN = "only onnxruntime-genai's own loop reads it, and that is not run"
_OF_SAMPLING = ("temperature", "top_k", "top_p")
_ANGLE_ERROR = 0.05  # of float32's angles at a hundred thousand positions


def config_items(file: Path, graph: Graph, reference: Declared) -> Iterator[Finding]:
    config = read_table(file)
    model = dict(config.get("model", {}))
    yield generation.stops(f"{CONFIG}: eos_token_id", end_ids_in(model), reference)
    model.pop("eos_token_id", None)
    for key, value in (model.pop("decoder", {}) | model).items():
        name = f"{CONFIG}: {key}"
        if key in _SETTINGS:
            yield settings.held_to(name, value, _SETTINGS[key], reference)
        elif key == "context_length":
            yield settings.context_length(name, value, reference)
        elif key in ("bos_token_id", "pad_token_id"):
            yield generation.special_token(name, value, reference)
        elif key in _OF_ITS_LOOP:
            yield out_of_scope(name, _NOT_RUN)
        elif _names_the_graphs_own(key, value, graph):
            yield checked(name, OUTPUT)
        else:
            yield not_examined(name)
    yield from (search_item(key, config["search"], reference) for key in config.get("search", {}))
    yield from (not_examined(f"{CONFIG}: {key}") for key in config.keys() - {"model", "search"})


def search_item(key: str, search: dict[str, Any], reference: Declared) -> Finding:
    name = f"{CONFIG}: {key}"
    if key in _OF_ITS_LOOP or (key in _OF_SAMPLING and not search.get("do_sample")):
        return out_of_scope(name, _NOT_RUN)
    return (
        generation.decoding_default(name, key, search[key], reference)
        if key in generation.DEFAULTS
        else not_examined(name)
    )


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
