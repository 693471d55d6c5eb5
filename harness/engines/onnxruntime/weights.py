"""An export's tensors. Exporters drop their names, so only shapes narrow the search for the reference's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.engines.onnxruntime.graphs import (
    INTEGER_PRODUCTS,
    QUANTIZED,
    STATIC_INT8,
    Graph,
    attributes,
    initializers,
    nodes,
    read_graph,
    rope_tables,
)
from harness.engines.onnxruntime.layout import Layout
from harness.engines.onnxruntime.quantized import BY_BATCH, Int8Weights, in_blocks, static_rounding
from harness.golden.sketch import Floats
from harness.protocol import Unsupported
from harness.weights.grids import InputRounding
from harness.weights.source import Rows, Tensor, WeightSource
from harness.weights.types import FLOAT16, FLOAT32, TensorType, rows_where


class OnnxWeights(WeightSource):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @property
    def folds_batch_norms(self) -> bool:
        operators = {node.op_type for path in self._layout.graphs for node in nodes(read_graph(path).model)}
        return "BatchNormalization" not in operators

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


@dataclass(frozen=True)
class _Int8Parts:
    scale: str
    zero: str
    axis: int | None = None  # along which the scales lie, where the graph says that
    inputs: InputRounding | None = None
    outputs: InputRounding | None = None


def _tensors(graph: Graph) -> Iterator[Tensor]:
    stored, every, int8 = initializers(graph.model), nodes(graph.model), _int8_parts(graph)
    given = {node.output[0]: node.input[0] for node in every if node.op_type == "DequantizeLinear"}
    looked_up = {given.get(node.input[0], node.input[0]) for node in every if node.op_type == "Gather"}
    added = {name for node in every if node.op_type == "Add" for name in node.input}  # zeros may stand for no bias
    blocks = {node.input[1]: node for node in every if node.op_type == "MatMulNBits"}
    of_others = {name for names in rope_tables(graph.model) for name in names}
    of_others |= {name for node in blocks.values() for name in node.input[1:5]}
    of_others |= {name for parts in int8.values() for name in (parts.scale, parts.zero)}

    def tensor(name: str, content: NDArray[Any], *scale_and_zero: Floats) -> Tensor:
        def read(rows: Rows) -> Floats:
            values = content[rows].astype(np.float32)
            return (values - scale_and_zero[1][rows]) * scale_and_zero[0][rows] if scale_and_zero else values

        kind: TensorType = _ExportedFloat16() if content.dtype == np.float16 else FLOAT32
        if scale_and_zero:
            kind = Int8Weights(content, scale_and_zero[0], int8[name].inputs, int8[name].outputs)
        is_lookup = name in looked_up
        return Tensor(name=name, shape=content.shape, type=kind, read=read, is_lookup=is_lookup, file=graph.path.name)

    yield from (in_blocks(graph, node) for node in blocks.values())
    for name, initializer in stored.items():
        if name in of_others or not initializer.dims or 0 in initializer.dims:
            continue
        parts = [graph.array(initializer)]
        if parts[0].ndim > 2:
            parts[0] = parts[0].reshape(next((size for size in parts[0].shape if size > 1), 1), -1).squeeze()
        if own := int8.get(name):
            zero = graph.array(stored[own.zero]) if own.zero in stored else np.zeros(())
            parts += [_along(each, parts[0].shape, own.axis) for each in (graph.array(stored[own.scale]), zero)]
        elif parts[0].dtype.kind != "f" or not parts[0].ndim or (name in added and not parts[0].any()):
            continue
        yield tensor(name, *parts)
        if parts[0].ndim == 2:
            yield tensor(name, *(part.T for part in parts))


def _int8_parts(graph: Graph) -> dict[str, _Int8Parts]:
    stored, every = initializers(graph.model), nodes(graph.model)
    if graph.scheme != STATIC_INT8:
        multiplied = {node.input[1] for node in every if node.op_type in INTEGER_PRODUCTS}
        stems = {
            name: stem
            for name in stored
            if (stem := name.removesuffix(QUANTIZED)) != name and f"{stem}_scale" in stored
        }
        return {
            name: _Int8Parts(f"{stem}_scale", f"{stem}_zero_point", inputs=BY_BATCH if name in multiplied else None)
            for name, stem in stems.items()
        }
    dequantized = {node.output[0]: node for node in every if node.op_type == "DequantizeLinear"}
    rounded = {node.input[0]: node for node in every if node.op_type == "QuantizeLinear"}
    products = {node.input[1]: node for node in every if node.op_type in ("MatMul", "Gemm")}
    found = {}
    for name, node in ((name, node) for name, node in dequantized.items() if node.input[0] in stored):
        ends = (
            (dequantized.get(products[name].input[0]), rounded.get(products[name].output[0]))
            if name in products
            else ()
        )
        roundings = [static_rounding(graph, end) if end else None for end in ends]
        found[node.input[0]] = _Int8Parts(
            node.input[1], [*node.input, ""][2], attributes(node).get("axis", 1), *roundings
        )
    return found


def _along(values: NDArray[Any], shape: tuple[int, ...], axis: int | None) -> NDArray[Any]:
    """Spreads one scale for the tensor, or one for each output, over all of its values."""
    by_row = values.size > 1 and len(shape) > 1 and (values.size != shape[-1] or axis == 0)
    return np.broadcast_to(values.astype(np.float32).reshape((-1, 1) if by_row else -1), shape)
