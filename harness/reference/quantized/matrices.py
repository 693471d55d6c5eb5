"""Takes each quantized matrix out of a checkpoint's tensors, and holds it to what the config says of it."""

import functools
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from harness.golden.checksums import layer_of
from harness.golden.sketch import Floats
from harness.protocol import Unsupported
from harness.reference.quantized.readers import READERS, Parts, Stored
from harness.weights.calibrated import cache_name
from harness.weights.grids import FP4, FP8, GridType, InputRounding
from harness.weights.schemes.base import Format, Scheme
from harness.weights.schemes.compressed import CompressedTensors
from harness.weights.schemes.native import BitsAndBytes
from harness.weights.source import Rows, Tensor

_ONE_AT_A_TIME = threading.Lock()
_PLAIN = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.bool)
_OTHER_SPELLINGS = {"scale": "weight_scale_inv", "qscale_weight": "weight_scale_inv", "qscale_act": "input_scale"}
# Stacked experts are one tensor, which has no module of its own. The names of its scales go on from its name.
_OF_A_STACK = {"scale_inv": "weight_scale_inv", "scale": "weight_scale"} | {
    x: x for x in ("weight_scale", "weight_scale_2", "input_scale", "activation_scale")
}
_CACHE_SCALE = re.compile(r"\.([kv])_scale$")


@dataclass(frozen=True)
class QuantizedMatrix:
    tensor: Tensor
    fault: str  # how it is not what the config says
    stack: str = ""  # the checkpoint's tensor, where this is one expert of it


def take_quantized(stored: dict[str, Any], scheme: Scheme) -> Iterator[QuantizedMatrix]:
    """Takes each quantized module's parts out of a checkpoint's tensors. Raises `Unsupported`."""
    scheme.check_installed()
    marks, bare = READERS[type(scheme)][0], _respell(stored)
    modules: dict[str, Parts] = {name[: name.index(x)]: {} for name in stored for x in marks if x in name}
    for name in list(stored):
        module = name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]
        if module in modules and not name.endswith(".bias"):
            modules[module][name.removeprefix(f"{module}.")] = stored.pop(name)
    for module, parts in modules.items():
        name, declared = module if module in bare else f"{module}.weight", scheme.format_of(module)
        if not (count := next((len(x) for x in parts.values() if x.ndim == 3), 0)):
            yield _matrix(name, parts, declared, scheme)
        for expert in range(count):
            own = {key: x[expert] if x.shape[:1] == (count,) else x for key, x in parts.items()}
            yield replace(_matrix(f"{name}[{expert}]", own, declared, scheme), stack=name)
        stored |= {f"{module}.{key}": parts[key] for key in (own if count else parts)}  # what no reader has taken


def take_cache_scales(stored: dict[str, Any], scheme: Scheme) -> dict[str, list[InputRounding]]:
    """Takes the scales of cached keys and values out of a checkpoint's tensors."""
    scales = {}
    for name in list(stored) if scheme.cache else ():
        if scheme.cache and (kind := _CACHE_SCALE.search(name)) and (layer := layer_of(name)) is not None:
            each = [InputRounding(scheme.cache, scale=x) for x in stored.pop(name).float().flatten().tolist()]
            scales[cache_name(layer, of_values=kind[1] == "v")] = each
    return scales


def refuse_unread(stored: dict[str, Any]) -> None:
    """Raises `Unsupported` for a packed matrix that no reader took. Loaded as it is, it would look like a fault."""
    for name, x in stored.items():
        if x.ndim > 1 and x.dtype not in _PLAIN and not name.endswith(("bias", "_proj_blocks", "_proj_scales")):
            kind = str(x.dtype).removeprefix("torch.")
            raise Unsupported(f"{name} is stored as {kind}, in a way that no config describes or the harness can read")


