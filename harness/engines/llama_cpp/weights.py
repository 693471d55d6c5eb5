"""A GGUF file's tensors, and the ways in which its converter lays out the reference's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import gguf
import numpy as np

from harness.engines.llama_cpp.file import ROPE_TABLES, Gguf, GgufTensor
from harness.engines.llama_cpp.tensor_types import GgmlType, dequantize, input_rounding
from harness.protocol import Unsupported
from harness.trace.checksums import layer_of
from harness.trace.sketch import Floats, Ids
from harness.weights.source import Rows, Tensor, WeightSource


class GgufWeights(WeightSource):
    def __init__(self, file: Gguf) -> None:
        self._file, self._calibrated = file, any(key.startswith("quantize.imatrix") for key in file.metadata)

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        for kind in {tensor.type for tensor in self._file.tensors.values()}:
            try:
                dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]), np.uint8), kind)
            except NotImplementedError as error:
                raise Unsupported(f"the gguf package cannot read {kind} tensors") from error
        weights = (tensor for tensor in self._file.tensors.values() if tensor.name not in ROPE_TABLES)
        return {tensor.name: self._joined([tensor], np.arange(tensor.shape[0])) for tensor in weights}

    def candidates(self, wanted: Tensor, config: Any) -> Iterator[Tensor]:
        layer, in_order = layer_of(wanted.name), np.arange(wanted.rows)
        in_layer = [self._file.tensors[name] for name in self.tensors if layer_of(name) == layer]
        for stored in in_layer:
            tensor = self.tensors[stored.name]
            if tensor.shape == wanted.shape:
                yield tensor
                yield from (self._joined([stored], order) for order in _other_orders(tensor, config))
            elif layer is None and wanted.width and tensor.width == wanted.width and tensor.rows > wanted.rows:
                yield self._joined([stored], in_order)  # a padded vocabulary
        # transformers fuses each expert's gate and up, and the converter does not.
        experts = [x for part in ("gate", "up") for x in in_layer if x.name.endswith(f"ffn_{part}_exps.weight")]
        if len(experts) == 2 and (fused := self._joined(experts, np.arange(experts[0].shape[0]))).shape == wanted.shape:
            yield fused

    def _joined(self, stored: Sequence[GgufTensor], order: Ids) -> Tensor:
        """These rows of the tensors, side by side."""

        def read(rows: Rows) -> Floats:
            parts = [_rows(tensor, order[rows]) for tensor in stored]
            return np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]

        first, loosest = stored[0], max((tensor.type for tensor in stored), key=lambda kind: GgmlType(kind).bound)
        kind = GgmlType(loosest, calibrated=self._calibrated, mixed=any(x.type != loosest for x in stored))
        shape: tuple[int, ...] = (len(order),)
        if len(first.shape) > 1:
            shape = (len(order), len(stored) * math.prod(first.shape[1:]))
            kind.round_inputs = input_rounding(first.type)
            kind.content = lambda rows: np.hstack([_content(tensor, order[rows]) for tensor in stored])
        is_lookup = "_embd." in first.name and len(first.shape) == 2
        other = stored[-1].name
        return Tensor(name=first.name, shape=shape, type=kind, read=read, is_lookup=is_lookup, joined_with=other)


def _other_orders(tensor: Tensor, config: Any) -> Iterator[Ids]:
    """The other orders that a converter may have given the rows: for each of the reference's, the file's."""
    heads, count, rows = getattr(config, "num_attention_heads", 1), tensor.rows, np.arange(tensor.rows)
    for groups in {heads, getattr(config, "num_key_value_heads", None) or 1, getattr(config, "num_kv_heads", 1)}:
        if (".attn_q." in tensor.name or ".attn_k." in tensor.name) and count % (2 * groups) == 0:
            # RoPE turns neighbours in ggml, and the two halves of a head in transformers.
            yield rows.reshape(groups, -1, 2).swapaxes(1, 2).ravel()
        if ".attn_qkv." in tensor.name and count % (heads + 2 * groups) == 0 and heads % groups == 0:
            # The file has all queries, all keys and all values. The reference keeps each group's together.
            width = count // (heads + 2 * groups)
            parts = np.split(rows, [heads * width, (heads + groups) * width])
            yield np.hstack([part.reshape(groups, -1) for part in parts]).ravel()


def _rows(tensor: GgufTensor, rows: Ids) -> Floats:
    if len(tensor.shape) == 1:
        return np.asarray(dequantize(tensor.content(), tensor.type)[0, rows])
    return dequantize(_content(tensor, rows), tensor.type)


def _content(tensor: GgufTensor, rows: Ids) -> np.ndarray:
    return np.asarray(tensor.content().reshape(tensor.shape[0], -1)[rows])
