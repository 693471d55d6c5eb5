"""A GGUF file's tensors, laid out as the reference's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from harness.engines.llama_cpp import binding, tensor_types
from harness.engines.llama_cpp.file import FLOAT_TYPES, GgufTensor, read_gguf
from harness.engines.llama_cpp.settings import read_settings
from harness.engines.llama_cpp.tensor_types import CASTS, SIMPLE
from harness.protocol import Unsupported
from harness.trace.checksums import layer_of
from harness.trace.sketch import Floats, Ids
from harness.weights.source import Candidate, WeightReader, rows_where, to_float16

_SOURCES = ("F32", "F16", "BF16", "Q8_0")  # what the file that was quantized may have been stored in
_NEVER_CALIBRATED = ("Q8_0", "MXFP4")  # their quantizers ignore an importance matrix
_SEARCHED_ROWS = 32  # searching for scales is slow, so only these rows are quantized again
_TIE = 0.1  # two quantizers may round a tie either way, which leaves equal errors


class GgufWeights(WeightReader):
    def __init__(self, path: Path, config: Any, options: Mapping[str, Any]) -> None:
        self._file, self._settings = read_gguf(path), read_settings(options)
        self._heads = getattr(config, "num_attention_heads", 1)
        self._groups = {
            self._heads,
            getattr(config, "num_key_value_heads", None) or 1,
            getattr(config, "num_kv_heads", 1),
        }
        self._calibrated = any(key.startswith("quantize.imatrix") for key in self._file.metadata)
        self._noise = np.random.default_rng(0)
        for kind in {tensor.type for tensor in self._file.tensors.values()}:
            try:
                tensor_types.dequantize(
                    np.zeros((1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]), np.uint8), kind
                )
            except NotImplementedError as error:
                raise Unsupported(f"the gguf package cannot read {kind} tensors") from error

    def candidates(self, name: str, shape: tuple[int, ...]) -> Iterator[Candidate]:
        own = [tensor for tensor in self._file.tensors.values() if layer_of(tensor.name) == layer_of(name)]
        for tensor in own:
            if tensor.shape == shape or (
                len(tensor.shape) > 2 and (tensor.shape[0], math.prod(tensor.shape[1:])) == shape
            ):
                yield from (self._candidate([tensor], order) for order in self._orders(tensor, shape[0]))
            elif layer_of(name) is None and len(shape) == 2 and tensor.shape[1:] == shape[1:] and tensor.shape > shape:
                yield self._candidate([tensor], np.arange(shape[0]))  # a padded vocabulary
        # transformers fuses each expert's gate and up, and the converter does not.
        experts = [x for word in ("ffn_gate_exps", "ffn_up_exps") for x in own if x.name.endswith(f"{word}.weight")]
        if len(experts) == 2 and (experts[0].shape[0], 2 * math.prod(experts[0].shape[1:])) == shape:
            yield self._candidate(experts, np.arange(shape[0]))

    def round_attention(self, left: Floats, right: Floats, *, of_values: bool) -> tuple[Floats, Floats]:
        kind = (self._settings.cache_type_v if of_values else self._settings.cache_type_k).upper()
        if not of_values:
            keys = _cached(right.swapaxes(-1, -2), kind).swapaxes(-1, -2)
            return tensor_types.input_rounding(kind)(left), np.ascontiguousarray(keys)
        values = _cached(right, kind)
        if kind == "F16" and self._settings.flash_attention is not False:
            # Flash attention adds the values up in float16, so its error grows with the root of the length.
            spread = 2.0**-12 * math.sqrt(right.shape[-2])
            values = values * (1 + spread * self._noise.standard_normal(values.shape, np.float32))
        return to_float16(left), values

    def _orders(self, tensor: GgufTensor, count: int) -> Iterator[Ids]:
        """For each of the reference's rows, which of the file's it may be."""
        yield (rows := np.arange(count))
        for groups in self._groups if ".attn_q." in tensor.name or ".attn_k." in tensor.name else ():
            if count % (2 * groups) == 0:
                # RoPE turns neighbours in ggml, and the two halves of a head in transformers.
                yield rows.reshape(groups, -1, 2).swapaxes(1, 2).ravel()
        for groups in self._groups if ".attn_qkv." in tensor.name else ():
            if count % (self._heads + 2 * groups) == 0 and self._heads % groups == 0:
                # The file has all queries, all keys and all values. The reference keeps each group's together.
                width = count // (self._heads + 2 * groups)
                parts = np.split(rows, [self._heads * width, (self._heads + groups) * width])
                yield np.hstack([part.reshape(groups, -1) for part in parts]).ravel()

    def _candidate(self, tensors: Sequence[GgufTensor], order: Ids) -> Candidate:
        def read(rows: Ids) -> Floats:
            return np.concatenate([_rows(tensor, order[rows]) for tensor in tensors], axis=-1)

        first = tensors[0]
        return Candidate(
            name=first.name,
            dtype=FLOAT_TYPES.get(first.type, first.type),
            read=read,
            bound=max(tensor_types.bound_of(tensor.type) for tensor in tensors),
            changed_rows=partial(self._changed_rows, {tensor.type for tensor in tensors}),
            deterministic=first.type in CASTS,
            round_inputs=tensor_types.input_rounding(first.type) if len(first.shape) > 1 else None,
            is_lookup="_embd." in first.name and len(first.shape) == 2,
        )

    def _changed_rows(self, kinds: set[str], expected: Floats, values: Floats) -> list[int] | None:
        kind = min(kinds)
        if kind in CASTS and len(kinds) == 1:
            # A converter rounds once. A quantizer may copy what it was given into another float type.
            sources = ("F32",) if kind == "F32" else CASTS
            return min((rows_where(values != CASTS[kind](CASTS[x](expected))) for x in sources), key=len)
        calibrated = self._calibrated and kind not in _NEVER_CALIBRATED
        # A user's own backend names no build, so there is no quantizer to run again.
        if len(kinds) > 1 or calibrated or not binding.has_build() or tensor_types.needs_importance_matrix(kind):
            return None
        sample = np.unique(np.linspace(0, len(expected) - 1, _SEARCHED_ROWS).astype(int))
        shares = {x: float(np.mean(_again(expected[sample], x, kind) == values[sample])) for x in _SOURCES}
        source = max(shares, key=shares.__getitem__)
        if kind not in SIMPLE:
            # Builds differ in the last place, which turns a search in a few blocks. Other weights turn most.
            return [] if shares[source] > 0.5 else list(range(len(expected)))
        # The sample need not tell two sources apart.
        changed = []
        for each in (x for x in _SOURCES if shares[x] == shares[source]):
            again = _again(expected, each, kind)
            wrong = again != values
            errors = [np.abs(x[wrong] - expected[wrong]) for x in (again, values)]
            wrong[wrong] = ~np.isclose(errors[0], errors[1], rtol=_TIE, atol=0)
            changed.append(rows_where(wrong))
            if not changed[-1]:
                break
        return min(changed, key=len)


def _again(expected: Floats, source: str, kind: str) -> Floats:
    return tensor_types.rounded(tensor_types.rounded(expected, source), kind)


def _rows(tensor: GgufTensor, rows: Ids) -> Floats:
    if len(tensor.shape) == 1:
        return np.asarray(tensor_types.dequantize(tensor.content(), tensor.type)[0, rows])
    return tensor_types.dequantize(tensor.content().reshape(tensor.shape[0], -1)[rows], tensor.type)


def _cached(values: Floats, kind: str) -> Floats:
    if kind in CASTS:
        return CASTS[kind](values)
    code = gguf.GGMLQuantizationType[kind]
    blocks = np.ascontiguousarray(values).reshape(-1, tensor_types.block_of(kind))
    return tensor_types.dequantize(gguf.quants.quantize(blocks, code), kind).reshape(values.shape)
