"""Finds each of the reference's tensors in an artifact, by its values.

A tensor that is in the wrong place, or order, in every layer is found all the same. It then fails the graph link.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from harness.golden.checksums import layer_of
from harness.golden.sketch import Floats
from harness.weights.layouts import DECAY, PLUS_ONE, Piece, Placement, in_place, scaled_by
from harness.weights.learning import LearnedLayout, learn_layout
from harness.weights.source import Tensor, WeightSource, spread_rows
from harness.weights.unpaired import kind_of

_SAMPLED_ROWS, _SAMPLED_EXPERTS, _SAMPLED_WIDTH = 32, 8, 1 << 16
_ALIKE = 0.6  # a cosine: one bit a weight keeps 0.8, and an unrelated matrix has 0
_HALF_PRECISION = 4e-3  # of a vector's norm, which a converter may have transformed in that
_MOST_STRETCHES = 64
_DROPPED_ROWS = 0.01  # of an embedding: a converter may leave out those that no token has

Key = tuple[str, str]  # a stored tensor's file and name


@dataclass(frozen=True)
class Copy:
    placement: Placement
    error: float  # on a sample, as a share of the reference's norm
    in_order: bool  # each row of the sample is like the reference's

    @property
    def keys(self) -> list[Key]:
        return [(piece.stored.file, piece.stored.name) for piece in self.placement.pieces]

    @property
    def is_sure(self) -> bool:
        return self.in_order and self.error <= max(self.placement.stored.type.bound, _HALF_PRECISION)


class Pairing:
    def __init__(self, reference: Mapping[str, Tensor], artifact: WeightSource, config: Any) -> None:
        self._artifact, self._config = artifact, config
        self._layouts: dict[str, LearnedLayout] = {}
        self.copies = {name: _nearest(x, self._as_it_is(x, artifact.near(x))) for name, x in reference.items()}
        self._taken = {key for copies in self.copies.values() for x in copies if x.is_sure for key in x.keys}
        kinds: dict[Hashable, list[Tensor]] = defaultdict(list)
        for name, wanted in reference.items():
            kinds[kind_of(name), wanted.shape].append(wanted)
            if not any(copy.is_sure for copy in self.copies[name]):
                # Norms and other vectors resemble each other, and one that is another's is no damaged copy of this.
                free = self._free(wanted)
                self.copies[name] = _nearest(wanted, [*self._as_it_is(wanted, free), *_stretches(wanted, free)])
        # Stacks of experts go first. Their many rows need then not be searched for any other tensor.
        for tensors in sorted(kinds.values(), key=lambda each: not each[0].is_stack):
            if layer_of(tensors[0].name) is not None and not any(self._is_in_order(wanted) for wanted in tensors):
                self._learn(tensors)

    @cached_property
    def extra(self) -> list[Tensor]:
        """The stored tensors that hold anything but the reference's, or a vocabulary's padding."""
        held: Counter[Key] = Counter()
        for name, copies in self.copies.items():
            for stored in (piece.stored for copy in copies for piece in copy.placement.pieces):
                held[stored.file, stored.name] += stored.size if layer_of(name) is not None else 1 << 62
        return list(
            {key: x for x in self._artifact.tensors.values() if held[key := (x.file, x.name)] < x.size}.values()
        )

    def in_another_layer(self, wanted: Tensor) -> Tensor | None:
        extra, layout = {x.name for x in self.extra}, self._layouts.get(wanted.name)
        for layer in sorted({layer for name in extra if wanted.width and (layer := layer_of(name)) is not None}):
            moved = replace(wanted, name=re.sub(r"\.\d+\.", f".{layer}.", wanted.name, count=1))
            free = [x for x in self._artifact.near(moved) if x.name in extra and layer_of(x.name) == layer]
            learned = layout and layout.placed_in(_by_kind(free), wanted)
            if found := _nearest(wanted, [learned] if learned else self._as_it_is(wanted, free)):
                return found[0].placement.stored
        return None

    def left_over(self, wanted: Tensor) -> list[Tensor]:
        """The stored tensors of its layer and size, and stretches of fused ones, that are none of the reference's."""
        extra = {(x.file, x.name) for x in self.extra}
        near = [
            x
            for x in self._artifact.near(wanted)
            if (x.file, x.name) in extra and layer_of(x.name) in (layer_of(wanted.name), None)
        ]
        taken = {
            (y.stored.name, y.stored.first_row)
            for copies in self.copies.values()
            for x in copies
            for y in x.placement.pieces
        }
        parts = [x.stored for x in _stretches(wanted, near) if (x.stored.name, x.stored.first_row) not in taken]
        return [x for x in near if x.size == wanted.size] + parts

    def _free(self, wanted: Tensor) -> list[Tensor]:
        return [x for x in self._artifact.near(wanted) if (x.file, x.name) not in self._taken]

    def _is_in_order(self, wanted: Tensor) -> bool:
        return any(copy.in_order if wanted.width else copy.is_sure for copy in self.copies[wanted.name])

    def _learn(self, tensors: Sequence[Tensor]) -> None:
        layers = [(x, _by_kind(y for y in self._free(x) if layer_of(y.name) == layer_of(x.name))) for x in tensors]
        if not (layout := learn_layout(layers)):
            return
        for wanted, stored in layers:
            placement = layout.placed_in(stored, wanted)
            self.copies[wanted.name] = _nearest(wanted, [placement]) if placement else []
            self._layouts[wanted.name] = layout
            for copy in (x for x in self.copies[wanted.name] if wanted.is_stack and x.is_sure):
                whole = {(x.file, x.name): x.size for x in stored.values()}
                if sum(whole[key] for key in set(copy.keys)) == wanted.size:
                    self._taken.update(copy.keys)

    def _as_it_is(self, wanted: Tensor, stored: Iterable[Tensor]) -> Iterator[Placement]:
        """The stored tensors that could be the reference's with its values in their order."""
        factors = self._artifact.factors(wanted, self._config)
        for tensor in stored:
            if not wanted.width and tensor.size == wanted.size:
                yield from (in_place(tensor.as_vector(), transform) for transform in (None, PLUS_ONE))
                if (tensor.read(slice(0, 1)) < 0).all():  # or its logarithms would be no numbers
                    yield in_place(tensor.as_vector(), DECAY)
            elif wanted.shape == (1, *tensor.shape):
                yield in_place(tensor.as_row())
            elif tensor.shape == wanted.shape and factors is not None:
                yield _with_factors(tensor, factors)
            elif tensor.shape == wanted.shape:
                yield in_place(tensor)
                if tensor.type.deterministic and (tensor.read(slice(0, 1)) < 0).all():
                    yield in_place(tensor, DECAY)
            elif layer_of(wanted.name) is None and layer_of(tensor.name) is None and _has_its_rows(tensor, wanted):
                yield in_place(tensor.taking(np.arange(min(tensor.rows, wanted.rows))))


