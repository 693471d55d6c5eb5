"""ggml's tensor types: how far each moves a weight, how it is made, and what its kernels do to activations."""

from collections.abc import Callable
from functools import partial

import gguf
import numpy as np

from harness.engines.llama_cpp import binding
from harness.trace.sketch import Floats
from harness.weights.source import FLOAT_BOUNDS, Round, to_bfloat16, to_float16

# As a share of a tensor's norm, by the start of the type's name. docs/figures.md has what sound tensors reach.
_BOUNDS = {
    "F32": FLOAT_BOUNDS["float32"],
    "F16": FLOAT_BOUNDS["float16"],
    "BF16": FLOAT_BOUNDS["bfloat16"],
    "Q8": 0.015,
    "Q6": 0.035,
    "Q5_K": 0.065,
    "Q5": 0.09,
    "Q4_K": 0.13,
    "Q4": 0.18,
    "IQ4": 0.15,
    "MXFP4": 0.22,
    "NVFP4": 0.2,
    "Q3": 0.27,
    "IQ3": 0.33,
    "Q2": 0.48,
    "IQ2": 0.56,
}
_LOOSEST = 0.8  # one bit a weight, and the ternary types
CASTS: dict[str, Round] = {"F32": lambda values: values, "F16": to_float16, "BF16": to_bfloat16}
SIMPLE = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "TQ1_0", "TQ2_0")  # the others search for their scales


def bound_of(kind: str) -> float:
    return next((bound for start, bound in _BOUNDS.items() if kind.startswith(start)), _LOOSEST)


def block_of(kind: str) -> int:
    return int(gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0])


def dequantize(content: np.ndarray, kind: str) -> Floats:
    with np.errstate(all="ignore"):
        return np.asarray(gguf.quants.dequantize(np.ascontiguousarray(content), gguf.GGMLQuantizationType[kind]))


def rounded(rows: Floats, kind: str) -> Floats:
    """By ggml's own quantizer, with no importance matrix."""
    if kind in CASTS:
        return CASTS[kind](rows)
    code, rows = gguf.GGMLQuantizationType[kind], np.ascontiguousarray(rows, np.float32)
    content = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, code), np.uint8)
    binding.library().ggml_quantize_chunk(code, rows.ctypes.data, content.ctypes.data, 0, *rows.shape, None)
    return dequantize(content, kind)


def needs_importance_matrix(kind: str) -> bool:
    return kind.startswith("IQ1") or bool(
        binding.library().ggml_quantize_requires_imatrix(gguf.GGMLQuantizationType[kind])
    )


def input_rounding(kind: str) -> Callable[[Floats], Floats]:
    """Of what is multiplied by a tensor of this type. float32's stands for GELU's float16 table."""
    if kind in CASTS:
        return CASTS["BF16" if kind == "BF16" else "F16"]
    return partial(to_int8_blocks, block=block_of(kind) if block_of(kind) == 256 else 32)


def to_int8_blocks(values: Floats, block: int) -> Floats:
    if values.shape[-1] % block:
        block = values.shape[-1]
    blocks = values.reshape(-1, block)
    step = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(127)
    return np.asarray(np.rint(blocks / np.where(step > 0, step, 1)) * step).reshape(values.shape)
