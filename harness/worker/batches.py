"""Cuts sequences into batches whose logits stay small, whatever the vocabulary."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

MOST_ROWS = 16
MOST_LOGITS = 1 << 25  # 128 MiB in float32


class _Sequence(Protocol):
    @property
    def prompt(self) -> list[int]: ...
    @property
    def target(self) -> list[int]: ...


S = TypeVar("S", bound=_Sequence)


def batches(sequences: Sequence[S], width: int) -> Iterator[list[S]]:
    """In the given order, so that lengths mix; never one row where there are two."""
    batch: list[S] = []
    for sequence in sequences:
        longest = max(len(row.prompt) + len(row.target) for row in (*batch, sequence))
        if len(batch) == MOST_ROWS or (len(batch) > 1 and (len(batch) + 1) * longest * width > MOST_LOGITS):
            yield batch
            batch = []
        batch.append(sequence)
    if batch:
        yield batch
