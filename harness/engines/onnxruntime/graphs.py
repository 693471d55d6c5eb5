"""Reads an ONNX graph: its weights, and the scheme by which it was quantized."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from harness.support.errors import HarnessError
from harness.support.files import read_table, refuse_impostor, stamp

FLOAT32, FLOAT16, DYNAMIC_INT8 = "float32", "float16", "dynamic int8"
STATIC_INT8, BLOCKS = "static int8", "blocks"
QUANTIZED = "_quantized"  # ONNX Runtime's quantizer names X's parts X_quantized, X_scale and X_zero_point
INTEGER_PRODUCTS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}  # each with its operator in float32
_SMALLEST_TABLE = 128  # the long probe reads this far into any table
_OTHER_SCHEMES = {
    "QMoE": "quantized experts",
    **dict.fromkeys(("QLinearMatMul", "QLinearAdd", "QLinearMul", "QGemm"), "static int8 as operators of their own"),
    "MatMulBnb4": "bitsandbytes' 4 bits",
    "GatherBlockQuantized": "embeddings in blocks",
    **dict.fromkeys(("QAttention", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"), "fused int8 operators"),
}


@dataclass(frozen=True)
class Graph:
    path: Path
    model: Any  # without its external data
    scheme: str

    @property
    def can_be_simulated(self) -> bool:
        return self.scheme in (FLOAT32, FLOAT16, DYNAMIC_INT8, STATIC_INT8, BLOCKS)

    @property
    def has_float16(self) -> bool:
        return any(
            x.data_type == onnx.TensorProto.FLOAT16 and len(x.dims) > 1 for x in initializers(self.model).values()
        )

    @property
    def inputs(self) -> list[str]:
        return [value.name for value in self.model.graph.input]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.model.graph.output]

    @property
    def pads_on_the_right(self) -> bool:
        """This operator reads only each row's length from the mask."""
        return any(node.op_type == "GroupQueryAttention" for node in nodes(self.model))

    @property
    def head_width(self) -> int | None:
        """Of its cache, where the graph's inputs leave that open."""
        config = self.path.with_name("genai_config.json")
        return read_table(config).get("model", {}).get("decoder", {}).get("head_size") if config.exists() else None

    @property
    def files(self) -> list[Path]:
        stored = (_external(tensor) for tensor in initializers(self.model).values())
        return [self.path, *sorted({self.path.parent / where["location"] for where in stored if where})]

    def array(self, tensor: Any) -> NDArray[Any]:
        if not (where := _external(tensor)):
            return np.asarray(onnx.numpy_helper.to_array(tensor))
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.memmap(
            self.path.parent / where["location"], dtype, "r", int(where.get("offset", 0)), tuple(tensor.dims)
        )


