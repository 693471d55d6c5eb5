"""Pairs an artifact's tensors with the reference's by their values, and measures how near each pair is.

A tensor that the artifact holds in the wrong place is paired all the same. It passes here, and fails the graph link.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from harness.trace.checksums import is_expected
from harness.trace.sketch import Floats
from harness.weights.judge import TensorComparison
from harness.weights.source import EVERY_ROW, Tensor, WeightSource
from harness.weights.types import TensorType

_SAMPLED_ROWS = 16
_ALIKE = 0.6  # a cosine: one bit a weight keeps 0.8, and an unrelated matrix has 0
_SMALLEST_ROW = 0.1  # of the median row's norm: a dead row may be rounded to nothing


class PairedSource(WeightSource):
    """An artifact's tensors, under the reference's names and laid out as the reference's."""

    def __init__(self, reference: Mapping[str, Tensor], artifact: WeightSource, config: Any) -> None:
        self._reference = reference
        self._copies = {name: _copies(x, artifact.candidates(x, config)) for name, x in self._reference.items()}

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return {name: copies[0] for name, copies in self._copies.items() if copies}

    def comparisons(self) -> Iterator[TensorComparison]:
        for name, copies in self._copies.items():
            wanted = self._reference[name]
            expected = np.ascontiguousarray(wanted.read(EVERY_ROW))
            yield from (compare_by_value(name, copy, expected) for copy in copies)
            if not copies and is_expected(name, expected):
                yield TensorComparison(name=name, rows=wanted.rows, width=wanted.width)


def compare_by_value(name: str, tensor: Tensor, expected: Floats) -> TensorComparison:
    values, kind = tensor.read(EVERY_ROW), tensor.type
    paired = TensorComparison(name=name, rows=tensor.rows, width=tensor.width, dtype=kind.name)
    if non_finite := values.size - int(np.count_nonzero(np.isfinite(values))):
        return replace(paired, non_finite=non_finite)
    wanted, difference = expected.reshape(len(expected), -1), (values - expected).reshape(len(expected), -1)
    norms, errors, along = (
        np.einsum("ij,ij->i", first, second).astype(np.float64)
        for first, second in ((wanted, wanted), (difference, difference), (difference, wanted))
    )
    total = norms.sum() or 1.0
    by_row = np.sqrt(errors / np.maximum(norms, _SMALLEST_ROW**2 * (np.median(norms) or total / len(norms))))
    slope, changed = 1 + along.sum() / total, kind.changed_rows(expected, values)
    return replace(
        paired,
        bound=kind.bound,
        error=float(np.sqrt(errors.sum() / total)),
        slope=float(slope),
        residual=float(np.linalg.norm(values / np.float32(slope or 1) - expected) / np.sqrt(total)),
        worst_row=int(by_row.argmax()),
        worst_row_error=float(by_row.max()),
        changed_rows=None if changed is None else len(changed),
        first_changed_row=int(changed[0]) if changed else 0,
        deterministic=kind.deterministic,
    )


def _copies(wanted: Tensor, candidates: Iterable[Tensor]) -> list[Tensor]:
    """The nearest candidate in each of the artifact's files, the nearest of all first."""
    rows = np.arange(wanted.rows)
    if wanted.width:
        rows = np.unique(np.linspace(0, wanted.rows - 1, _SAMPLED_ROWS).astype(int))
    else:
        candidates = [each for candidate in candidates for each in (candidate, _less_one(candidate))]
    expected, ranked = wanted.read(rows).ravel().astype(np.float64), []
    for candidate in candidates:
        values = np.nan_to_num(candidate.read(rows).ravel().astype(np.float64), posinf=0, neginf=0)
        distance = float(np.linalg.norm(values - expected))
        if distance == 0 or values @ expected > _ALIKE * np.linalg.norm(values) * np.linalg.norm(expected):
            ranked.append(((candidate.is_lookup != wanted.is_lookup, distance), candidate))
    ranked.sort(key=lambda pair: pair[0])
    nearest: dict[str, Tensor] = {}
    for (_, distance), candidate in ranked:
        # An encoder's file has norms that resemble the decoder's, and are no copies of them.
        if not nearest or distance <= candidate.type.bound * np.linalg.norm(expected):
            nearest.setdefault(candidate.file, candidate)
    return list(nearest.values())


def _less_one(stored: Tensor) -> Tensor:
    return replace(stored, type=_PlusOne(stored), read=lambda rows: stored.read(rows) - 1)


class _PlusOne(TensorType):
    """Gemma's norms multiply by one plus their weight, and converters store the sum."""

    def __init__(self, stored: Tensor) -> None:
        self._stored, self.name, self.deterministic = stored, stored.type.name, stored.type.deterministic
        self.bound = max(10 * stored.type.bound, 1e-3)

    def changed_rows(self, expected: Floats, values: Floats) -> list[int] | None:
        return self._stored.type.changed_rows(expected + 1, self._stored.read(EVERY_ROW))
