"""Runs in each of a server's ranks, and writes down what that rank holds.

It is copied beside the server, so it imports nothing of the harness.
"""

import gc
import json
import os
import re
from pathlib import Path
from typing import Any

FOLDER = "HARNESS_RANKS_FOLDER"
WORKER = "HARNESS_VLLM_WORKER"  # the class that vLLM would otherwise take


def report(config: dict[str, str]) -> None:
    """SGLang calls this for a hook once the model is loaded. Hooks do not run under CUDA graphs, so none is made."""
    import torch

    modules = [x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module) and hasattr(x, "load_weights")]
    _write(torch.distributed.get_rank(), _held(max(modules, key=lambda module: len(list(module.modules())))))


def __getattr__(name: str) -> type:
    """`Worker` is for vLLM's --worker-cls. Its base can be imported only where vLLM runs."""
    if name != "Worker":
        raise AttributeError(name)
    import pkgutil

    base: Any = pkgutil.resolve_name(os.environ[WORKER])

    class Worker(base):  # type: ignore[misc]
        def load_model(self, *args: Any, **kwargs: Any) -> None:
            _write(self.rank, {})
            super().load_model(*args, **kwargs)
            _write(self.rank, _held(self.get_model()))

    return Worker


def _write(rank: int, held: dict[str, Any]) -> None:
    (draft := Path(os.environ[FOLDER], f"draft-{rank}")).write_text(json.dumps(held | {"pid": os.getpid()}))
    draft.replace(draft.with_name(f"rank-{rank}.json"))


def _held(model: Any) -> dict[str, Any]:
    """Under the names of `Loaded`. A stage of a pipeline knows nothing of the size of the others."""
    held = whole = expert_count = 0
    split, seen, experts = [], set[int](), set[int]()
    for name, module in model.named_modules():
        own = [x for x in module.parameters(recurse=False) if id(x) not in seen]
        seen.update(map(id, own))
        size, parts = sum(x.numel() * x.element_size() for x in own), _parts(module)
        held, whole = held + size, whole + round(size * parts)
        if size and parts > 1:
            split.append(name)
        if size and (found := _experts(module)):
            experts, expert_count = experts | set(found[0]), found[1]
    stacks = [module for name, module in model.named_modules() if re.search(r"\.(layers|h|blocks)$", f".{name}")]
    stack: Any = max(stacks, key=lambda each: hasattr(each, "__len__") and len(each), default=[])
    layers = [number for number, layer in enumerate(stack) if any(True for _ in layer.parameters())]
    sizes = {"rank_bytes": held, "whole_bytes": whole, "split_layers": split}
    return sizes | {
        "layers": layers,
        "layer_count": len(stack),
        "experts": sorted(experts),
        "expert_count": expert_count,
    }


def _experts(module: Any) -> tuple[list[int], int] | None:
    """The routed experts that the module holds, and how many the layer has."""
    if hasattr(module, "moe_ep_rank") and hasattr(module, "num_local_experts"):  # SGLang's
        shared = getattr(module, "num_fused_shared_experts", 0)
        own = module.num_local_experts - shared
        return list(range(module.moe_ep_rank * own, (module.moe_ep_rank + 1) * own)), module.num_experts - shared
    if hasattr(module, "global_num_experts"):  # vLLM's, which maps the experts of other ranks to -1
        count, places = module.global_num_experts, getattr(module, "expert_map", None)
        return [x for x in range(count) if places is None or places[x] >= 0], count
    return None


def _parts(module: Any) -> float:
    """How many times larger the whole layer is than this rank's part of it."""
    if hasattr(module, "num_embeddings_per_partition"):
        return float(module.num_embeddings_padded / module.num_embeddings_per_partition)
    if hasattr(module, "moe_tp_size"):
        return float(module.moe_tp_size * module.moe_ep_size)
    if hasattr(module, "global_num_experts") and hasattr(module, "moe_config"):
        return float(module.moe_config.tp_size * module.moe_config.ep_size)
    if not hasattr(module, "input_size") or not hasattr(module, "output_size"):
        return 1
    weight = getattr(module, "weight", None)
    if weight is not None and weight.is_floating_point() and weight.numel():
        return float(module.input_size * module.output_size / weight.numel())
    # A packed weight's shape does not say how many values it has.
    inputs = getattr(module, "input_size_per_partition", module.input_size)
    outputs = getattr(module, "output_size_per_partition", module.output_size)
    return float(module.input_size * module.output_size / (inputs * outputs))
