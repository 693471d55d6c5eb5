"""Recognises a float32 tensor that has been through a half precision on its way."""

import numpy as np

from harness.weights.source import Tensor, spread_rows
from harness.weights.types import BFLOAT16, FLOAT16, FLOAT32

_SAMPLED_VALUES = 1 << 14
# Each with the most that it moves a tensor, as a share of its norm. A checksum's estimate can be twice that.
_HALVES = ((FLOAT16, 2 * 2.0**-11), (BFLOAT16, 2 * 2.0**-8))


def halves_that_hold(tensor: Tensor) -> list[str]:
    """The half precisions that keep a sample of its values exactly."""
    values = tensor.read(spread_rows(tensor.rows, _SAMPLED_VALUES // (tensor.width or 1)))
    return [half.name for half, _ in _HALVES if np.array_equal(half.rounded(values), values)]


def cast_fault(stored: Tensor, error: float, lossless: list[str] | tuple[str, ...]) -> str:
    """`lossless` has the types that keep the reference's tensor exactly. The text goes on from the tensor's name."""
    halves = [half.name for half, most in _HALVES if 0 < error <= most and half.name not in lossless]
    if stored.type is not FLOAT32 or not (own := [name for name in halves_that_hold(stored) if name in halves]):
        return ""
    return f"is stored as float32, and has been rounded to {own[-1]} on its way"
