"""Says in what way a stored tensor differs from the reference's."""

from collections.abc import Sequence

import numpy as np

from harness.golden.sketch import Floats, Ids
from harness.support.spelling import counted
from harness.weights.source import EVERY_ROW, Tensor, spread_rows

_SAMPLED_ROWS = 64
_LEAST_TOLERANCE, _MOST_TOLERANCE = 1e-5, 0.5  # of a row's norm. An unrelated row is 1.4 away.
_UNRELATED = 0.3  # a cosine
_FEW = 0.25  # of a tensor's values or rows
_LARGEST = 1 << 28  # values


def pattern_of(wanted: Tensor, candidates: Sequence[Tensor]) -> str:
    """`candidates` are the stored tensors of its size that could stand for it. The text goes on from its name."""
    if wanted.size > _LARGEST:
        return ""
    expected = wanted.read(EVERY_ROW)
    stored = [
        (x.read(EVERY_ROW), float(np.clip(3 * x.type.bound, _LEAST_TOLERANCE, _MOST_TOLERANCE))) for x in candidates
    ]
    for values, tolerance in stored:
        if pattern := _rearranged(expected, values, tolerance):
            return pattern
    values, tolerance = max(stored, key=lambda pair: abs(_cosine(expected, pair[0])))
    values = values.reshape(expected.shape)
    if values.min() == values.max():
        return f"has only the value {values.flat[0]:g}"
    slope = float(np.vdot(values, expected) / (np.vdot(expected, expected) or 1))
    if abs(slope - 1) > tolerance / 3 and np.linalg.norm(values - slope * expected) <= tolerance * abs(
        slope
    ) * np.linalg.norm(expected):
        return f"is scaled by {slope:.4g}"
    if abs(_cosine(expected, values)) < _UNRELATED:
        return "has values that are unrelated to the reference's, as noise is"
    return _in_part(expected, values, tolerance)


def row_order(expected: Floats, values: Floats, tolerance: float, rows: Ids) -> Ids | None:
    """For each of these rows of `values`, the row of `expected` that it is. None where one is none of them."""
    if values.shape[1:] != expected.shape[1:]:
        return None
    own, norms = values[rows].astype(np.float64), np.linalg.norm(expected, axis=1)
    found = (own @ expected.T - norms**2 / 2).argmax(axis=1)
    is_near = np.linalg.norm(own - expected[found], axis=1) <= tolerance * np.maximum(norms[found], np.median(norms))
    return found if is_near.all() else None


def _rearranged(expected: Floats, values: Floats, tolerance: float) -> str:
    if expected.ndim == 1:
        is_permuted = np.array_equal(np.sort(values.ravel()), np.sort(expected)) and (values.ravel() != expected).any()
        return "has its values in another order" if is_permuted else ""
    for name, right, own in (("row", expected, values), ("column", expected.T, values.T)):
        rows = spread_rows(len(own), _SAMPLED_ROWS)
        found = row_order(right, own, tolerance, rows)
        if found is not None and len(set(found.tolist())) > 1 and 2 * (found != rows).sum() >= _FEW * len(rows):
            (shift, *others) = set(((rows - found + len(own) // 2) % len(own) - len(own) // 2).tolist())
            return f"has its {name}s permuted" if others else f"has its {name}s shifted by {shift}"
    is_transposed = row_order(expected.T, values, tolerance, spread_rows(len(values), _SAMPLED_ROWS)) is not None
    return "is transposed" if is_transposed and values.any() else ""


def _in_part(expected: Floats, values: Floats, tolerance: float) -> str:
    """For a tensor of which most is right."""
    expected, values = expected.reshape(len(expected), -1), values.reshape(len(expected), -1)
    norms = np.linalg.norm(expected, axis=1)
    rows = np.flatnonzero(np.linalg.norm(values - expected, axis=1) > tolerance * np.maximum(norms, np.median(norms)))
    if len(places := np.argwhere(values != expected)) == 1:
        (row, column), *_ = places
        return f"has one wrong value, at [{row}, {column}]: {values[row, column]:.6g} for {expected[row, column]:.6g}"
    if 0 < len(rows) < len(expected) and (len(rows) <= _FEW * len(expected) or rows[-1] - rows[0] + 1 == len(rows)):
        how, unit = "wrong" if values[rows].any() else "zeroed", "row" if values.shape[1] > 1 else "value"
        return f"has {counted(len(rows), f'{how} {unit}')}, {'from ' * (len(rows) > 1)}number {rows[0]}"
    return ""


def _cosine(first: Floats, second: Floats) -> float:
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) or 1))
