"""Finds where a float16 graph overflows. The CPU's provider hides that: it computes most operators in float32."""

import copy
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from harness.engines.onnxruntime.graphs import Graph
from harness.golden.golden import FLOAT16_MAX

# Infinity spoils what these give. A tanh only saturates, and a softmax takes minus infinity for a mask.
_SPOILT = ("ReduceMean", "ReduceSum", "ReduceL2", "MatMul", "Gemm", "Sqrt", "LayerNormalization", "Softmax")


class OverflowWatch:
    """The graph with more outputs. A value that leaves the graph has to be rounded to its declared type."""

    def __init__(self, graph: Graph) -> None:
        nodes = graph.model.graph.node
        feeding = {name for node in nodes if node.op_type.endswith(_SPOILT) for name in node.input}
        self._watched = {name: node for node in nodes for name in node.output if name in feeding}
        self._masked = {node.input[0] for node in nodes if node.op_type == "Softmax"}
        self.model = copy.deepcopy(graph.model)
        self.model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in self._watched if x not in graph.outputs)
        self.found: list[str] = []

    def look_at(self, outputs: dict[str, NDArray[Any]]) -> None:
        for name, node in self._watched.items():
            is_infinite = np.isposinf if name in self._masked else np.isinf
            if outputs[name].dtype == np.float16 and is_infinite(outputs[name]).any():
                module = ".".join(node.name.strip("/").split("/")[:-1]) or node.name or name
                self.found.append(
                    f"{module} overflows float16: its {node.op_type} goes past {FLOAT16_MAX:,.0f}. "
                    "The CPU hides that, and a GPU would not. Keep that module in float32"
                )
                return
