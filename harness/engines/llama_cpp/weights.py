"""A GGUF file's tensors."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from harness.engines.llama_cpp.file import ROPE_TABLES, Gguf, GgufTensor, tensor_types
from harness.engines.llama_cpp.kernels import input_rounding
from harness.engines.llama_cpp.scaled import scale_names, with_its_scale
from harness.engines.llama_cpp.tensor_types import GgmlType, dequantize
from harness.golden.checksums import layer_of
from harness.golden.sketch import Floats
from harness.protocol import Unsupported
from harness.weights.source import Rows, Tensor, WeightSource


class GgufWeights(WeightSource):
    def __init__(self, file: Gguf) -> None:
        self._file = file

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        for kind in {tensor.type for tensor in self._file.tensors.values()}:
            try:
                dequantize(np.zeros((1, tensor_types()[kind][2]), np.uint8), kind)
            except NotImplementedError as error:
                raise Unsupported(
                    f"neither this build of llama.cpp nor the gguf package reads {kind} tensors"
                ) from error
        others = {*ROPE_TABLES, *scale_names(self._file)}
        stored = [x for x in self._file.tensors.values() if x.name not in others]
        return {x.name: with_its_scale(self._tensor(x), x, self._file) for x in stored}

    def near(self, wanted: Tensor) -> Iterable[Tensor]:
        return self._by_layer.get(layer_of(wanted.name), [])

    def factors(self, wanted: Tensor, config: Any) -> Floats | None:
        return _falcon_h1_factors(wanted, config) if self._file.architecture == "falcon-h1" else None

    @cached_property
    def _by_layer(self) -> dict[int | None, list[Tensor]]:
        layers: dict[int | None, list[Tensor]] = {}
        for name, tensor in self.tensors.items():
            layers.setdefault(layer_of(name), []).append(tensor)
        return layers

    def _tensor(self, stored: GgufTensor) -> Tensor:
        kind, axes = GgmlType(stored.type, calibrated=self._file.is_calibrated), stored.shape
        content = stored.content().reshape(axes[0], -1)

        def read(rows: Rows) -> Floats:
            return dequantize(content[rows], stored.type)

        if len(axes) == 1:
            values = dequantize(stored.content(), stored.type)[0]
            return Tensor(name=stored.name, shape=axes, type=kind, read=values.__getitem__)
        kind.round_inputs, kind.content = input_rounding(stored.type), content.__getitem__
        shape, is_lookup = (axes[0], math.prod(axes[1:])), "_embd." in stored.name and len(axes) == 2
        return Tensor(name=stored.name, shape=shape, axes=axes, type=kind, read=read, is_lookup=is_lookup)


def _falcon_h1_factors(wanted: Tensor, config: Any) -> Floats | None:
    """Its converter folds the config's multipliers into the weights. Rounding hides which ones from the values."""
    module, attention = wanted.name.split(".")[-2], config.attention_in_multiplier
    if module == "in_proj":
        inner, states = config.mamba_d_ssm, config.mamba_n_groups * config.mamba_d_state
        rows = [inner, inner, states, states, wanted.rows - 2 * inner - 2 * states]
        return np.repeat(np.multiply(config.ssm_multipliers, config.ssm_in_multiplier), rows)
    factors = {
        "embed_tokens": config.embedding_multiplier,
        "lm_head": config.lm_head_multiplier,
        "gate_proj": config.mlp_multipliers[0],
        "down_proj": config.mlp_multipliers[1],
        "q_proj": attention,
        "k_proj": attention * config.key_multiplier,
        "v_proj": attention,
        "o_proj": config.attention_out_multiplier,
        "out_proj": config.ssm_out_multiplier,
    }
    return np.full(wanted.rows, factors[module]) if factors.get(module, 1) != 1 else None
