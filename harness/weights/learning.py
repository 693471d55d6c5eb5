"""Learns from the values how a converter has split, stacked and reordered one kind of tensor.

Rounding leaves a row far nearer to its original than to any other. So each of the reference's rows, or columns, or rows
of each expert, is looked for among the stored ones. A converter treats all layers alike, so several are matched at
once: rows that are dead or alike in one layer are not in the next, and damage to one layer is outvoted.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.golden.sketch import Floats, Ids
from harness.support.blocks import row_blocks
from harness.weights.layouts import DECAY, PLUS_ONE, Lines, Piece, Placement, Transform, as_slice
from harness.weights.source import Tensor, spread_rows

_LAYERS = 8  # of matrices. Vectors are matched in all layers, as their values repeat.
_SAMPLED = 1024  # values of a line, over all of those layers
_BLOCK = 1 << 21
_NEAR = 0.8  # of a line's norm: one bit a weight leaves it 0.6 away, and an unrelated line is 1.4 away
_EXACT = 2.0**-7  # for vectors, which are not quantized
_DAMAGED = 0.05  # of the lines: so many may be like none, or damage to every layer would pass for a layout
_DEAD = 0.1  # of the median norm: such a line may be rounded to nothing
_MOST_STRIDES = 16  # reshaping and transposing leave few different steps from one line to the next

Stored = Mapping[Hashable, Tensor]  # a layer's tensors, each under a key that is the same in every layer
Layer = tuple[Tensor, Stored]
Sample = Callable[[Tensor, int], Floats]  # gives at most that many values of each of a tensor's lines


@dataclass(frozen=True, eq=False)
class _Part:
    """A `Piece`, for any layer."""

    key: Hashable
    stored_rows: Ids
    rows: Ids
    lines: Lines | None = None


@dataclass(frozen=True, eq=False)
class LearnedLayout:
    parts: Sequence[_Part]
    strides: int
    transform: Transform | None = None

    def placed_in(self, stored: Stored, reference: Tensor) -> Placement | None:
        if any(part.key not in stored for part in self.parts):
            return None
        tensors = [stored[part.key] if reference.width else stored[part.key].as_vector() for part in self.parts]
        pieces = [
            Piece(tensor.taking(part.stored_rows), part.rows, part.lines, self.transform)
            for part, tensor in zip(self.parts, tensors, strict=True)
        ]
        return Placement(pieces, rearranged=True)


@dataclass(frozen=True)
class _Candidate:
    """One way to cut a stored tensor into lines."""

    key: Hashable
    sample: Sample
    # Takes each stored line's number in the reference, or -1. Gives None where they make no whole rows.
    part: Callable[[Ids], _Part | None]


def learn_layout(layers: Sequence[Layer]) -> LearnedLayout | None:
    """Takes each layer's tensor of one kind and shape, and the stored tensors that are free to hold it."""
    if layers[0][0].width:
        layers = [layers[number] for number in spread_rows(len(layers), _LAYERS)]
    if (layout := _learn(layers)) or len(layers) == 1:
        return layout
    # One of them may be damaged, or two may have changed places.
    pairs = [*layers[:3], (layers[0][0], layers[1][1])]
    alone = filter(None, (_learn([pair]) for pair in pairs))
    return min((x for x in alone if x.strides <= _MOST_STRIDES), key=lambda x: x.strides, default=None)


def _learn(layers: Sequence[Layer]) -> LearnedLayout | None:
    reference, first = layers[0]
    shared = {key: x for key, x in first.items() if all(key in stored for _, stored in layers)}
    count = _SAMPLED // len(layers) or 1
    near, misses = (_NEAR, _DAMAGED) if reference.width else (_EXACT, 0)
    for sample, candidates in _ways_to_cut(reference, shared):
        if not candidates:
            continue
        expected = np.hstack([sample(tensor, count) for tensor, _ in layers])
        offered = [np.hstack([x.sample(stored[x.key], count) for _, stored in layers]) for x in candidates]
        for transform in (None,) if reference.width else (None, PLUS_ONE, DECAY):
            wanted = transform.stored(expected) if transform else expected
            found = _match(wanted, np.nan_to_num(np.vstack(offered)), near=near, misses=misses)
            if found is not None and (layout := _layout(found, candidates, list(map(len, offered)))):
                return replace(layout, transform=transform)
    return None


def _layout(found: Ids, candidates: Sequence[_Candidate], sizes: Sequence[int]) -> LearnedLayout | None:
    origins = np.full(sum(sizes), -1)
    origins[found] = np.arange(len(found))
    by_candidate = np.split(origins, np.cumsum(sizes)[:-1])
    parts = [x.part(own) for x, own in zip(candidates, by_candidate, strict=True) if (own >= 0).any()]
    return LearnedLayout(list(filter(None, parts)), len(np.unique(np.diff(found)))) if all(parts) else None


