"""Pairs an artifact's tensors with the reference's by their values.

A tensor that is in the wrong place in every layer is paired all the same. It passes here, and fails the graph link.
"""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

import numpy as np

from harness.support.blocks import row_blocks
from harness.trace.checksums import layer_of
from harness.trace.sketch import Floats
from harness.weights.comparison import TensorComparison, Unpaired
from harness.weights.measures import compare_by_value
from harness.weights.source import EVERY_ROW, Rows, Tensor, WeightSource, by_share_done, spread_rows
from harness.weights.types import TensorType
from harness.weights.unpaired import kind_of, sort_unpaired

_SAMPLED_ROWS, _SAMPLED_WIDTH = 16, 1 << 16
_ALIKE = 0.6  # a cosine: one bit a weight keeps 0.8, and an unrelated matrix has 0


class PairedSource(WeightSource):
    """An artifact's tensors, under the reference's names and laid out as the reference's."""

    def __init__(self, reference: Mapping[str, Tensor], artifact: WeightSource, config: Any) -> None:
        self._reference, self._artifact, self._config = reference, artifact, config
        self._copies = {name: _copies(x, artifact.candidates(x, config)) for name, x in reference.items()}
        claimed = {(x.file, name) for own in self._copies.values() for x in own for name in (x.name, x.joined_with)}
        unclaimed = {(x.file, x.name): x for x in artifact.tensors.values() if (x.file, x.name) not in claimed}
        self._extra = list(unclaimed.values())

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """One that cannot be read stands in as the reference's own, with as much noise as its type allows."""
        unread = [x for x in self._unpaired if x.is_unread_and_rounded]
        stand_ins = {x.name: _with_noise(self._reference[x.name], x.bound) for x in unread}
        return stand_ins | {name: copies[0] for name, copies in self._copies.items() if copies}

    def comparisons(self, share_done: Callable[[float], None] = lambda _: None) -> Iterator[TensorComparison]:
        misplaced = self._unlike_other_layers()
        for expected in by_share_done(self._reference.values(), share_done):
            for copy in self._copies[name := expected.name]:
                compared = compare_by_value(name, copy, expected, self._config)
                yield replace(compared, misplaced_as=misplaced.get(name, ""))
        yield from self._unpaired

    def _unlike_other_layers(self) -> dict[str, str]:
        """The matrices whose place the other layers give to another kind, each with the name of that place."""
        slots: dict[tuple[str, str], dict[str, str]] = {}
        for name, copies in self._copies.items():
            if len(copies) == 1 and copies[0].width and layer_of(copies[0].name) is not None:
                slots.setdefault((copies[0].file, kind_of(copies[0].name)), {})[name] = copies[0].name
        misplaced: dict[str, str] = {}
        for (_, slot), places in slots.items():
            votes = Counter(map(kind_of, places))
            usual = max(votes, key=lambda kind: (votes[kind], SequenceMatcher(None, kind, slot).ratio()))
            misplaced |= {name: place for name, place in places.items() if kind_of(name) != usual}
        return misplaced

    @cached_property
    def _unpaired(self) -> list[TensorComparison]:
        misplaced, lost = [], []
        for name, wanted in self._reference.items():
            if self._copies[name] or _is_zero(wanted):  # converters drop a bias of zeros
                continue
            tensor = TensorComparison(name=name, rows=wanted.rows, width=wanted.width)
            if found := self._in_another_layer(wanted):
                misplaced.append(replace(tensor, dtype=found.type.name, misplaced_as=found.name))
            else:
                lost.append(replace(tensor, unpaired=Unpaired.UNREAD if "vision" in name else Unpaired.MISSING))
        extra = [x for x in self._extra if all(x.name != each.misplaced_as for each in misplaced)]
        return [*misplaced, *sort_unpaired(lost, extra, [name for name, copies in self._copies.items() if copies])]

    def _in_another_layer(self, wanted: Tensor) -> Tensor | None:
        doubles = {x.name for x in self._extra if wanted.width and x.size == wanted.size}
        for layer in sorted({layer for name in doubles if (layer := layer_of(name)) is not None}):
            moved = replace(wanted, name=re.sub(r"\.\d+\.", f".{layer}.", wanted.name, count=1))
            if found := _copies(
                wanted, (x for x in self._artifact.candidates(moved, self._config) if x.name in doubles)
            ):
                return found[0]
        return None


def _copies(wanted: Tensor, candidates: Iterable[Tensor]) -> list[Tensor]:
    """The nearest candidate in each of the artifact's files and those that tie with it, the nearest of all first."""
    if not wanted.width:
        candidates = [each for candidate in candidates for each in (candidate, _less_one(candidate))]
    expected, ranked = _sample(wanted), []
    for candidate in candidates:
        values = np.nan_to_num(_sample(candidate), posinf=0, neginf=0)
        distance = float(np.linalg.norm(values - expected))
        if distance == 0 or values @ expected > _ALIKE * np.linalg.norm(values) * np.linalg.norm(expected):
            ranked.append(((candidate.is_lookup != wanted.is_lookup, distance), candidate))
    ranked.sort(key=lambda pair: pair[0])
    nearest: dict[str, tuple[bool, float]] = {}
    copies: dict[tuple[str, str], Tensor] = {}
    for rank, candidate in ranked:
        # An encoder's file has norms that resemble the decoder's, and are no copies of them.
        is_near = not nearest or rank[1] <= candidate.type.bound * np.linalg.norm(expected)
        if is_near and nearest.setdefault(candidate.file, rank) == rank:
            copies.setdefault((candidate.file, candidate.name), candidate)
    return list(copies.values())


def _sample(tensor: Tensor) -> Floats:
    rows = spread_rows(tensor.rows, _SAMPLED_ROWS if tensor.width else tensor.rows)
    if tensor.width <= _SAMPLED_WIDTH:
        return tensor.read(rows).ravel().astype(np.float64)
    step = tensor.width // _SAMPLED_WIDTH | 1  # a row is a whole expert
    return np.concatenate([tensor.read(row)[0, ::step].astype(np.float64) for row in rows[:, None]])


def _is_zero(tensor: Tensor) -> bool:
    return not any(tensor.read(rows).any() for rows in row_blocks(tensor.rows, tensor.width, _SAMPLED_WIDTH))


def _with_noise(tensor: Tensor, share: float) -> Tensor:
    def read(rows: Rows) -> Floats:
        values = tensor.read(rows)
        noise = np.random.default_rng(zlib.crc32(values.tobytes())).standard_normal(values.shape, np.float32)
        return np.asarray(values + noise * np.float32(share) * np.sqrt(np.mean(values**2)))

    return replace(tensor, read=read)


def _less_one(stored: Tensor) -> Tensor:
    return replace(stored, type=_PlusOne(stored), read=lambda rows: stored.read(rows) - 1)


class _PlusOne(TensorType):
    """Gemma's norms multiply by one plus their weight, and converters store the sum."""

    def __init__(self, stored: Tensor) -> None:
        self._stored, self.name, self.deterministic = stored, stored.type.name, stored.type.deterministic
        self.bound = max(10 * stored.type.bound, 1e-3)

    def changed_rows(self, expected: Floats, values: Floats) -> list[int] | None:
        return self._stored.type.changed_rows(expected + 1, self._stored.read(EVERY_ROW))
