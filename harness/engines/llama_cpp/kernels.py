"""What ggml's kernels do to activations, on a CPU and on a GPU."""

import math
from functools import partial

import numpy as np

from harness.core.roundings import AsArtifact
from harness.engines.llama_cpp.settings import LlamaSettings
from harness.engines.llama_cpp.tensor_types import CASTS, block_of, stored_as
from harness.golden.sketch import Floats
from harness.weights.types import FLOAT16, Kernels, Round, in_blocks

_FLOAT16_ERROR = 0.43 * 2.0**-11  # of one rounding, as a share of the value, RMS
_SUMMED_AT_ONCE = 16  # terms that a tensor core adds up before it rounds


def input_rounding(kind: str) -> Round:
    """How ggml rounds what it multiplies by a tensor of this type. For float32, it stands for GELU's float16 table."""
    if kind in CASTS:
        return CASTS["BF16" if kind == "BF16" else "F16"].rounded
    return partial(in_blocks, block=block_of(kind) if block_of(kind) == 256 else 32)


class GgmlKernels(Kernels):
    """What its attention rounds, and on a GPU its matrix multiplications too."""

    def __init__(self, settings: LlamaSettings, *, run: AsArtifact, gelu_by_tanh: bool) -> None:
        super().__init__(gelu_by_tanh=gelu_by_tanh)
        self._settings, self._run, self._noise = settings, run, np.random.default_rng(0)

    def round_attention(self, left: Floats, right: Floats, *, of_values: bool) -> tuple[Floats, Floats]:
        kind = (self._settings.cache_type_v if of_values else self._settings.cache_type_k).upper()
        if not of_values:
            keys = stored_as(kind, right.swapaxes(-1, -2)).swapaxes(-1, -2)
            return input_rounding(kind)(left), np.ascontiguousarray(keys)
        values = stored_as(kind, right)
        if kind == "F16" and self._settings.flash_attention is not False:
            # Flash attention adds the values up in float16, so its error grows with the root of the length.
            spread = 2.0**-12 * math.sqrt(right.shape[-2])
            # The error is the sum's. Over an image's like values, noise on each by itself would average out.
            shape = (*values.shape[:-2], 1, values.shape[-1]) if self._run.on_images else values.shape
            values = values * (1 + spread * self._noise.standard_normal(shape, np.float32))
        return FLOAT16.rounded(left), values

    def output_rounding(self, type_name: str, width: int) -> Round | None:
        """cuBLAS keeps the running sum in float16 for F16 weights, and for quantized ones in a large batch.

        Each partial sum is rounded, and those grow as a random walk does. For BF16 only the result is rounded, and
        for F32 only the factors, to TF32.
        """
        if not self._run.on_gpu:
            return None
        if type_name == "bfloat16":
            return CASTS["BF16"].rounded
        roundings = 1 if type_name == "float32" else (1 + width / _SUMMED_AT_ONCE) / 2

        def with_noise(outputs: Floats) -> Floats:
            spread = _FLOAT16_ERROR * np.sqrt(roundings * np.mean(outputs**2, axis=-1, keepdims=True))
            return np.asarray(outputs + spread * self._noise.standard_normal(outputs.shape, np.float32), np.float32)

        return with_noise
