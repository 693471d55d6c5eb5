"""Finds which of the reference's tensors each stretch of a stored tensor is, or is meant to be."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from harness.golden.checksums import (
    MODULUS,
    PROJECTIONS,
    Checksums,
    Weight,
    layer_of,
    project_rows,
    summary_of,
    sums_of,
)
from harness.golden.sketch import Floats
from harness.weights.comparison import TensorComparison
from harness.weights.merges import merge_of, stretch_of
from harness.weights.source import ChecksummedSource, Tensor
from harness.weights.types import BUILT_IN

_BLOCK = 1 << 22  # values converted to float32 at once


@dataclass(frozen=True, eq=False)
class Match:
    """A stretch of a stored tensor, and the reference's tensors that it equals, or the one that it is nearest."""

    tensor: str
    part: int  # its place in a fused tensor
    weights: Sequence[Weight]
    storage: str
    comparison: TensorComparison  # with the first of `weights`

    @property
    def exact(self) -> bool:
        return not self.comparison.changed_rows


def same_place(stored: str, reference: str) -> bool:
    """The same layer, on the same side of an encoder-decoder."""
    sides = [re.search(r"(?:^|\.)(encoder|decoder)[./]", name) for name in (stored, reference)]
    other_side = sides[0] and sides[1] and sides[0][1] != sides[1][1] and layer_of(stored) is not None
    return not other_side and layer_of(stored) == layer_of(reference)


def match(source: ChecksummedSource, weights: Sequence[Weight]) -> tuple[list[Match], list[Tensor]]:
    """The matches, and the stored tensors that they do not cover. It reads one tensor at a time."""
    matcher, inexact = _Matcher(weights), []
    for tensor in source.tensors.values():
        checksums = source.checksums(tensor)
        if not matcher.take(tensor, checksums, guess=False):
            inexact.append((tensor, checksums))
    # Last, so that a guess is only ever made among the tensors that nothing else has claimed.
    extra = [tensor for tensor, checksums in inexact if not matcher.take(tensor, checksums, guess=True)]
    return matcher.matches, extra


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

    def take(self, tensor: Tensor, checksums: Checksums, *, guess: bool) -> bool:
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
            self._claimed |= {(weight.name, stretch_of(weight)), (weight.name, "")}

    def _exact(self, tensor: Tensor, checksums: Checksums, start: int, part: int) -> Match | None:
        lengths = {weight.rows for weight in self._by_width[tensor.width] if start + weight.rows <= len(checksums)}
        for rows in sorted(lengths, reverse=True):
            total = int(checksums[start : start + rows].sum()) % MODULUS
            # The reference's own tensor comes before a half merge that is stored alike.
            for of_merges, storage in product((False, True), _storages(tensor)):
                known = self._by_sum.get((tensor.width, rows, storage, total), ())
                if equal := [x for x in known if bool(merge_of(x)) == of_merges]:
                    equal = [x for x in equal if merge_of(x) == merge_of(equal[0])]
                    return Match(tensor.name, part, equal, storage, _exactly(tensor, equal[0]))
        return None

    def _nearest(self, tensor: Tensor, checksums: Checksums, projected: Floats, start: int, part: int) -> Match | None:
        candidates = [
            _compared(tensor, part, weight, checksums[rows := slice(start, start + weight.rows)], projected[rows])
            for weight in self._by_width[tensor.width]
            if (weight.name, stretch_of(weight)) not in self._claimed
            and start + weight.rows <= len(checksums)
            and same_place(tensor.name, weight.name)
            # Outside the layers nothing is fused.
            and (layer_of(tensor.name) is not None or weight.rows == len(checksums))
        ]
        return min(candidates, key=lambda match: _farness(match.comparison), default=None)


def _compared(tensor: Tensor, part: int, weight: Weight, checksums: Checksums, projected: Floats) -> Match:
    norm, projections = summary_of(projected)
    scale, unit = norm / (weight.norm or 1), (weight.norm or 1) * math.sqrt(PROJECTIONS)
    sums = sums_of(checksums)
    located = ((storage, _one_wrong_row(sums, weight.sums[storage], weight.rows)) for storage in _storages(tensor))
    storage, row = next((pair for pair in located if pair[1] is not None), (tensor.type.name, None))
    comparison = replace(
        _exactly(tensor, weight),
        error=float(np.linalg.norm(projections - weight.projections)) / unit,
        slope=scale,
        residual=float(np.linalg.norm(projections / (scale or 1) - weight.projections)) / unit,
        changed_rows=weight.rows if row is None else 1,
        first_changed_row=row or 0,
        guessed=True,
    )
    return Match(tensor.name, part, [weight], storage, comparison)


def _exactly(tensor: Tensor, weight: Weight) -> TensorComparison:
    paired = TensorComparison(name=weight.name, rows=weight.rows, width=weight.width, dtype=tensor.type.name)
    return replace(paired, bound=tensor.type.bound, changed_rows=0, deterministic=True)


def _farness(comparison: TensorComparison) -> tuple[bool, float]:
    return comparison.changed_rows != 1, min(comparison.error, comparison.residual)


def _one_wrong_row(actual: tuple[int, int], expected: tuple[int, int], rows: int) -> int | None:
    """One row's change moves the weighted sum by its position times what it moves the plain sum by."""
    plain, weighted = ((a - b) % MODULUS for a, b in zip(actual, expected, strict=True))
    fits = np.flatnonzero(np.arange(1, rows + 1, dtype=np.uint64) * np.uint64(plain) % np.uint64(MODULUS) == weighted)
    return int(fits[0]) if len(fits) == 1 else None


def _projected(tensor: Tensor) -> Floats:
    step = max(1, _BLOCK // (tensor.width or 1))
    blocks = (tensor.read(slice(start, start + step)) for start in range(0, tensor.rows, step))
    with np.errstate(all="ignore"):  # a damaged scale may be 0
        return np.concatenate([project_rows(block) for block in blocks])


def _zeros_at(tensor: Tensor, start: int) -> int:
    """How many zeros stand for a bias that the reference lacks. Those in a norm's scale never do."""
    if tensor.width or tensor.name.endswith("gamma"):
        return 0
    others = np.flatnonzero(tensor.read(slice(start, None)))
    count = int(others[0]) if len(others) else tensor.rows - start
    return count if count > 1 else 0


def _storages(tensor: Tensor) -> Iterator[str]:
    return (storage for storage, kind in BUILT_IN.items() if kind.name == tensor.type.name)
