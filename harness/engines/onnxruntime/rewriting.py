"""Rewrites a quantized graph to compute in float32, on the same stored weights and scales."""

import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from harness.engines.onnxruntime.graphs import INTEGER_PRODUCTS, Graph, initializers, nodes, subgraphs

MATMUL = "MatMul"


@dataclass(frozen=True)
class Site:
    """An activation that a static graph rounds."""

    node: Any  # its QuantizeLinear
    operator: str  # that gives it, or `MATMUL` where a matrix multiplication gives or takes it
    module: str
    lacks_relu: bool  # the quantizer has dropped a ReLU, whose work the range does


def sites_of(graph: Graph) -> list[Site]:
    every, stored = nodes(graph.model), initializers(graph.model)
    giver = {name: node for node in every for name in node.output}
    takers: dict[str, list[Any]] = {}
    for node in every:
        for name in node.input:
            takers.setdefault(name, []).append(node)
    sites = []
    for node in (x for x in every if x.op_type == "QuantizeLinear" and x.input[0] not in stored):
        source = giver.get(node.input[0], node)
        beside = [source, *(x for again in takers.get(node.output[0], ()) for x in takers.get(again.output[0], ()))]
        product = next((x for x in beside[::-1] if x.op_type in (MATMUL, "Gemm")), None)
        module = ".".join((product or source).name.strip("/").split("/")[:-1]) or (product or source).name
        lacks_relu = "Relu" in node.input[0].rpartition("/")[2] and source.op_type != "Relu"
        sites.append(Site(node, MATMUL if product else source.op_type, module or node.input[0], lacks_relu))
    return sites


def without_rounded_activations(graph: Graph, kept: Collection[str] = ()) -> Any:
    """A static graph still rounds those of the `kept` operators."""
    model = copy.deepcopy(graph.model)
    dropped = {site.node.output[0]: site for site in sites_of(graph) if site.operator not in kept}
    for each in list(subgraphs(model.graph))[::-1]:  # the innermost first, as writing a node copies its branches
        rewritten = [new for node in each.node for new in _in_float32(node, dropped)]
        del each.node[:], each.value_info[:]
        each.node.extend(rewritten)
    return model


def _in_float32(node: Any, dropped: dict[str, Site]) -> Iterator[Any]:
    make, real = onnx.helper.make_node, onnx.TensorProto.FLOAT
    if node.op_type == "DynamicQuantizeLinear":
        values, scale, _ = node.output
        yield make("Identity", node.input, [values])
        yield make("Constant", [], [scale], value=onnx.numpy_helper.from_array(np.array(1, np.float32)))
    elif node.op_type in INTEGER_PRODUCTS:
        weight, result = f"{node.output[0]}/weight", node.output[0]
        yield make("Cast", [node.input[1]], [weight], to=real)
        if len(node.input) > 3 and node.input[3]:
            yield make("Cast", [node.input[3]], [f"{result}/zero"], to=real)
            yield make("Sub", [weight, f"{result}/zero"], [weight := f"{result}/centred"])
        product = make(INTEGER_PRODUCTS[node.op_type], [node.input[0], weight], [result])
        product.attribute.extend(node.attribute)
        yield product
    elif node.op_type == "QuantizeLinear" and (site := dropped.get(node.output[0])):
        yield make("Relu" if site.lacks_relu else "Identity", node.input[:1], node.output)
    elif node.op_type == "DequantizeLinear" and node.input[0] in dropped:
        yield make("Identity", node.input[:1], node.output)
    else:
        for attribute in (x for x in node.attribute if node.op_type == "MatMulNBits" and x.name == "accuracy_level"):
            attribute.i = 1
        yield node
