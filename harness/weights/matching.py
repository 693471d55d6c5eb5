"""Finds which of the reference's tensors each stretch of a stored tensor is, or is meant to be."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from harness.trace.checksums import (
    MODULUS,
    PROJECTIONS,
    STORAGES,
    Checksums,
    StoredTensor,
    Weight,
    layer_of,
    project_rows,
    row_checksums,
    summary_of,
    sums_of,
)
from harness.trace.sketch import Floats

_BLOCK = 1 << 22  # values converted to float32 at once


@dataclass(frozen=True, kw_only=True)
class Match:
    """A stretch of a stored tensor, and the reference's tensors that it equals, or the one that it is nearest."""

    tensor: str
    part: int  # its place in a fused tensor
    weights: Sequence[Weight]
    storage: str
    exact: bool
    wrong_row: int | None = None  # where only one is
    distance: float = 0  # relative to the reference's norm, as are the next two
    scale: float = 1
    unscaled_distance: float = 0  # what is left with the scale divided out


def same_place(stored: str, reference: str) -> bool:
    """The same layer, on the same side of an encoder-decoder."""
    sides = [re.search(r"(?:^|\.)(encoder|decoder)[./]", name) for name in (stored, reference)]
    other_side = sides[0] and sides[1] and sides[0][1] != sides[1][1] and layer_of(stored) is not None
    return not other_side and layer_of(stored) == layer_of(reference)


def match(tensors: Iterable[StoredTensor], weights: Sequence[Weight]) -> list[Match]:
    """Reads one tensor at a time. What resembles none of the reference's is left out: converters add tables."""
    matcher, inexact = _Matcher(weights), []
    for tensor in tensors:
        checksums = row_checksums(tensor.content, tensor.scales)
        if not matcher.take(tensor, checksums, guess=False):
            inexact.append((tensor, checksums))
    # Last, so that a guess is only ever made among the tensors that nothing else has claimed.
    for tensor, checksums in inexact:
        matcher.take(tensor, checksums, guess=True)
    return matcher.matches


class _Matcher:
    def __init__(self, weights: Sequence[Weight]) -> None:
        self.matches: list[Match] = []
        self._claimed: set[tuple[str, str]] = set()
        self._by_width: dict[int, list[Weight]] = defaultdict(list)
        self._by_sum: dict[tuple[int, int, str, int], list[Weight]] = defaultdict(list)
        for weight in weights:
            self._by_width[weight.width].append(weight)
            for storage, (total, _) in weight.sums.items():
                self._by_sum[weight.width, weight.rows, storage, total].append(weight)

    def take(self, tensor: StoredTensor, checksums: Checksums, *, guess: bool) -> bool:
        """Whether the whole tensor was cut into matches. Without `guess`, nothing is kept unless it was."""
        start, found, projected = 0, list[Match](), _projected(tensor) if guess else None
        while start < len(checksums):
            part = self._exact(tensor, checksums, start, len(found))
            if not part and (zeros := _zeros_at(tensor, start)):
                start += zeros  # a fused bias has zeros where one of its parts has no bias
                continue
            if not part and projected is not None:
                part = self._nearest(tensor, checksums, projected, start, len(found))
            if not part:
                break
            found.append(part)
            start += part.weights[0].rows
            if guess:
                self._claim(part)
        if guess or start == len(checksums):
            self.matches += found
            for part in found:
                self._claim(part)
        return start == len(checksums)

    def _claim(self, part: Match) -> None:
        for weight in part.weights:
            self._claimed |= {(weight.name, weight.form), (weight.name, "")}

    def _exact(self, tensor: StoredTensor, checksums: Checksums, start: int, part: int) -> Match | None:
        lengths = {weight.rows for weight in self._by_width[_width(tensor)] if start + weight.rows <= len(checksums)}
        for rows in sorted(lengths, reverse=True):
            total = int(checksums[start : start + rows].sum()) % MODULUS
            for storage in _storages(tensor):
                if equal := self._by_sum.get((_width(tensor), rows, storage, total)):
                    return Match(tensor=tensor.name, part=part, weights=equal, storage=storage, exact=True)
        return None

    def _nearest(
        self, tensor: StoredTensor, checksums: Checksums, projected: Floats, start: int, part: int
    ) -> Match | None:
        candidates = [
            _compared(tensor, part, weight, checksums[rows := slice(start, start + weight.rows)], projected[rows])
            for weight in self._by_width[_width(tensor)]
            if (weight.name, weight.form) not in self._claimed
            and start + weight.rows <= len(checksums)
            and same_place(tensor.name, weight.name)
            # Outside the layers nothing is fused.
            and (layer_of(tensor.name) is not None or weight.rows == len(checksums))
        ]
        return min(candidates, key=lambda x: (x.wrong_row is None, min(x.distance, x.unscaled_distance)), default=None)


def _compared(tensor: StoredTensor, part: int, weight: Weight, checksums: Checksums, projected: Floats) -> Match:
    norm, projections = summary_of(projected)
    scale, unit = norm / (weight.norm or 1), (weight.norm or 1) * math.sqrt(PROJECTIONS)
    located = (
        (storage, _one_wrong_row(sums_of(checksums), weight.sums[storage], weight.rows))
        for storage in _storages(tensor)
    )
    storage, row = next((pair for pair in located if pair[1] is not None), (tensor.dtype, None))
    return Match(
        tensor=tensor.name,
        part=part,
        weights=[weight],
        storage=storage,
        exact=False,
        wrong_row=row,
        distance=float(np.linalg.norm(projections - weight.projections)) / unit,
        scale=scale,
        unscaled_distance=float(np.linalg.norm(projections / (scale or 1) - weight.projections)) / unit,
    )


def _one_wrong_row(actual: tuple[int, int], expected: tuple[int, int], rows: int) -> int | None:
    """One row's change moves the weighted sum by its position times what it moves the plain sum by."""
    plain, weighted = ((a - b) % MODULUS for a, b in zip(actual, expected, strict=True))
    fits = np.flatnonzero(np.arange(1, rows + 1, dtype=np.uint64) * np.uint64(plain) % np.uint64(MODULUS) == weighted)
    return int(fits[0]) if len(fits) == 1 else None


def _projected(tensor: StoredTensor) -> Floats:
    step = max(1, _BLOCK // (_width(tensor) or 1))
    blocks = (tensor.values(slice(start, start + step)) for start in range(0, len(tensor.content), step))
    return np.concatenate([project_rows(block) for block in blocks])


def _zeros_at(tensor: StoredTensor, start: int) -> int:
    if _width(tensor):
        return 0
    others = np.flatnonzero(tensor.content[start:])
    count = int(others[0]) if len(others) else len(tensor.content) - start
    return count if count > 1 else 0


def _width(tensor: StoredTensor) -> int:
    return tensor.content.shape[1] if tensor.content.ndim > 1 else 0


def _storages(tensor: StoredTensor) -> Iterator[str]:
    return (storage for storage, dtype in STORAGES.items() if dtype == tensor.dtype)
