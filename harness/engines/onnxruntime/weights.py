"""An export's tensors. Exporters drop their names, so only shapes narrow the search for the reference's."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.engines.onnxruntime.graphs import QUANTIZED, Graph, initializers, nodes, read_graph, rope_tables
from harness.engines.onnxruntime.layout import Layout
from harness.protocol import Unsupported
from harness.trace.sketch import Floats, Ids
from harness.weights.source import Rows, Tensor, WeightSource
from harness.weights.types import FLOAT16, FLOAT32, IntegerProduct, TensorType, rows_where

_FEWEST_STEPS = 62  # from zero to the largest value: `reduce_range` leaves 7 bits


class OnnxWeights(WeightSource):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """Each matrix comes twice, as it is stored and transposed."""
        graphs = [read_graph(path) for path in self._layout.graphs]
        for graph in (graph for graph in graphs if not graph.can_be_simulated):
            raise Unsupported(f"{graph.path.name} uses {graph.scheme}, whose rounding the harness cannot simulate")
        tensors = (tensor for graph in graphs for tensor in _tensors(graph))
        return {f"{tensor.file}/{tensor.name}/{number}": tensor for number, tensor in enumerate(tensors)}


class _ExportedFloat16(TensorType):
    name, bound = FLOAT16.name, FLOAT16.bound

    def changed_rows(self, expected: Floats, values: Floats) -> list[int]:
        # Converters lift what float16 would flush to zero up to 1e-7.
        return rows_where(np.abs(values - expected) > 2.0**-11 * np.abs(expected) + 2e-7)


class _DynamicInt8(TensorType):
    # With one scale for a whole tensor, an outlier makes every step coarse. The steps themselves are the sharp check.
    name, bound = "int8", 0.5

    def __init__(self, content: NDArray[Any], scale: Floats, *, multiplied: bool) -> None:
        self._content, self._scale = content, scale
        if multiplied:
            self.round_inputs = _to_uint8
            self.integer_product = self._product if content.dtype == np.int8 else None

    def of_rows(self, rows: Ids) -> TensorType:
        return _DynamicInt8(self._content[rows], self._scale[rows], multiplied=bool(self.round_inputs))

    def changed_rows(self, expected: Floats, values: Floats) -> list[int]:
        # A scale of 1 stands where all values are zero.
        too_coarse = (self._scale * _FEWEST_STEPS > np.abs(expected).max()) & (expected != 0) & (self._scale != 1)
        return rows_where((np.abs(values - expected) > 0.501 * self._scale) | too_coarse)

    def _product(self, inputs: Floats) -> IntegerProduct:
        step, rows = _step(inputs), inputs.reshape(-1, inputs.shape[-1])
        unsigned = np.rint(rows / step) + np.rint(-min(rows.min(), 0) / step)
        return IntegerProduct(unsigned, self._content, self._scale[:, 0] * step)


def _tensors(graph: Graph) -> Iterator[Tensor]:
    stored, every = initializers(graph.model), nodes(graph.model)
    looked_up = {node.input[0] for node in every if node.op_type == "Gather"}
    added = {name for node in every if node.op_type == "Add" for name in node.input}  # zeros may stand for no bias
    multiplied = {node.input[1] for node in every if node.op_type == "MatMulInteger"}

    def tensor(name: str, content: NDArray[Any], *scale_and_zero: Floats) -> Tensor:
        def read(rows: Rows) -> Floats:
            values = content[rows].astype(np.float32)
            return (values - scale_and_zero[1][rows]) * scale_and_zero[0][rows] if scale_and_zero else values

        kind: TensorType = _ExportedFloat16() if content.dtype == np.float16 else FLOAT32
        if scale_and_zero:
            kind = _DynamicInt8(content, scale_and_zero[0], multiplied=name in multiplied)
        is_lookup = name in looked_up
        return Tensor(name=name, shape=content.shape, type=kind, read=read, is_lookup=is_lookup, file=graph.path.name)

    tables = {name for names in rope_tables(graph.model) for name in names}
    for name, initializer in stored.items():
        if (
            name in tables
            or not initializer.dims
            or 0 in initializer.dims
            or name.removesuffix("_scale") + QUANTIZED in stored
        ):
            continue
        stem, parts = name.removesuffix(QUANTIZED), [graph.array(initializer)]
        if parts[0].ndim > 2:
            parts[0] = parts[0].reshape(next((size for size in parts[0].shape if size > 1), 1), -1).squeeze()
        if stem != name and f"{stem}_scale" in stored:
            zero = graph.array(stored[f"{stem}_zero_point"]) if f"{stem}_zero_point" in stored else np.zeros(())
            parts += [_along(each, parts[0].shape) for each in (graph.array(stored[f"{stem}_scale"]), zero)]
        elif parts[0].dtype.kind != "f" or not parts[0].ndim or (name in added and not parts[0].any()):
            continue
        yield tensor(name, *parts)
        if parts[0].ndim == 2:
            yield tensor(name, *(part.T for part in parts))


def _along(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Spreads one scale for the tensor, or one for each output, over all of its values."""
    by_row = values.size > 1 and values.size != shape[-1]
    return np.broadcast_to(values.astype(np.float32).reshape((-1, 1) if by_row else -1), shape)


def _to_uint8(values: Floats) -> Floats:
    return np.asarray(np.rint(values / _step(values)) * _step(values), np.float32)


def _step(values: Floats) -> np.float32:
    """DynamicQuantizeLinear takes one range for the whole batch, padding included."""
    return np.float32((max(values.max(), 0) - min(values.min(), 0)) / 255 or 1)