def _has_its_rows(tensor: Tensor, wanted: Tensor) -> bool:
    return bool(wanted.width) and tensor.width == wanted.width and tensor.rows >= (1 - _DROPPED_ROWS) * wanted.rows


def _with_factors(tensor: Tensor, factors: Floats) -> Placement:
    stretches = np.split(np.arange(tensor.rows), np.flatnonzero(np.diff(factors)) + 1)
    return Placement([Piece(tensor.taking(x), x[:, None], transform=scaled_by(factors[x[0]])) for x in stretches])


def _stretches(wanted: Tensor, stored: Iterable[Tensor]) -> Iterator[Placement]:
    """The places that it may have in a tensor that fuses several, such as queries, keys and values."""
    for tensor in stored:
        step = math.gcd(tensor.rows, wanted.rows)
        if tensor.width == wanted.width and wanted.rows < tensor.rows <= _MOST_STRETCHES * step:
            starts = range(0, tensor.rows - wanted.rows + 1, step)
            yield from (in_place(tensor.taking(np.arange(start, start + wanted.rows))) for start in starts)


def _by_kind(tensors: Iterable[Tensor]) -> dict[Hashable, Tensor]:
    """A source may give a tensor twice, as it is stored and transposed."""
    by_kind: dict[Hashable, Tensor] = {}
    for tensor in tensors:
        key = (tensor.file, kind_of(tensor.name), tensor.shape)
        by_kind[key, (key, False) in by_kind] = tensor
    return by_kind


def _nearest(wanted: Tensor, placements: Iterable[Placement]) -> list[Copy]:
    """The nearest copy in each of the artifact's files and those that tie with it, the nearest of all first."""
    expected, ranked = _sample(wanted), []
    norm = float(np.linalg.norm(expected))
    for placement in placements:
        sample = _sample(placement.read_back(wanted))
        values = np.nan_to_num(sample, posinf=0, neginf=0)
        distance = float(np.linalg.norm(values - expected))
        if np.array_equal(sample, expected) or np.vdot(values, expected) > _ALIKE * np.linalg.norm(values) * norm:
            copy = Copy(placement, distance / (norm or 1), _are_alike(values, expected))
            ranked.append(((placement.stored.is_lookup != wanted.is_lookup, distance), copy))
    ranked.sort(key=lambda pair: pair[0])
    nearest: dict[str, tuple[bool, float]] = {}
    copies: dict[Key, Copy] = {}
    for rank, copy in ranked:
        # An encoder's file has norms that resemble the decoder's, and are no copies of them.
        is_near = not nearest or copy.error <= copy.placement.stored.type.bound
        if is_near and nearest.setdefault(copy.placement.stored.file, rank) == rank:
            copies.setdefault(copy.keys[0], copy)
    return list(copies.values())


def _are_alike(values: Floats, expected: Floats) -> bool:
    """Whether each row is near the reference's."""
    if expected.ndim == 1:
        return True
    norms = np.linalg.norm(expected, axis=1)
    return bool((np.linalg.norm(values - expected, axis=1) <= _ALIKE * np.maximum(norms, np.median(norms))).all())


def _sample(tensor: Tensor) -> Floats:
    if tensor.width <= _SAMPLED_WIDTH:
        return tensor.read(spread_rows(tensor.rows, _SAMPLED_ROWS if tensor.width else tensor.rows)).astype(np.float64)
    step, rows = tensor.width // _SAMPLED_WIDTH | 1, spread_rows(tensor.rows, _SAMPLED_EXPERTS)  # a row is an expert
    return np.array([tensor.read(row)[0, ::step] for row in rows[:, None]], np.float64)
