"""The merges of an adapter in its base's half precision, which is how people ship it.

The reference is the merge in float32. An artifact's tensor may be made from one of these instead, and is then held to
that one exactly. They differ from each other in the last place, as PEFT rounds some updates before it adds them.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from harness.weights.merges import CAST

# It lies beside the reference's weights, under a name that no loader takes for a shard.
_FILE = "half-merges.tensors"


def save(folder: Path, dtype: str, rounded: list[str], merges: Mapping[str, Mapping[str, Any]]) -> None:
    """`rounded` names the tensors that a cast to `dtype` changes. `merges` has those that differ from that cast."""
    tensors = {f"{merge}/{name}": x.contiguous() for merge, own in merges.items() for name, x in own.items()}
    safetensors.torch.save_file(tensors, folder / _FILE, {"dtype": dtype, "rounded": json.dumps(rounded)})


def attach(folder: Path, model: Any) -> None:
    """Gives each module of a merged reference its `half_merges`: by parameter and merge, a mapped tensor or a dtype."""
    if not (file := folder / _FILE).exists():
        return
    with safetensors.safe_open(file, "pt") as opened:
        described = opened.metadata()
    by_name: dict[str, dict[str, Any]] = {x: {CAST: described["dtype"]} for x in json.loads(described["rounded"])}
    for key, tensor in safetensors.torch.load_file(file).items():
        merge, _, name = key.partition("/")
        by_name.setdefault(name, {})[merge] = tensor
    for name, parameter in parameters_of(model).items():
        if name in by_name:
            module, own_name = parameter
            vars(module).setdefault("half_merges", {})[own_name] = by_name[name]


def parameters_of(model: Any) -> dict[str, tuple[Any, str]]:
    """The module that has each parameter, and its name there. The keys are the same whichever head the model has."""
    return {
        f"{prefix}.{name}".lstrip(".").removeprefix(f"{model.base_model_prefix}."): (module, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, _ in module.named_parameters(recurse=False)
    }