def _respell(stored: dict[str, Any]) -> set[str]:
    """Gives the scales of FP8 weights their usual names, and each stack a module. Returns those stacks."""
    stacks = set()
    for name in [name for name, x in stored.items() if x.ndim > 1 and x.element_size() == 1]:
        if name.endswith(".weight"):
            module = name.removesuffix("weight")
            renamed = {module + old: module + new for old, new in _OTHER_SPELLINGS.items()}
        elif stored[name].ndim == 3 and any(f"{name}_{old}" in stored for old in _OF_A_STACK):
            renamed = {name: f"{name}.weight"} | {f"{name}_{old}": f"{name}.{new}" for old, new in _OF_A_STACK.items()}
            stacks.add(name)
        else:
            continue
        stored |= {new: stored.pop(old) for old, new in renamed.items() if old in stored}
    return stacks


def _matrix(name: str, parts: Parts, declared: Format | None, scheme: Scheme) -> QuantizedMatrix:
    try:
        matrix = READERS[type(scheme)][1](parts, declared, scheme)
        kind = _with_inputs(replace(matrix.kind, moves=scheme.moves), declared, parts)
    except (LookupError, ValueError, RuntimeError, ArithmeticError) as error:
        raise Unsupported(f"{name} is not stored as the harness knows {scheme.name} to be ({error!r})") from error
    tensor = Tensor(name=name, shape=matrix.shape, type=kind, read=functools.partial(_rows, matrix))
    return QuantizedMatrix(tensor, _unlike_the_config(matrix, kind, declared, scheme))


def _rows(matrix: Stored, rows: Rows) -> Floats:
    with _ONE_AT_A_TIME:
        return _dequantized(matrix)[rows]


@functools.lru_cache(1)
def _dequantized(matrix: Stored) -> Floats:
    return np.asarray(matrix.whole().float().contiguous().numpy())


def _with_inputs(kind: GridType, declared: Format | None, parts: Parts) -> GridType:
    if not (declared and declared.inputs):
        return kind
    known = ("input_scale", "activation_scale", "input_global_scale")
    names = [name for name in known if name in parts and parts[name].numel() == 1]
    if not (declared.is_static and names):
        return replace(kind, inputs=declared.inputs)
    scale, zero = parts.pop(names[0]).float(), float(parts.pop("input_zero_point", 0))
    scale = 1 / scale if names[0] == "input_global_scale" else scale
    return replace(kind, inputs=replace(declared.inputs, scale=float(scale), zero=zero))


def _unlike_the_config(matrix: Stored, kind: GridType, declared: Format | None, scheme: Scheme) -> str:
    if not declared:
        return "is quantized, and quantization_config lists it among the layers that are not"
    if matrix.bits != declared.bits or (kind.name in (FP8.name, FP4.name)) != declared.is_float:
        return f"is stored as {kind.name}, and quantization_config says {declared.bits} bits"
    if declared.layout and matrix.layout != declared.layout:
        return f"is stored as {matrix.layout}, and by quantization_config a loader expects {declared.layout}"
    if declared.is_static and not (kind.inputs and kind.inputs.scale is not None):
        return "has no input scale, and quantization_config says that it is stored"
    if isinstance(scheme, BitsAndBytes):
        return (
            ""
            if matrix.bits == 8 or kind.name == scheme.name
            else f"is {kind.name}, and quantization_config says {scheme.name}"
        )
    sides = [
        [min(side or size, size) for side, size in zip(x, matrix.shape, strict=True)]
        for x in (kind.group, declared.group)
    ]
    if sides[0] != sides[1]:
        return "has a scale for each {} × {} weights, and quantization_config says {} × {}".format(*sides[0], *sides[1])
    if declared.symmetric and not kind.symmetric:
        return "has zero points, and quantization_config says that it is symmetric"
    return (
        "has no zero points, and quantization_config says that it has" if _lacks_zeros(kind, declared, scheme) else ""
    )


def _lacks_zeros(kind: GridType, declared: Format, scheme: Scheme) -> bool:
    return isinstance(scheme, CompressedTensors) and kind.symmetric and not declared.symmetric
