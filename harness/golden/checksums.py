"""A reference's tensors, each reduced to what is needed to recognise it in a converted model.

A converter renames, fuses and reorders rows. So a tensor's checksum is the sum of its rows' checksums: a fused
tensor can be cut where the sums fit, and the order of rows does not count.
"""

import re
import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.golden import stream
from harness.golden.sketch import Floats

# Each way of storing a weight. A converter may load it in half precision before it rounds it to int8.
STORAGES = ("float32", "float16", "bfloat16", "int8", "float16+int8", "bfloat16+int8")
PLUS_ONE = "plus one"  # a form: the norm's weight is centred on 1, and no longer on 0
PROJECTIONS = 8
MODULUS = 1 << 32
_MOST_SIGNS = 1 << 18  # a row that is a whole expert takes the same ones again

Checksums = NDArray[np.uint64]


@dataclass(frozen=True, kw_only=True)
class Weight:
    """A tensor with one row for each output, or a vector. One that converters cut or shift has several of these."""

    name: str
    rows: int
    width: int  # 0 for a vector, whose rows are its values
    form: str = ""  # how it differs from the whole tensor
    quantized: bool = False  # whether int8 is expected to round it
    expected: bool = True  # false where a sound artifact may lack it
    lossless: tuple[str, ...] = ()  # the storages that keep it exactly
    # By storage: the sum of the rows' checksums, and their sum weighted by position, which locates one wrong row.
    sums: dict[str, tuple[int, int]]
    norm: float
    projections: Floats


def layer_of(name: str) -> int | None:
    found = re.search(r"(?:\.|layer_)(\d+)[./]", name)
    return int(found[1]) if found else None


def is_expected(name: str, values: Floats) -> bool:
    """Whether a sound artifact must have this parameter. Converters drop heads, vision towers and zero biases."""
    return layer_of(name) is not None and "vision" not in name and bool(values.any())


def row_checksums(content: NDArray[Any], scales: NDArray[np.float32] | None = None) -> Checksums:
    rows: Any = np.ascontiguousarray(content).reshape(len(content), -1).view(np.uint8)
    starts = [0] * len(rows) if scales is None else np.ascontiguousarray(scales).view(np.uint32).tolist()
    plain = np.fromiter(map(zlib.crc32, rows, starts), np.uint64, len(rows))
    # CRCs are linear, so changes to two rows could cancel in their sum.
    mixed = (plain ^ (plain >> np.uint64(15))) * np.uint64(0x9E3779B1) % np.uint64(MODULUS)
    return np.asarray(mixed ^ (mixed >> np.uint64(13)), np.uint64)


def sums_of(checksums: Checksums) -> tuple[int, int]:
    positions = np.arange(1, len(checksums) + 1, dtype=np.uint64)
    return int(checksums.sum()) % MODULUS, int((checksums * positions).sum()) % MODULUS


def project_rows(values: Floats) -> Floats:
    """For each row, its signed sums and, last, its sum of squares."""
    rows = values.reshape(len(values), -1)
    squares = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
    pieces = np.split(rows, range(_MOST_SIGNS, rows.shape[1], _MOST_SIGNS), axis=1)
    return np.column_stack([sum(piece @ _signs("columns", piece.shape[1]) for piece in pieces), squares])


def summary_of(projected: Floats) -> tuple[float, Floats]:
    """A tensor's norm and projections. Two tensors' projections differ by about the norm of their difference."""
    return float(np.sqrt(projected[:, -1].sum())), (projected[:, :-1] * _signs("rows", len(projected))).sum(axis=0)


@lru_cache(32)
def _signs(name: str, count: int) -> Floats:
    return stream.signs(f"weights/{name}", count * PROJECTIONS).reshape(count, PROJECTIONS).astype(np.float32)