def subgraphs(graph: Any) -> Iterator[Any]:
    """The graph and each If's branches: a merged decoder has one for the first pass, and one for the others."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from subgraphs(attribute.g)


def nodes(model: Any) -> list[Any]:
    return [node for graph in subgraphs(model.graph) for node in graph.node]


def attributes(node: Any) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def initializers(model: Any) -> dict[str, Any]:
    return {tensor.name: tensor for graph in subgraphs(model.graph) for tensor in graph.initializer}


def tables(graph: Graph) -> Iterator[tuple[str, NDArray[Any]]]:
    """The large constants that are no weights: those in nodes, and whole numbers."""
    whole = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
    weights = {name for x in nodes(graph.model) if x.op_type in ("DequantizeLinear", "MatMulNBits") for name in x.input}
    found = {name: x for name, x in initializers(graph.model).items() if x.data_type in whole and name not in weights}
    found |= {x.output[0]: x.attribute[0].t for x in nodes(graph.model) if x.op_type == "Constant"}
    return ((name, graph.array(tensor)) for name, tensor in found.items() if math.prod(tensor.dims) > _SMALLEST_TABLE)


def rope_tables(model: Any) -> set[tuple[str, str]]:
    """The names of the stored cosines and sines that fused operators take."""
    places = {"GroupQueryAttention": slice(7, 9), "RotaryEmbedding": slice(2, 4)}
    taken = (tuple(node.input[places[node.op_type]]) for node in nodes(model) if node.op_type in places and node.domain)
    stored = initializers(model)
    return {names for names in taken if len(names) == 2 and set(names) <= stored.keys()}


def with_data_resolved(graph: Graph, model: Any) -> tuple[bytes, Path]:
    """The model, which it changes, with its external data under their real paths; and the folder that has those.

    ONNX Runtime refuses a link that leaves the model's folder, as those in the hub's cache do.
    """
    real = {file: file.resolve() for file in graph.files[1:] or graph.files}
    folder = Path(os.path.commonpath([file.parent for file in real.values()]))
    for entry in (entry for tensor in initializers(model).values() for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(real[graph.path.parent / entry.value].relative_to(folder))
    return bytes(model.SerializeToString()), folder


def read_graph(path: Path) -> Graph:
    return _read(path, stamp([path]))


@lru_cache(3)
def _read(path: Path, _stamp: str) -> Graph:
    refuse_impostor(path)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node or not model.opset_import:
            raise ValueError("it has no graph")
    except Exception as error:  # protobuf's
        raise HarnessError(
            f"{path} is not an ONNX model, or is cut short. Copy it again, or export it again."
        ) from error
    for tensor in initializers(model).values():
        if where := _external(tensor):
            file, end = path.parent / where["location"], int(where.get("offset", 0)) + int(where.get("length", 0))
            if not file.is_file() or file.stat().st_size < end:
                raise HarnessError(f"{path} keeps its weights in {file}, which is missing or cut short. Copy that too.")
    return Graph(path, model, _scheme(model))


def _scheme(model: Any) -> str:
    every, tensors = nodes(model), initializers(model)
    if other := next((_OTHER_SCHEMES[x.op_type] for x in every if x.op_type in _OTHER_SCHEMES), ""):
        return other
    types = {onnx.TensorProto.DataType.Name(x.data_type) for x in tensors.values() if len(x.dims) > 1}
    integers = [node.input[1] for node in every if node.op_type in INTEGER_PRODUCTS]
    eight_bits = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    integers += [name for name, x in tensors.items() if len(x.dims) > 1 and x.data_type in eight_bits]
    if unusual := sorted(types - {"FLOAT", "FLOAT16", "INT8", "UINT8", "INT32", "INT64", "BOOL"}):
        return f"{unusual[0].lower()} weights"
    operators = {node.op_type for node in every}
    if "MatMulNBits" in operators:
        is_mixed = operators & {"QuantizeLinear", "MatMulInteger"}
        return "blocks beside int8" if is_mixed else BLOCKS
    if "QuantizeLinear" in operators:
        narrow = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
        rounding = [x for x in every if x.op_type == "QuantizeLinear"]
        is_int8 = all(
            x.input[0] not in tensors and x.input[-1] in tensors and tensors[x.input[-1]].data_type in narrow
            for x in rounding
        )
        return STATIC_INT8 if is_int8 and "FLOAT16" not in types else "static quantization to another type than int8"
    if not integers:
        return FLOAT16 if "FLOAT16" in types else FLOAT32
    if "FLOAT16" in types:
        return "int8 with float16"
    known = all(x in tensors and f"{x.removesuffix(QUANTIZED)}_scale" in tensors for x in integers)
    return DYNAMIC_INT8 if known else "int8 products of two activations"


def _external(tensor: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def can_saturate(graph: Graph) -> bool:
    """Signed weights of more than 7 bits, times unsigned activations, overflow a 16-bit sum of two products."""
    tensors = initializers(graph.model)
    multiplied = (tensors.get(node.input[1]) for node in nodes(graph.model) if node.op_type == "MatMulInteger")
    if graph.scheme == STATIC_INT8:
        multiplied = (tensor for tensor in tensors.values() if len(tensor.dims) == 2)
    return any(x and x.data_type == onnx.TensorProto.INT8 and graph.array(x).max() > 64 for x in multiplied)
