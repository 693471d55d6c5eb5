"""Measures a stored tensor against the reference's: as a whole, by part, by row and by block."""

from dataclasses import replace
from typing import Any

import numpy as np

from harness.trace.sketch import Floats
from harness.weights import rounding_tests
from harness.weights.comparison import TensorComparison
from harness.weights.judge import PART_MULTIPLE, SMALLEST_PART_SLOPE, WRONG_BLOCK, slope_limit
from harness.weights.parts import part_name
from harness.weights.source import EVERY_ROW, Tensor

_SMALLEST_ROW = 0.1  # of the median norm: a dead row or block may be rounded to nothing
_PART_VALUES = 8192  # at least, so that chance moves a part's slope by little
_MOST_PARTS = 256
_ORDERED_VALUES = 1 << 18  # the order is slow to test, and what breaks it is widespread or shows in the worst rows
_WORST_ROWS = 8
_SPECTRUM_SIDES = (128, 2048)  # below the first, chance moves it too far; past the second, it only takes longer


class _Sums:
    """For each piece of a tensor: the reference's squares, the error's squares, and their product."""

    def __init__(self, expected: Floats, difference: Floats, piece: int) -> None:
        wanted, error = expected.reshape(-1, piece), difference.reshape(-1, piece)
        self.norms, self.errors, self.along = (
            np.einsum("ij,ij->i", first, second).astype(np.float64)
            for first, second in ((wanted, wanted), (error, error), (error, wanted))
        )
        self.floor = _SMALLEST_ROW**2 * (np.median(self.norms) or self.norms.mean() or 1)
        self.weights = 1 / np.maximum(self.norms, self.floor)
        self.relative_errors = np.sqrt(self.errors * self.weights)


def compare_by_value(name: str, tensor: Tensor, expected: Floats, config: Any = None) -> TensorComparison:
    values, kind = tensor.read(EVERY_ROW), tensor.type
    paired = TensorComparison(name=name, rows=tensor.rows, width=tensor.width, dtype=kind.name)
    if non_finite := values.size - int(np.count_nonzero(np.isfinite(values))):
        return replace(paired, non_finite=non_finite)
    difference = values - expected
    rows = _Sums(expected, difference, tensor.width or 1)
    total = rows.norms.sum() or 1.0
    slope, changed = 1 + rows.along.sum() / total, kind.changed_rows(expected, values)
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
    )
    if not tensor.width:
        return whole
    if kind.block:
        whole, wrong_rows = _by_block(whole, tensor, expected, values, difference)
        changed = wrong_rows or changed
    if not whole.on_its_grid and (changed or not kind.deterministic):
        scaled_rows, part_slope = _scaled_part(expected, difference)
        if scaled_rows and len(scaled_rows) < tensor.rows:
            whole, changed = replace(whole, part_slope=part_slope), scaled_rows
    if not changed:
        return whole
    return replace(whole, part=part_name(name, tensor.rows, changed, config), part_rows=len(changed))


def _by_block(
    whole: TensorComparison, tensor: Tensor, expected: Floats, values: Floats, difference: Floats
) -> tuple[TensorComparison, list[int]]:
    """Adds what holds however a quantizer chose its blocks' scales, and gives the rows where it does not."""
    kind = tensor.type
    blocks, by_row = _Sums(expected, difference, kind.block), (tensor.rows, -1)
    zeroed = ~values.reshape(-1, kind.block).any(axis=1) & (blocks.norms > blocks.floor)
    wrong = zeroed | (blocks.relative_errors > WRONG_BLOCK)
    unrounded = off_the_grid = kind.rows_off_the_grid(expected, values)
    if unrounded is None:
        spread = np.linspace(0, tensor.rows - 1, max(1, _ORDERED_VALUES // tensor.width)).astype(int)
        sample = np.union1d(spread, blocks.relative_errors.reshape(by_row).max(axis=1).argsort()[-_WORST_ROWS:])
        unrounded = sample[kind.rows_out_of_order(expected[sample], values[sample])].tolist()
    whole = replace(whole, on_its_grid=off_the_grid == [], unrounded_rows=len(unrounded), wrong_blocks=int(wrong.sum()))
    if kind.has_white_error and min(tensor.shape) >= _SPECTRUM_SIDES[0]:
        corner = slice(_SPECTRUM_SIDES[1]), slice(_SPECTRUM_SIDES[1])
        whole = replace(whole, spectrum=rounding_tests.spectrum(expected[corner], values[corner]))
    return whole, np.flatnonzero(wrong.reshape(by_row).any(axis=1)).tolist() or unrounded


def _scaled_part(expected: Floats, difference: Floats) -> tuple[list[int], float]:
    """The rows whose slope rounding does not explain, and that slope. A row of stacked experts has several pieces."""
    width = expected.shape[1]
    pieces_a_row = next((count for count in (8, 4, 2) if width % count == 0 and width >= count * _PART_VALUES), 1)
    sums = _Sums(expected, difference, piece := width // pieces_a_row)
    pieces = max(-(-_PART_VALUES // piece), len(sums.norms) // _MOST_PARTS)
    starts = np.arange(0, max(len(sums.norms) - pieces + 1, 1), pieces)
    # Each piece counts alike, or one row of outliers that was clipped would set its part's slope.
    norms, errors, along = (np.add.reduceat(x * sums.weights, starts) for x in (sums.norms, sums.errors, sums.along))
    slopes = 1 + along / np.maximum(norms, 1)
    limits = PART_MULTIPLE * slope_limit(_residual(errors / np.maximum(norms, 1), slopes), pieces * piece)
    if not (scaled := np.abs(slopes - 1) > np.maximum(limits, SMALLEST_PART_SLOPE)).any():
        return [], 1
    by_piece = np.repeat(scaled, np.diff([*starts, len(sums.norms)]))
    return np.flatnonzero(by_piece.reshape(len(expected), -1).any(axis=1)).tolist(), float(np.median(slopes[scaled]))


def _residual(squared_error: Any, slope: Any) -> Any:
    return np.sqrt(np.maximum(squared_error - (slope - 1) ** 2, 0)) / np.maximum(np.abs(slope), 1e-6)
