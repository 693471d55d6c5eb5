"""Quantized weights in a graph: int8 with a scale for a tensor or a channel, and blocks of 2 to 8 bits."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.engines.onnxruntime.graphs import Graph, attributes, initializers, nodes
from harness.golden.sketch import Floats, Ids
from harness.weights.grids import GridType, InputRounding, by_groups, integers
from harness.weights.source import Rows, Tensor
from harness.weights.types import IntegerProduct, Kernels, TensorType, rows_where

INT8_PRODUCTS = 4  # the accuracy level at which MatMulNBits rounds its input
_FEWEST_STEPS = 62  # from zero to the largest value: `reduce_range` leaves 7 bits
BY_BATCH = InputRounding(integers(8), (0, 0), symmetric=False)  # DynamicQuantizeLinear's, padding included


class Int8Weights(TensorType):
    # With one scale for a whole tensor, an outlier makes every step coarse. The steps themselves are the sharp check.
    name, bound = "int8", 0.5

    def __init__(
        self, content: NDArray[Any], scale: Floats, inputs: InputRounding | None, outputs: InputRounding | None
    ) -> None:
        self._content, self._scale, self._inputs, self._outputs = content, scale, inputs, outputs
        self.round_inputs, self.round_outputs = inputs, outputs
        self.integer_product = self._product if inputs and content.dtype == np.int8 else None

    def of_rows(self, rows: Ids) -> TensorType:
        return Int8Weights(self._content[rows], self._scale[rows], self._inputs, self._outputs)

    def changed_rows(self, expected: Floats, values: Floats) -> list[int]:
        # A scale of 1 stands where all values are zero. A bias has its product's scale, and 32 bits.
        is_a_bias, error = self._content.dtype == np.int32, np.abs(values - expected)
        too_coarse = (self._scale * _FEWEST_STEPS > np.abs(expected).max()) & (expected != 0) & (self._scale != 1)
        return rows_where((error > 0.501 * self._scale + 2.0**-22 * np.abs(expected)) | (too_coarse & (not is_a_bias)))

    def _product(self, inputs: Floats) -> IntegerProduct:
        assert self._inputs
        rows, levels = inputs.reshape(-1, inputs.shape[-1]), self._inputs.levels
        step, zero = levels.spanning(rows.min(), rows.max(), symmetric=False)
        if self._inputs.scale is not None:
            step, zero = np.array(self._inputs.scale, np.float32), self._inputs.zero
        return IntegerProduct(np.rint(rows / (step or 1)) + zero - levels.low, self._content, self._scale[:, 0] * step)


class StaticAttention(Kernels):
    """Attention's own two products are in int8 too."""

    def round_attention(self, left: Floats, right: Floats, *, of_values: bool) -> tuple[Floats, Floats]:
        return BY_BATCH(left), BY_BATCH(right)


def rounds_attention(graph: Graph) -> bool:
    every, stored = nodes(graph.model), initializers(graph.model)
    activations = {x.output[0] for x in every if x.op_type == "DequantizeLinear" and x.input[0] not in stored}
    return any(node.op_type == "MatMul" and node.input[1] in activations for node in every)


def static_rounding(graph: Graph, node: Any) -> InputRounding | None:
    """That of a QuantizeLinear or a DequantizeLinear of activations."""
    stored = initializers(graph.model)
    if node.input[1] not in stored or (scale := graph.array(stored[node.input[1]])).size != 1:
        return None
    zero = graph.array(stored[node.input[2]]) if len(node.input) > 2 and node.input[2] else np.zeros((), np.uint8)
    signed = float(zero.item()) - (128 if zero.dtype == np.uint8 else 0)
    return replace(BY_BATCH, scale=float(scale.item()), zero=signed, symmetric=signed == 0)


def in_blocks(graph: Graph, node: Any) -> Tensor:
    """The weights of a MatMulNBits. Each byte has its first value in its lowest bits."""
    stored, given = initializers(graph.model), attributes(node)
    rows, width, bits, block = given["N"], given["K"], given.get("bits", 4), given["block_size"]
    packed, scales, zeros, groups = (graph.array(stored[x]) if x else None for x in [*node.input[1:], "", ""][:4])
    assert packed is not None and scales is not None

    def unpacked(content: NDArray[Any]) -> Floats:
        values = (content[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (1 << bits) - 1
        return np.asarray(values.reshape(len(content), -1), np.float32)

    middle, by_row, scales = 1 << bits - 1, packed.reshape(rows, -1), scales.astype(np.float32).reshape(rows, -1)
    if zeros is not None:
        zeros = zeros.reshape(rows, -1)
        zeros = (
            unpacked(zeros)[:, : scales.shape[1]] if zeros.dtype == np.uint8 else zeros.astype(np.float32)
        ) - middle
    spread = by_groups(scales, zeros, rows, (1, block), np.arange(width) // block if groups is None else groups)
    inputs = InputRounding(integers(8), (1, block)) if given.get("accuracy_level") == INT8_PRODUCTS else None

    def read(own: Rows) -> Floats:
        steps, offsets = spread(own)
        return np.asarray((unpacked(by_row[own])[:, :width] - middle - offsets) * steps)

    kind = GridType(integers(bits), (1, block), zeros is None, spread, inputs=inputs)
    return Tensor(name=node.input[1], shape=(rows, width), type=kind, read=read, file=graph.path.name)
