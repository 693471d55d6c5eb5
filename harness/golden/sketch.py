"""A position's log-probabilities, reduced to 98 numbers."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.golden import stream

Floats = NDArray[np.floating[Any]]
Ids = NDArray[np.integer[Any]]

TOP = 32
SLICES = 64

# The columns of a sketch.
FORCED = 0
TOP_COLUMNS = slice(1, 1 + TOP)
REST = 1 + TOP
LOG_PROBABILITIES = slice(0, REST + 1)
SUMS = slice(REST + 1, REST + 1 + SLICES)
COLUMNS = SUMS.stop


@dataclass(frozen=True)
class Sketch:
    """One row a position. An engine that gives only the forced token's score has one column."""

    values: Floats
    top: Ids  # the engine's own best token; -1 where it gave only a score

    @property
    def forced_only(self) -> bool:
        return bool(self.values.shape[1] == 1)

    def __len__(self) -> int:
        return len(self.values)


def top_ids(logits: Floats, width: int) -> Ids:
    """The ids at which every later sketch of these positions is taken, best first."""
    ids = np.empty((len(logits), TOP), np.int64)
    for position, row in enumerate(logits[:, :width]):
        best = np.argpartition(row, -TOP)[-TOP:]
        ids[position] = best[np.lexsort((best, -row[best]))]
    return ids


def sketch(logits: Floats, *, ids: Ids, forced: Sequence[int], width: int) -> Sketch:
    """Reduces logits, normalised over their first `width` ids so that padding does not count."""
    if logits.ndim == 1:
        return Sketch(logits.astype(np.float32)[:, None], np.full(len(logits), -1))
    signs, starts, sizes, sign_sums = _slices(width)
    values = np.empty((len(logits), COLUMNS))
    # Non-finite logits have to come out as non-finite values, which is all that they warn of.
    with np.errstate(all="ignore"):
        # Row by row: a row stays in the CPU's cache, and memory does not grow with the batch.
        for out, raw, best, token in zip(values, logits[:, :width], ids, forced, strict=True):
            row = raw.astype(np.float64)
            out[SUMS] = (np.add.reduceat(row * signs, starts) - row.mean() * sign_sums) / np.sqrt(sizes)
            out[FORCED], out[TOP_COLUMNS] = row[token], row[best]
            row[best] = -np.inf
            out[REST] = log_sum_exp(row)
            out[LOG_PROBABILITIES] -= log_sum_exp(out[1 : REST + 1])
        return Sketch(values.astype(np.float32), logits.argmax(axis=1))


def sketch_states(states: Floats) -> Sketch:
    """Hidden states in the same columns: signed sums over all dimensions, then over each slice of them."""
    rows = np.pad(states.astype(np.float64), ((0, 0), (0, max(0, SLICES - states.shape[1]))))
    width = rows.shape[1]
    signs, starts, sizes, _ = _slices(width)
    projections = stream.signs("states", width * SUMS.start).reshape(width, -1) / np.sqrt(width)
    with np.errstate(all="ignore"):
        values = np.hstack([rows @ projections, np.add.reduceat(rows * signs, starts, axis=1) / np.sqrt(sizes)])
    return Sketch(values.astype(np.float32), np.full(len(rows), -1))


def log_sum_exp(row: Floats) -> float:
    peak = row.max()
    return float(peak + np.log(np.exp((row - peak).astype(np.float32)).sum(dtype=np.float64)))


def centring(width: int) -> Floats:
    """How a change in a position's mean logit shows in each of its sums."""
    _, _, sizes, sign_sums = _slices(width)
    return np.asarray(sign_sums / np.sqrt(sizes))


def slice_edges(width: int) -> list[int]:
    return [width * index // SLICES for index in range(SLICES + 1)]


def vocabulary_digests(vocabulary: Sequence[str], width: int) -> list[str]:
    """One short hash a slice: enough to audit a vocabulary, and to say where it differs."""
    return [
        hashlib.sha256(json.dumps(list(vocabulary[start:end])).encode()).hexdigest()[:10]
        for start, end in itertools.pairwise(slice_edges(width))
    ]


@cache
def _slices(width: int) -> tuple[Floats, Ids, Ids, Floats]:
    edges = np.array(slice_edges(width))
    signs = stream.signs("sketch", width)
    return signs, edges[:-1], np.diff(edges), np.add.reduceat(signs, edges[:-1])


def kl_divergence(expected: Floats, actual: Floats) -> Floats:
    """Takes log-probabilities along the last axis, where one of them may stand for many tokens."""
    # Each term is non-negative in this form, so float32's rounding cannot cancel or outweigh the sum.
    return np.asarray((np.exp(expected) * (expected - actual - 1) + np.exp(actual)).sum(axis=-1))
