"""Plants a fault in a loaded reference, for the controls of a limit and for a fault's signature."""

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harness.core.roundings import ADAPTER_SHARE, PlantedFault
from harness.golden.checksums import layer_of
from harness.golden.sketch import Floats
from harness.reference.weights import ModelWeights, reading_from
from harness.weights.source import Rows, Tensor, WeightSource, spread_rows

_RANK = 8
_SAMPLED_VALUES = 1 << 18


def can_take(model: Any, fault: PlantedFault) -> bool:
    if fault in (PlantedFault.HALF_POSITIONS, PlantedFault.TENTH_OF_THE_BASE):
        return bool(rope_frequencies(model))
    return bool(_changed_tensors(model, fault))


@contextlib.contextmanager
def planted(model: Any, fault: PlantedFault) -> Iterator[None]:
    """Modifies the model in place, so it has to be loaded again afterwards."""
    for frequencies in rope_frequencies(model):
        if fault is PlantedFault.HALF_POSITIONS:
            frequencies /= 2
        elif fault is PlantedFault.TENTH_OF_THE_BASE:
            frequencies *= 10 ** (torch.arange(len(frequencies), device=frequencies.device) / len(frequencies))
    source = WeightSource()
    source.tensors = _changed_tensors(model, fault)
    with reading_from(source, model):
        yield


def rope_frequencies(model: Any) -> list[Any]:
    return [x for name, x in model.named_buffers() if name.endswith("inv_freq") and "original" not in name]


def _changed_tensors(model: Any, fault: PlantedFault) -> dict[str, Tensor]:
    matrices = {name: x for name, x in ModelWeights(model).tensors.items() if x.width and layer_of(name) is not None}
    if fault is PlantedFault.FINE_TUNE:
        return {name: _with_an_adapter(tensor) for name, tensor in matrices.items()}
    if fault is not PlantedFault.ZEROED_EXPERT:
        return {}
    experts = {name: x for name, x in matrices.items() if ".experts.0." in name or (x.is_stack and "expert" in name)}
    layers = sorted({layer_of(name) or 0 for name in experts})
    return {name: _without_expert(x) for name, x in experts.items() if layer_of(name) == layers[len(layers) // 2]}


def _with_an_adapter(tensor: Tensor) -> Tensor:
    def read(rows: Rows) -> Floats:
        random = np.random.default_rng(zlib.crc32(tensor.name.encode()))
        left, right = (random.standard_normal(x, np.float32) for x in ((tensor.rows, _RANK), (_RANK, tensor.width)))
        sample = tensor.read(spread_rows(tensor.rows, _SAMPLED_VALUES // tensor.width))
        scale = ADAPTER_SHARE * np.sqrt(np.mean(sample**2) / _RANK)
        return np.asarray(tensor.read(rows) + np.float32(scale) * left[rows] @ right)

    return replace(tensor, read=read)


def _without_expert(tensor: Tensor) -> Tensor:
    is_kept = np.arange(tensor.rows) > 0 if tensor.is_stack else np.zeros(tensor.rows, bool)
    return replace(tensor, read=lambda rows: tensor.read(rows) * is_kept[rows, None])
