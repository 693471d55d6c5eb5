"""An export's tensors, laid out as the reference's. Exporters drop their names, so only shapes narrow the search."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from harness.engines.onnxruntime.graphs import FLOAT16, QUANTIZED, Graph, initializers, nodes, read_graph
from harness.engines.onnxruntime.layout import layout_of
from harness.protocol import Unsupported
from harness.reference.rounding import lost_to_saturation
from harness.trace.sketch import Floats
from harness.weights.source import FLOAT_BOUNDS, Candidate, WeightReader, rows_where

# With one scale for a whole tensor, an outlier makes every step coarse. The steps themselves are the sharp check.
_INT8_BOUND = 0.5
_FEWEST_STEPS = 62  # from zero to the largest value: `reduce_range` leaves 7 bits


class OnnxWeights(WeightReader):
    def __init__(self, path: Path, config: Any, options: Mapping[str, Any]) -> None:
        self._by_shape: dict[tuple[int, ...], list[Candidate]] = defaultdict(list)
        for graph in map(read_graph, layout_of(path).graphs):
            if not graph.can_be_simulated:
                raise Unsupported(f"{graph.path.name} uses {graph.scheme}, whose rounding the harness cannot simulate")
            self.computes_in_float16 |= graph.scheme == FLOAT16
            for shape, candidate in _candidates(graph):
                self._by_shape[shape].append(candidate)

    def candidates(self, name: str, shape: tuple[int, ...]) -> Iterator[Candidate]:
        return iter(self._by_shape[shape])


def _candidates(graph: Graph) -> Iterator[tuple[tuple[int, ...], Candidate]]:
    tensors, every = initializers(graph.model), nodes(graph.model)
    looked_up = {node.input[0] for node in every if node.op_type == "Gather"}
    multiplied = {node.input[1] for node in every if node.op_type == "MatMulInteger"}
    for name, tensor in tensors.items():
        stem = name.removesuffix(QUANTIZED)
        quantized = stem != name and f"{stem}_scale" in tensors
        if len(tensor.dims) not in (1, 2) or not (quantized or graph.array(tensor).dtype.kind == "f"):
            continue
        content, known = graph.array(tensor), {"name": name, "file": graph.path.name, "is_lookup": name in looked_up}
        parts: list[NDArray[Any]] = [content]
        if quantized:
            zero = graph.array(tensors[f"{stem}_zero_point"]) if f"{stem}_zero_point" in tensors else np.zeros(())
            parts += [_along(each, content.shape) for each in (graph.array(tensors[f"{stem}_scale"]), zero)]
        for laid_out in [parts, [part.T for part in parts]][: content.ndim]:
            candidate = _quantized(*laid_out, multiplied=name in multiplied) if quantized else _plain(*laid_out)
            yield laid_out[0].shape, candidate(**known)


def _along(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """One scale for the tensor, or one for each output."""
    by_row = values.size > 1 and values.size != shape[-1]
    return np.broadcast_to(values.astype(np.float32).reshape((-1, 1) if by_row else -1), shape)


def _plain(content: NDArray[Any]) -> "partial[Candidate]":
    def changed(expected: Floats, values: Floats) -> list[int]:
        if content.dtype != np.float16:
            return rows_where(values != expected)
        # Converters lift what float16 would flush to zero up to 1e-7.
        return rows_where(np.abs(values - expected) > 2.0**-11 * np.abs(expected) + 2e-7)

    return partial(
        Candidate,
        dtype=content.dtype.name,
        read=lambda rows: content[rows].astype(np.float32),
        bound=FLOAT_BOUNDS.get(content.dtype.name, FLOAT_BOUNDS["float32"]),
        changed_rows=changed,
        deterministic=True,
    )


def _quantized(content: NDArray[Any], scale: Floats, zero: Floats, *, multiplied: bool) -> "partial[Candidate]":
    def changed(expected: Floats, values: Floats) -> list[int]:
        # A scale of 1 stands where all values are zero.
        too_coarse = (scale * _FEWEST_STEPS > np.abs(expected).max()) & (expected != 0) & (scale != 1)
        return rows_where((np.abs(values - expected) > 0.501 * scale) | too_coarse)

    def saturation(inputs: Floats) -> Floats:
        step, rows = _step(inputs), inputs.reshape(-1, inputs.shape[-1])
        unsigned = np.rint(rows / step) + np.rint(-min(rows.min(), 0) / step)
        lost = lost_to_saturation(*(torch.from_numpy(np.ascontiguousarray(x, np.float32)) for x in (unsigned, content)))
        return np.ascontiguousarray((lost.numpy() * scale[:, :1] * step).T, np.float32)

    return partial(
        Candidate,
        dtype="int8",
        read=lambda rows: (content[rows].astype(np.float32) - zero[rows]) * scale[rows],
        bound=_INT8_BOUND,
        changed_rows=changed,
        deterministic=True,
        round_inputs=_to_uint8 if multiplied else None,
        saturation=saturation if multiplied and content.dtype == np.int8 else None,
    )


def _to_uint8(values: Floats) -> Floats:
    return np.asarray(np.rint(values / _step(values)) * _step(values), np.float32)


def _step(values: Floats) -> np.float32:
    """DynamicQuantizeLinear's: one range for the whole batch, padding included."""
    return np.float32((max(values.max(), 0) - min(values.min(), 0)) / 255 or 1)
