"""Runs in each of SGLang's ranks, through its --forward-hooks, and writes down the weights that the rank holds.

It is copied beside the server, so it imports nothing of the harness.
"""

import gc
import json
import os
from pathlib import Path
from typing import Any


def report(config: dict[str, str]) -> None:
    """SGLang calls this for a hook once the model is loaded. Hooks do not run under CUDA graphs, so none is made."""
    import torch

    modules = [x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module) and hasattr(x, "load_weights")]
    model = max(modules, key=lambda module: len(list(module.modules())))
    held = whole = 0
    split, seen = [], set[int]()
    for name, module in model.named_modules():
        own = [x for x in module.parameters(recurse=False) if id(x) not in seen]
        seen.update(map(id, own))
        size, parts = sum(x.numel() * x.element_size() for x in own), _parts(module)
        held, whole = held + size, whole + round(size * parts)
        if size and parts > 1:
            split.append(name)
    rank = torch.distributed.get_rank()
    held_by_rank = {"pid": os.getpid(), "rank_bytes": held, "whole_bytes": whole, "split_layers": split}
    Path(config["folder"], f"rank-{rank}.json").write_text(json.dumps(held_by_rank))


def _parts(module: Any) -> float:
    """How many times larger the whole layer is than this rank's part of it."""
    if hasattr(module, "num_embeddings_per_partition"):
        return float(module.num_embeddings_padded / module.num_embeddings_per_partition)
    if hasattr(module, "moe_tp_size"):
        return float(module.moe_tp_size * module.moe_ep_size)
    if not hasattr(module, "input_size") or not hasattr(module, "output_size"):
        return 1
    weight = getattr(module, "weight", None)
    if weight is not None and weight.is_floating_point():
        return float(module.input_size * module.output_size / weight.numel())
    # A packed weight's shape does not say how many values it has.
    inputs = getattr(module, "input_size_per_partition", module.input_size)
    outputs = getattr(module, "output_size_per_partition", module.output_size)
    return float(module.input_size * module.output_size / (inputs * outputs))
