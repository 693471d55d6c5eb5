"""Shows the hidden states inside a graph, for `explain`."""

import copy
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from harness.engines.onnxruntime.graphs import attributes
from harness.golden.sketch import Floats

# A module's output comes from one of these.
_OF_STATES = ("Add", "Mul", "MatMul", "MatMulNBits", "Gemm", "Gather", "Reshape", "Normalization", "Attention", "MoE")


class InnerWatch:
    """Keeps each value of this width that the watched graphs compute."""

    def __init__(self, width: int) -> None:
        self._width = width
        self.values: list[Floats] = []

    def showing(self, model: Any) -> Any:
        """The model with more outputs. Of a merged decoder it keeps the first pass, as no value can leave an If."""
        model = copy.deepcopy(model)
        graph = model.graph
        nodes = [new for node in graph.node for new in _first_pass(node, graph)]
        del graph.node[:]
        graph.node.extend(nodes)
        given = {output.name for output in graph.output}
        names = [name for node in nodes if node.op_type.endswith(_OF_STATES) for name in node.output if name]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in given)
        return model

    def look_at(self, outputs: dict[str, NDArray[Any]]) -> None:
        states = (x for x in outputs.values() if x.dtype.kind == "f" and x.ndim > 1 and x.shape[-1] == self._width)
        self.values += [value.reshape(-1, self._width).astype(np.float32) for value in states]


def _first_pass(node: Any, graph: Any) -> list[Any]:
    if node.op_type != "If" or node.input[0] != "use_cache_branch":
        return [copy.deepcopy(node)]
    branch = attributes(node)["else_branch"]
    graph.initializer.extend(branch.initializer)
    pairs = zip((output.name for output in branch.output), node.output, strict=True)
    return [*copy.deepcopy(branch).node, *(onnx.helper.make_node("Identity", [x], [y]) for x, y in pairs if x != y)]
