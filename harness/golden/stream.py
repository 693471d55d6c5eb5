"""Seeded numbers that never change: SHAKE of a name, and integer arithmetic.

numpy and torch promise no stable stream across releases, and goldens depend on these values.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

_BLOCK = 1 << 20


def integers(name: str, count: int, below: int) -> NDArray[np.int64]:
    words = np.frombuffer(hashlib.shake_256(name.encode()).digest(4 * count), "<u4")
    return words.astype(np.int64) % below


def words(name: str, count: int) -> NDArray[np.uint16]:
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * count), "<u2")


def signs(name: str, count: int) -> NDArray[np.float64]:
    return 2.0 * integers(name, count, 2) - 1.0


def normal(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Close to N(0, 1): a sum of four uniform values, as log and cos differ between machines."""
    values = np.empty(math.prod(shape), np.float32)
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        raw = hashlib.shake_256(f"{name}/{start}".encode()).digest(8 * block.size)
        words = np.frombuffer(raw, "<u2").reshape(4, -1)
        block[:] = (words.sum(axis=0, dtype=np.int32) - 2 * 65535) * (math.sqrt(3) / 65536)
    return values.reshape(shape)
