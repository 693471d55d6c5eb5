"""Matrices with a `.scale` beside them. The converter keeps a checkpoint's NVFP4 and FP8 so."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from harness.engines.llama_cpp.file import Gguf, GgufTensor, tensor_types
from harness.engines.llama_cpp.tensor_types import CASTS, dequantize
from harness.golden.sketch import Floats
from harness.weights.grids import FP4, FP8, WHOLE, GridType, InputRounding
from harness.weights.source import Rows, Tensor
from harness.weights.types import TensorType, rows_where

GRID_LEVELS = {"NVFP4": FP4, "F8_E4M3": FP8}
_NVFP4_GROUP, _NVFP4_SCALES, _TWO_ONES = 16, 4, 0x22  # a block starts with its scales; a byte of two values of 1


def with_its_scale(tensor: Tensor, stored: GgufTensor, file: Gguf) -> Tensor:
    """The matrix as llama.cpp applies it."""
    if not (scale := file.scale_of(stored)):
        return tensor
    by_row = np.broadcast_to(_values(scale), tensor.rows)[:, None]
    kind = _grid(stored, file, by_row) if stored.type in GRID_LEVELS else _Scaled(tensor.type, stored.type)
    kind.round_inputs = tensor.type.round_inputs
    return replace(tensor, type=kind, read=lambda rows: tensor.read(rows) * by_row[rows])


def scale_names(file: Gguf) -> set[str]:
    """The tensors that are a part of a matrix, and none of the reference's."""
    scaled = (x.name.removesuffix("weight") for x in file.tensors.values() if file.scale_of(x))
    return {start + end for start in scaled for end in ("scale", "input_scale")}


def _grid(stored: GgufTensor, file: Gguf, by_row: Floats) -> GridType:
    content, levels = stored.content().reshape(len(by_row), -1), GRID_LEVELS[stored.type]
    group = (1, _NVFP4_GROUP) if levels is FP4 else (1 if len(stored.shape) == 3 else WHOLE, WHOLE)

    def of_blocks(rows: Rows) -> tuple[Floats, float]:
        ones = np.array(content[rows])
        ones.reshape(-1, tensor_types()[stored.type][2])[:, _NVFP4_SCALES:] = _TWO_ONES
        return dequantize(ones, stored.type) * by_row[rows], 0

    scales: Callable[[Rows], tuple[Floats, float]] = of_blocks if levels is FP4 else lambda rows: (by_row[rows], 0)
    of_inputs = file.tensors.get(stored.name.removesuffix("weight") + "input_scale")  # which a GPU's kernels use
    # The converter writes 1 where the checkpoint has none.
    largest = float(_values(of_inputs).max()) if of_inputs else 1
    inputs = InputRounding(levels, group, scale=largest) if largest != 1 else None
    return GridType(levels, group, True, scales, inputs=inputs)


def _values(tensor: GgufTensor) -> Floats:
    return np.asarray(dequantize(tensor.content(), tensor.type)[0])


class _Scaled(TensorType):
    """Any other type. What it was made of is the reference's over the scale, which is not known to the last place."""

    by_rows = True

    def __init__(self, kind: TensorType, ggml_name: str) -> None:
        self._kind, self.name, self.bound, self.block = kind, kind.name, kind.bound, kind.block
        self.deterministic, self._step = ggml_name in CASTS, 2.0**-21 if ggml_name == "F32" else 2.0**-7

    def changed_rows(self, expected: Floats, values: Floats) -> list[int] | None:
        allowed = self._step * (np.abs(expected) + 0.01 * np.abs(expected).mean())
        return rows_where(np.abs(values - expected) > allowed) if self.deterministic else None

    def rows_out_of_order(self, expected: Floats, values: Floats) -> list[int]:
        return self._kind.rows_out_of_order(expected, values)
