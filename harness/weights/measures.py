"""Measures a stored tensor against the reference's: as a whole, by part, by row and by block."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from harness.golden.sketch import Floats
from harness.support.blocks import map_blocks, row_blocks
from harness.weights import rounding_tests
from harness.weights.casts import cast_fault, halves_that_hold
from harness.weights.comparison import TensorComparison
from harness.weights.judge import PART_MULTIPLE, SMALLEST_PART_SLOPE, WRONG_BLOCK, slope_limit
from harness.weights.source import Tensor, spread_rows
from harness.weights.types import rows_where

_STRETCH = 1 << 21  # values that are measured at once
_SMALLEST_ROW = 0.1  # of the median norm: a dead row or block may be rounded to nothing
_PART_VALUES = 8192  # at least, so that chance moves a part's slope by little
_MOST_PARTS = 256
_ORDERED_VALUES = 1 << 18  # the order is slow to test, and what breaks it is widespread or shows in the worst rows
_WORST_ROWS = 8
_SPECTRUM_SIDES = (128, 2048)  # below the first, chance moves it too far; past the second, it only takes longer


class _Sums:
    """For each piece of a tensor: the reference's squares, the error's squares, and their product."""

    def __init__(self, sums: Floats, floor: float | None = None) -> None:
        self.norms, self.errors, self.along = sums
        self.floor = _floor(self.norms) if floor is None else floor
        self.weights = 1 / np.maximum(self.norms, self.floor)
        self.relative_errors = np.sqrt(self.errors * self.weights)


@dataclass
class _Stretch:
    """What some rows of a tensor show. Row numbers are the tensor's."""

    non_finite: int = 0
    sums: Floats = field(default_factory=lambda: np.zeros((3, 0)))  # by piece of a row
    changed: list[int] | None = None
    wrong_blocks: int = 0
    with_wrong_blocks: list[int] = field(default_factory=list)
    unrounded: list[int] = field(default_factory=list)
    on_its_grid: bool = False


def compare_by_value(
    name: str, tensor: Tensor, expected: Tensor, name_part: Callable[[list[int]], str] = lambda _: ""
) -> TensorComparison:
    kind = tensor.type
    paired = TensorComparison(name=name, rows=tensor.rows, width=tensor.width, dtype=kind.name)
    measure = partial(_measure, tensor, expected, _floor_of_blocks(expected, kind.block) if kind.block else 0)
    stretches = map_blocks(measure, tensor.rows, tensor.width, _STRETCH if kind.by_rows else tensor.size)
    if non_finite := sum(x.non_finite for x in stretches):
        return replace(paired, non_finite=non_finite)
    pieces = np.hstack([x.sums for x in stretches])
    rows = _Sums(pieces.reshape(3, tensor.rows, -1).sum(axis=2))
    total = rows.norms.sum() or 1.0
    slope = 1 + rows.along.sum() / total
    changed = None if any(x.changed is None for x in stretches) else [y for x in stretches for y in x.changed or ()]
    unrounded = [row for x in stretches for row in x.unrounded]
    whole = replace(
        paired,
        bound=kind.bound,
        error=float(np.sqrt(rows.errors.sum() / total)),
        slope=float(slope),
        residual=float(_residual(rows.errors.sum() / total, slope)),
        worst_row=int(rows.relative_errors.argmax()),
        worst_row_error=float(rows.relative_errors.max()),
        changed_rows=None if changed is None else len(changed),
        first_changed_row=int(changed[0]) if changed else 0,
        deterministic=kind.deterministic,
        on_its_grid=all(x.on_its_grid for x in stretches),
        unrounded_rows=len(unrounded),
        wrong_blocks=sum(x.wrong_blocks for x in stretches),
    )
    if changed and (fault := cast_fault(tensor, whole.error, halves_that_hold(expected))):
        return replace(whole, fault=fault)
    if not tensor.width:
        return whole
    if kind.block and kind.has_white_error and min(tensor.shape) >= _SPECTRUM_SIDES[0]:
        whole = replace(whole, spectrum=rounding_tests.spectrum(_corner(expected), _corner(tensor)))
    changed = [row for x in stretches for row in x.with_wrong_blocks] or unrounded or changed
    if not whole.on_its_grid and (changed or not kind.deterministic):
        scaled_rows, part_slope = _scaled_part(_Sums(pieces), tensor)
        if scaled_rows and len(scaled_rows) < tensor.rows:
            whole, changed = replace(whole, part_slope=part_slope), scaled_rows
    return replace(whole, part=name_part(changed), part_rows=len(changed)) if changed else whole


