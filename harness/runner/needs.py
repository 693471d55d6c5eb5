"""The memory and disk that a cell takes, from the model's shape alone."""

import os
from dataclasses import dataclass

from packaging.version import Version

from harness.case.schema import Variant
from harness.runner.host import cpu_is_intel
from harness.runner.shape import Shape
from harness.runner.task import base_environment

# A worker before it loads, with room for a batch's logits. tests/runner/test_needs.py holds them to real runs.
TORCH_PROCESS = 400 << 20
LIGHT_PROCESS = 120 << 20
CUDA_CONTEXT = 600 << 20


@dataclass(frozen=True)
class Needs:
    """In bytes, and for one rank."""

    host: int = 0
    device: int = 0
    disk: int = 0


def bytes_of(dtype: str) -> int:
    return 1 if dtype.startswith("int8") else 2 if dtype.endswith("16") else 4


def conversion(shape: Shape, variant: Variant) -> Needs:
    """The converter holds the whole model, and beside it the layers that it fuses or rounds."""
    stored = shape.parameters * bytes_of(str(variant.convert.get("quantization") or shape.checkpoint_dtype))
    return Needs(host=TORCH_PROCESS + shape.parameters * bytes_of(shape.checkpoint_dtype) + stored // 2, disk=stored)


def recording(shape: Shape) -> int:
    return TORCH_PROCESS + 4 * (shape.parameters + 2 * shape.largest_tensor)


def cell(shape: Shape, variant: Variant, dtype: str, ranks: int, device: str) -> Needs:
    held = shape.held(variant, ranks)
    weights, disk = held * bytes_of(dtype), conversion(shape, variant).disk if variant.converts else 0
    if variant.backend == "ctranslate2":
        # It reads the weights as they are stored, and converts them once they are all in.
        stored = held * bytes_of(str(variant.convert.get("quantization") or shape.checkpoint_dtype))
        process, staged = LIGHT_PROCESS, weights if variant.path else max(weights, stored)
        on_host = max(staged, 2 * weights) if _packs_weights(variant) else staged
    else:
        process, staged, on_host = TORCH_PROCESS, 4 * shape.largest_tensor, weights
    if device == "cuda":
        return Needs(process + CUDA_CONTEXT + staged, CUDA_CONTEXT + weights, disk)
    return Needs(process + on_host, 0, disk)


def _packs_weights(variant: Variant) -> bool:
    """From 4.8.0, CTranslate2 repacks the weights for MKL, and holds both copies until the last is done."""
    if variant.python or Version(base_environment().versions.get("ctranslate2", "0")) < Version("4.8.0"):
        return False
    env, on = os.environ | variant.env, ("1", "true", "TRUE")
    mkl = env["CT2_USE_MKL"] in on if env.get("CT2_USE_MKL") else cpu_is_intel()
    return mkl and env.get("CT2_PACKED_GEMM", "1") in on
