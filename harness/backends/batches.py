"""Cuts sequences into batches whose logits stay small, whatever the vocabulary, and pads them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from harness.core.shape import MOST_LOGITS
from harness.golden.golden import Input

MOST_ROWS = 16
MOST_CLIPS = 3  # each is 1,500 positions to the encoder
_MOST_PADDED = 1024  # positions, for a head's inputs, which are many short ones and a few long ones


S = TypeVar("S", bound=Input)


def batches(sequences: Sequence[S], width: int) -> Iterator[list[S]]:
    """Batches in the given order, so that lengths mix. A batch has two rows or more where it can."""
    batch: list[S] = []
    for sequence in sequences:
        longest = max(len(row.prompt) + len(row.target) for row in (*batch, sequence))
        most = MOST_CLIPS if sequence.clip else MOST_ROWS
        most = min(most, max(2, _MOST_PADDED // longest)) if sequence.kind == "head" else most
        if len(batch) >= most or (len(batch) > 1 and (len(batch) + 1) * longest * width > MOST_LOGITS):
            yield batch
            batch = []
        batch.append(sequence)
    if batch:
        yield batch


def padded(rows: Sequence[Sequence[int]], *, left: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and the mask."""
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        span = slice(-len(row), None) if left else slice(len(row))
        ids[index, span], mask[index, span] = row, 1
    return ids, mask


def chunks(length: int) -> Iterator[slice]:
    """Cuts a sequence into pieces that are shorter and longer than a state's convolution and its own chunks."""
    start, sizes = 0, itertools.cycle((3, 1, 2, 5, 9, 70))
    while start < length:
        yield slice(start, start := min(start + next(sizes), length))
