"""Holds each stored range of a static graph's activations to the real ones, which the graph gives in float32."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from harness.engines.onnxruntime.graphs import Graph
from harness.engines.onnxruntime.quantized import static_rounding
from harness.engines.onnxruntime.rewriting import sites_of, without_rounded_activations
from harness.weights.calibrated import range_fault

_SAMPLED = 4096  # values of each pass


class RangeWatch:
    def __init__(self, graph: Graph) -> None:
        self.model, outer = (
            without_rounded_activations(graph),
            {x for node in graph.model.graph.node for x in node.output},
        )
        self._sites = {
            name: (x, static_rounding(graph, x.node)) for x in sites_of(graph) if (name := x.node.output[0]) in outer
        }
        self.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._sites)
        self._seen: dict[str, list[NDArray[Any]]] = {name: [] for name in self._sites}

    def look_at(self, outputs: dict[str, NDArray[Any]]) -> None:
        for name, seen in self._seen.items():
            if (values := outputs[name].ravel()).size:
                seen.append(np.r_[values[:: values.size // _SAMPLED | 1], values.min(), values.max()])

    @property
    def found(self) -> list[str]:
        faults = []
        for name, (site, rounding) in self._sites.items():
            values = np.concatenate([*self._seen[name], np.zeros(1, np.float32)])
            if rounding and (fault := range_fault(rounding, values, float(values.min()), float(values.max()))):
                faults.append(f"an activation scale of {site.module} {fault}")
        return faults
