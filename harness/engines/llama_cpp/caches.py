"""llama.cpp's quantized KV caches, as `explain` plants them in the reference."""

import itertools
from functools import reduce

import numpy as np

from harness.engines.llama_cpp.kernels import input_rounding
from harness.engines.llama_cpp.tensor_types import block_of, stored_as
from harness.golden.sketch import Floats
from harness.weights.types import CacheType, Kernels

_SMALLEST_ROTATION = 64


class _Cache(Kernels):
    """Which numbers share a scale depends on their order, and on the Hadamard rotation that newer builds apply."""

    def __init__(self, kind: str, *, with_values: bool, is_interleaved: bool, is_rotated: bool) -> None:
        super().__init__()
        self._kind, self._with_values = kind, with_values
        self._is_interleaved, self._is_rotated = is_interleaved, is_rotated

    def round_attention(self, left: Floats, right: Floats, *, of_values: bool) -> tuple[Floats, Floats]:
        if (width := right.shape[-1 if of_values else -2]) % block_of(self._kind):
            raise ValueError("a head is not a whole number of blocks")
        basis = self._basis(width, of_values=of_values)
        if of_values:
            return left, stored_as(self._kind, right @ basis) @ basis.T if self._with_values else right
        keys = stored_as(self._kind, right.swapaxes(-1, -2) @ basis).swapaxes(-1, -2)
        return input_rounding(self._kind)(left @ basis), np.ascontiguousarray(keys)

    def _basis(self, width: int, *, of_values: bool) -> Floats:
        basis = np.eye(width)
        if self._is_interleaved and not of_values:
            basis = basis[:, np.arange(width).reshape(2, -1).T.ravel()]
        if self._is_rotated and width % _SMALLEST_ROTATION == 0:
            size = _SMALLEST_ROTATION if of_values else width & -width
            hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]]) / np.sqrt(2)] * (size.bit_length() - 1))
            basis = basis @ np.kron(np.eye(width // size), hadamard)
        return basis.astype(np.float32)


CACHE_TYPES = [
    CacheType(
        f"its KV cache in {kind}" if with_values else f"the keys of its KV cache in {kind}",
        [
            _Cache(kind, with_values=with_values, is_interleaved=is_interleaved, is_rotated=is_rotated)
            for is_interleaved, is_rotated in itertools.product((True, False), repeat=2)
        ],
    )
    for kind in ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
    for with_values in (True, False)
]