def _match(expected: Floats, offered: Floats, *, near: float, misses: float) -> Ids | None:
    """For each expected line, an offered one of its own. None where over that share of them has none that is near."""
    if len(offered) < len(expected) or not np.isfinite(expected).all():
        return None
    if expected.shape[1] < 32:
        expected, offered = expected.astype(np.float64), offered.astype(np.float64)
    norms, halves = np.linalg.norm(expected, axis=1), np.einsum("ij,ij->i", offered, offered) / 2
    limits = near * np.maximum(norms, _DEAD * np.median(norms))
    found, taken, missed = np.empty(len(expected), np.int64), np.zeros(len(offered), expected.dtype), []
    for rows in row_blocks(len(expected), len(offered), _BLOCK):
        for line, nearness in enumerate(expected[rows] @ offered.T - halves, rows.start):
            found[line] = best = (nearness + taken).argmax()
            if np.linalg.norm(expected[line] - offered[best]) <= limits[line]:
                taken[best] = -np.inf
            else:
                missed.append(line)
        if len(missed) > misses * len(expected):
            return None
    # A damaged line takes the free place that is nearest to its neighbour's, and is then judged as any other.
    for line in missed:
        neighbour = found[line - 1] if line else np.flatnonzero(taken)[0]
        found[line] = best = (taken - np.abs(np.arange(len(offered)) - neighbour - 0.25)).argmax()
        taken[best] = -np.inf
    return found


def _ways_to_cut(reference: Tensor, stored: Stored) -> Iterator[tuple[Sample, list[_Candidate]]]:
    """Each way to cut the reference's tensor into lines, with the stored tensors that have such lines."""
    if not reference.width:
        yield _values, [_whole_rows(key, _values) for key, x in stored.items() if x.type.deterministic and _is_flat(x)]
    elif not reference.is_stack:
        yield _rows, [each for key, x in stored.items() for each in _holding_rows(key, x, reference.width)]
        narrower = [key for key, x in stored.items() if x.rows == reference.rows and 0 < x.width <= reference.width]
        yield _columns, [_in_each_row(key, _columns, reference, (reference.width, 1), False) for key in narrower]
    for transposed in (False, True) if reference.is_stack else ():
        _, rows, columns = reference.axes
        ends = (reference.rows, rows if transposed else columns)
        stacks = [key for key, x in stored.items() if x.is_stack and x.axes[::2] == ends]
        candidates = [_in_each_row(key, _of_first(False), reference, (rows, columns), transposed) for key in stacks]
        yield _of_first(transposed), candidates


def _is_flat(tensor: Tensor) -> bool:
    """A converter may give a vector a second axis, for its heads or groups."""
    return min(tensor.rows, tensor.width) <= 32


def _holding_rows(key: Hashable, stored: Tensor, width: int) -> Iterator[_Candidate]:
    if stored.width == width:
        yield _whole_rows(key, _rows)
    for transposed in (False, True) if stored.is_stack else ():
        if stored.axes[1 if transposed else 2] == width:
            yield _stacked_rows(key, stored, width, transposed)


def _whole_rows(key: Hashable, sample: Sample) -> _Candidate:
    def part(origins: Ids) -> _Part:
        own = np.flatnonzero(origins >= 0)
        own = own[origins[own].argsort()]
        return _Part(key, own, origins[own, None])

    return _Candidate(key, sample, part)


def _stacked_rows(key: Hashable, stored: Tensor, width: int, transposed: bool) -> _Candidate:
    """Each stored matrix has several of the reference's rows, such as a head's."""

    def sample(tensor: Tensor, count: int) -> Floats:
        return np.vstack([_of_first(transposed)(tensor.taking(row), count) for row in np.arange(tensor.rows)[:, None]])

    def part(origins: Ids) -> _Part | None:
        rows = origins.reshape(stored.rows, -1)
        own = np.flatnonzero((rows >= 0).any(axis=1))
        lines = Lines((rows.shape[1], width), transposed, slice(None))
        return _Part(key, own, rows[own], lines) if (rows[own] >= 0).all() else None

    return _Candidate(key, sample, part)


def _in_each_row(
    key: Hashable, sample: Sample, reference: Tensor, shape: tuple[int, int], transposed: bool
) -> _Candidate:
    """Each stored row has the same lines of the reference's row: some columns, or a part of an expert."""

    def part(origins: Ids) -> _Part | None:
        rows = np.arange(reference.rows)
        return (
            _Part(key, rows, rows[:, None], Lines(shape, transposed, as_slice(origins))) if origins.min() >= 0 else None
        )

    return _Candidate(key, sample, part)


def _values(tensor: Tensor, count: int) -> Floats:
    return tensor.read(slice(None)).reshape(-1, 1)


def _rows(tensor: Tensor, count: int) -> Floats:
    columns = spread_rows(tensor.width, count)
    return np.vstack([tensor.read(rows)[:, columns] for rows in row_blocks(tensor.rows, tensor.width, _BLOCK)])


def _columns(tensor: Tensor, count: int) -> Floats:
    return tensor.read(spread_rows(tensor.rows, count)).T


def _of_first(transposed: bool) -> Sample:
    def sample(tensor: Tensor, count: int) -> Floats:
        matrix = tensor.read(slice(0, 1)).reshape(tensor.axes[1:])
        lines = matrix.T if transposed else matrix
        return lines[:, spread_rows(lines.shape[1], count)]

    return sample
