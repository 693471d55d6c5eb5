"""Finds the scales that AWQ and SmoothQuant move from one layer into the next.

They divide a norm's weight, or a matrix's rows, by a scale for each channel, and multiply the columns of the matrices
that follow by it. The reference is given the same scales, and its output then has to be as it was.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from harness.golden.checksums import layer_of
from harness.golden.sketch import Floats
from harness.support.blocks import row_blocks
from harness.weights.source import EVERY_ROW, Rows, Tensor, spread_rows

Pairs = Mapping[str, tuple[Tensor, Tensor]]  # the stored tensor, and the reference's
_SAMPLED_ROWS = 128
_LEAST_SPREAD = 0.03  # of the logarithms of a matrix's row scales, which rounding alone keeps under this


@dataclass
class Smoothing:
    columns: dict[str, Floats] = field(default_factory=dict)
    rows: dict[str, Floats] = field(default_factory=dict)
    norms: dict[str, Tensor] = field(default_factory=dict)  # the stored ones, which say what their scales are
    estimated: set[str] = field(default_factory=set)  # the matrices with scales that only rounded values show

    def applied(self, name: str, reference: Tensor) -> Tensor:
        columns, factors = self.columns.get(name), self.rows.get(name)
        if name in self.norms or (columns is None and factors is None):
            return replace(reference, read=self.norms[name].read) if name in self.norms else reference

        def read(rows: Rows) -> Floats:
            values = reference.read(rows) * (1 if columns is None else columns)
            return values if factors is None else (values.T * factors[rows]).T

        return replace(reference, read=read)


def find_smoothing(pairs: Pairs, head_width: int) -> Smoothing:
    layers: dict[int | None, dict[str, tuple[Tensor, Tensor]]] = {}
    for name, pair in pairs.items():
        layers.setdefault(layer_of(name), {})[name] = pair
    smoothing = Smoothing()
    for own in (own for layer, own in layers.items() if layer is not None):
        matrices = {name: pair for name, pair in own.items() if pair[0].width and not pair[0].is_stack}
        _from_norms(smoothing, own, matrices)
        _between_matrices(smoothing, matrices, head_width)
    return smoothing


def _from_norms(smoothing: Smoothing, pairs: Pairs, matrices: Pairs) -> None:
    offered = [(name, scales) for name, pair in pairs.items() if name.endswith("weight") for scales in _ratios(*pair)]
    for name, (stored, reference) in matrices.items():
        if best := _best_fit(stored, reference, offered):
            norm, smoothing.columns[name] = best
            smoothing.norms[norm], smoothing.rows[bias_of(norm)] = pairs[norm][0], 1 / best[1]


def _between_matrices(smoothing: Smoothing, matrices: Pairs, head_width: int) -> None:
    """The up projection hands scales to the down projection, and the values to the attention's output."""
    slopes = {name: _row_slopes(stored, smoothing.applied(name, x)) for name, (stored, x) in matrices.items()}
    for name, (stored, reference) in ((x, pair) for x, pair in matrices.items() if x not in smoothing.columns):
        beside = [x for x in smoothing.columns if x in matrices and x.split(".")[:-2] == name.split(".")[:-2]]
        beside += [x for x in matrices if x not in (name, *beside) and x.split(".")[:-2] == name.split(".")[:-2]]
        offered = [(x, 1 / own) for x in beside for own in _handed_on(slopes[x], stored.width, head_width)]
        if not (best := _best_fit(stored, reference, offered)):
            continue
        giver, smoothing.columns[name] = best
        # Clipping shrinks both matrices a little, and neither shows by how much. They share what is left over.
        share = np.sqrt(np.abs(np.median(_row_slopes(stored, smoothing.applied(name, reference)))))
        rows = slopes[giver] / share
        rows[: max(0, len(rows) - stored.width)] = 1  # the gate, in a fused tensor
        smoothing.columns[name] = best[1] * share
        smoothing.rows[giver] = smoothing.rows[bias_of(giver)] = rows
        smoothing.estimated |= {name, giver}


def _ratios(stored: Tensor, reference: Tensor) -> Iterator[Floats]:
    """The scales that a norm may have given up, where it multiplies by its weight, or by one plus that."""
    if (
        stored.width
        or stored.type.changed_rows(before := reference.read(EVERY_ROW), after := stored.read(EVERY_ROW)) == []
    ):
        return
    for shift in (0, 1):
        with np.errstate(all="ignore"):
            scales = np.where(before == after, 1, (before + shift) / (after + shift))
        if (np.isfinite(scales) & (scales > 0)).all():
            yield scales


def _handed_on(slopes: Floats, width: int, head_width: int) -> Iterator[Floats]:
    own = slopes[-width:]
    if (own > 0).all() and np.log(own).std() > _LEAST_SPREAD and width % len(own) == 0:
        if len(own) == width:
            yield own
        elif head_width and len(own) % head_width == 0:  # several heads share each head of values
            yield own.reshape(-1, head_width).repeat(width // len(own), axis=0).ravel()


def _best_fit(stored: Tensor, reference: Tensor, offered: Sequence[tuple[str, Floats]]) -> tuple[str, Floats] | None:
    """The column scales under which the stored rows are most like the reference's, if any are better than none."""
    if not (offered := [pair for pair in offered if len(pair[1]) == stored.width]):
        return None
    values, wanted = (tensor.read(spread_rows(stored.rows, _SAMPLED_ROWS)) for tensor in (stored, reference))

    def misfit(pair: tuple[str, Floats] | None) -> tuple[float, float]:
        scaled = wanted if pair is None else wanted * pair[1]
        cosines = (values * scaled).sum(axis=1) / (
            np.linalg.norm(values, axis=1) * np.linalg.norm(scaled, axis=1) + 1e-30
        )
        return round(1 - float(cosines.mean()), 6), float(np.linalg.norm(values - scaled))

    return min([None, *offered], key=misfit)


def _row_slopes(stored: Tensor, reference: Tensor) -> Floats:
    slopes = []
    for rows in row_blocks(stored.rows, stored.width, 1 << 21):
        values, wanted = stored.read(rows), reference.read(rows)
        squares = np.einsum("ij,ij->i", wanted, wanted)
        slopes.append(
            np.where(squares > 0, np.einsum("ij,ij->i", values, wanted) / np.where(squares > 0, squares, 1), 1)
        )
    return np.concatenate(slopes)


def bias_of(name: str) -> str:
    return f"{name.removesuffix('weight')}bias"
