"""Cuts sequences into batches whose logits stay small, whatever the vocabulary."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

MOST_ROWS = 16
MOST_CLIPS = 3  # each is 1,500 positions to the encoder
MOST_LOGITS = 1 << 25  # 128 MiB in float32


class _Sequence(Protocol):
    @property
    def prompt(self) -> list[int]: ...
    @property
    def target(self) -> list[int]: ...
    @property
    def clip(self) -> str: ...


S = TypeVar("S", bound=_Sequence)


def batches(sequences: Sequence[S], width: int) -> Iterator[list[S]]:
    """In the given order, so that lengths mix; never one row where there are two."""
    batch: list[S] = []
    for sequence in sequences:
        longest = max(len(row.prompt) + len(row.target) for row in (*batch, sequence))
        most = MOST_CLIPS if sequence.clip else MOST_ROWS
        if len(batch) == most or (len(batch) > 1 and (len(batch) + 1) * longest * width > MOST_LOGITS):
            yield batch
            batch = []
        batch.append(sequence)
    if batch:
        yield batch