def _measure(tensor: Tensor, reference: Tensor, floor: float, rows: slice) -> _Stretch:
    values, expected, kind = tensor.read(rows), np.ascontiguousarray(reference.read(rows)), tensor.type
    if non_finite := values.size - int(np.count_nonzero(np.isfinite(values))):
        return _Stretch(non_finite)

    def numbered(own: Any) -> list[int]:
        return [rows.start + int(row) for row in own]

    difference, changed = values - expected, kind.changed_rows(expected, values)
    stretch = _Stretch(sums=_sums(expected, difference, _piece(tensor)), changed=changed and numbered(changed))
    if not (kind.block and tensor.width):
        return stretch
    # These hold however a quantizer chose its blocks' scales.
    blocks, by_row = _Sums(_sums(expected, difference, kind.block), floor), (len(values), -1)
    zeroed = ~values.reshape(-1, kind.block).any(axis=1) & (blocks.norms > blocks.floor)
    wrong = zeroed | (blocks.relative_errors > WRONG_BLOCK)
    unrounded = off_the_grid = kind.rows_off_the_grid(expected, values, rows.start)
    if unrounded is None:
        count = math.ceil(_ORDERED_VALUES // tensor.width * len(values) / tensor.rows)
        worst = blocks.relative_errors.reshape(by_row).max(axis=1).argsort()[-_WORST_ROWS:]
        sample = np.union1d(spread_rows(len(values), count), worst)
        unrounded = sample[kind.rows_out_of_order(expected[sample], values[sample])].tolist()
    stretch.wrong_blocks, stretch.with_wrong_blocks = int(wrong.sum()), numbered(rows_where(wrong.reshape(by_row)))
    stretch.unrounded, stretch.on_its_grid = numbered(unrounded), off_the_grid == []
    return stretch


def _sums(expected: Floats, difference: Floats, piece: int) -> Floats:
    wanted, error = expected.reshape(-1, piece), difference.reshape(-1, piece)
    pairs = ((wanted, wanted), (error, error), (error, wanted))
    return np.array([np.einsum("ij,ij->i", first, second) for first, second in pairs], np.float64)


def _floor(norms: Floats) -> float:
    return _SMALLEST_ROW**2 * float(np.median(norms) or norms.mean() or 1)


def _floor_of_blocks(reference: Tensor, block: int) -> float:
    """It is taken from rows all over the tensor, as one stretch may hold only tokens that were never trained."""
    blocks = reference.read(spread_rows(reference.rows, _STRETCH // (reference.width or 1))).reshape(-1, block)
    return _floor(np.einsum("ij,ij->i", blocks, blocks))


def _corner(tensor: Tensor) -> Floats:
    side = _SPECTRUM_SIDES[1]
    stretches = row_blocks(min(side, tensor.rows), tensor.width, _STRETCH)
    return np.concatenate([tensor.read(rows)[:, :side].copy() for rows in stretches])


def _piece(tensor: Tensor) -> int:
    """A row of stacked experts has several pieces."""
    width = tensor.width or 1
    return width // next((count for count in (8, 4, 2) if width % count == 0 and width >= count * _PART_VALUES), 1)


def _scaled_part(sums: _Sums, tensor: Tensor) -> tuple[list[int], float]:
    """The rows whose slope rounding does not explain, and that slope."""
    piece = _piece(tensor)
    pieces = max(-(-_PART_VALUES // piece), len(sums.norms) // _MOST_PARTS)
    starts = np.arange(0, max(len(sums.norms) - pieces + 1, 1), pieces)
    # Each piece counts alike, or one row of outliers that was clipped would set its part's slope.
    norms, errors, along = (np.add.reduceat(x * sums.weights, starts) for x in (sums.norms, sums.errors, sums.along))
    slopes = 1 + along / np.maximum(norms, 1)
    limits = PART_MULTIPLE * slope_limit(_residual(errors / np.maximum(norms, 1), slopes), pieces * piece)
    if not (scaled := np.abs(slopes - 1) > np.maximum(limits, SMALLEST_PART_SLOPE)).any():
        return [], 1
    by_piece = np.repeat(scaled, np.diff([*starts, len(sums.norms)]))
    return rows_where(by_piece.reshape(tensor.rows, -1)), float(np.median(slopes[scaled]))


def _residual(squared_error: Any, slope: Any) -> Any:
    return np.sqrt(np.maximum(squared_error - (slope - 1) ** 2, 0)) / np.maximum(np.abs(slope), 1e-6)
