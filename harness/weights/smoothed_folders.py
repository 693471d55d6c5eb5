"""Recognises SmoothQuant in an artifact whose tensors have other names than the reference's.

Each of its norms is the reference's over some scales, and the matrix that follows is the reference's times them.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from harness.golden.checksums import layer_of
from harness.golden.sketch import Floats
from harness.weights.by_name import Recomputed
from harness.weights.by_value import PairedSource
from harness.weights.grids import WHOLE, GridType, integers
from harness.weights.smoothing import Smoothing, bias_of
from harness.weights.source import EVERY_ROW, Rows, Tensor, WeightSource, spread_rows

_SAME_ROW = 0.98  # the cosine of a row with its copy in int8 is above this, and that with any other row far below
_SAMPLED_ROWS = 8
_RESERVED_ROWS = 2
_MOVED = 0.02  # the most that storing a norm in half precision changes one of its values, twice over
_SLACK = 2.0**-7  # the converter may compute in half precision, and the scales are read from a rounded norm


class SmoothedPairs(PairedSource):
    """The artifact beside the reference with the same scales moved."""

    def __init__(self, reference: Mapping[str, Tensor], artifact: WeightSource, config: Any, moved: set[str]) -> None:
        super().__init__(reference, artifact, config)
        self._moved = moved

    def smoothed_reference(self) -> WeightSource:
        source = WeightSource()
        source.tensors = {name: self._reference[name] for name in self._moved}
        return source

    def comparisons(self, *args: Any, **options: Any) -> Any:
        return (replace(x, smoothed=x.name in self._moved) for x in super().comparisons(*args, **options))


def paired_with_smoothing(reference: Mapping[str, Tensor], artifact: WeightSource, config: Any) -> PairedSource:
    if tables := {name: x for name, x in artifact.tensors.items() if x.is_lookup and "position" in name}:
        artifact.tensors = {
            **artifact.tensors,
            **{name: _with_reserved_rows(x, reference) for name, x in tables.items()},
        }
    smoothing, recomputed = Smoothing(), dict[str, Tensor]()
    for norm, matrix in (map(artifact.tensors.__getitem__, names) for names in artifact.smoothable()):
        if _add_scales(smoothing, norm, matrix, reference):
            own = [x for name, x in artifact.tensors.items() if name.startswith(norm.name.rpartition("/")[0])]
            recomputed |= {x.name: _as_recomputed(x) for x in (*own, matrix)}
    if not recomputed:
        return PairedSource(reference, artifact, config)
    artifact.tensors = {name: _with_reserved_rows(x, reference) for name, x in artifact.tensors.items()} | recomputed
    moved = {*smoothing.columns, *smoothing.rows, *smoothing.norms} & reference.keys()
    return SmoothedPairs({name: smoothing.applied(name, x) for name, x in reference.items()}, artifact, config, moved)


def _add_scales(smoothing: Smoothing, norm: Tensor, matrix: Tensor, reference: Mapping[str, Tensor]) -> bool:
    """Looks for the reference's norm whose scales turn some of its layer's matrices into parts of `matrix`."""
    layer = {name: x for name, x in reference.items() if layer_of(name) == layer_of(norm.name)}
    stored, rows = norm.read(EVERY_ROW), _unit(matrix.read(EVERY_ROW))
    with np.errstate(all="ignore"):
        offered = {
            name: np.nan_to_num(x.read(EVERY_ROW) / stored, nan=1)
            for name, x in layer.items()
            if x.shape == norm.shape and name.endswith("weight")
        }
    if any(np.abs(scales - 1).max() < _MOVED for scales in offered.values()):
        return False

    def likeness(name: str, scales: Floats) -> float:
        sample = _unit(layer[name].read(spread_rows(layer[name].rows, _SAMPLED_ROWS)) * scales)
        return float(np.median((sample @ rows.T).max(axis=1)))

    matrices = [name for name, x in layer.items() if x.width == matrix.width]
    fits = {
        own: {name: fit for name in matrices if (fit := likeness(name, scales)) > _SAME_ROW}
        for own, scales in offered.items()
        if (np.isfinite(scales) & (scales > 0)).all()
    }
    best = max(fits, key=lambda own: sum(fits[own].values()), default="")
    if not fits.get(best):
        return False
    smoothing.columns |= dict.fromkeys(fits[best], offered[best])
    smoothing.norms[best], smoothing.rows[bias_of(best)] = norm, 1 / offered[best]
    return True


def _with_reserved_rows(stored: Tensor, reference: Mapping[str, Tensor]) -> Tensor:
    """OPT's and RoBERTa's tables of positions start with rows that no position reads, and converters drop those."""
    shape = stored.rows + _RESERVED_ROWS, stored.width
    if not (table := next((x for name, x in reference.items() if x.shape == shape and "position" in name), None)):
        return stored
    values = np.vstack([stored.type.rounded(table.read(slice(_RESERVED_ROWS))), stored.read(EVERY_ROW)])
    return replace(stored, shape=shape, read=values.__getitem__)


def _as_recomputed(tensor: Tensor) -> Tensor:
    """It can no longer be made again bit for bit, so each weight is held to its nearest level."""
    if tensor.type.name != "int8":
        return replace(tensor, type=Recomputed(tensor.type, 0 if tensor.type.name == "float32" else _SLACK))

    def scales(rows: Rows) -> tuple[Floats, float]:
        return np.abs(tensor.read(rows)).max(axis=1, keepdims=True) / np.float32(127), 0

    return replace(tensor, type=GridType(integers(8), (1, WHOLE), True, scales, slack=_SLACK))


def _unit(rows: Floats) -> Floats:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30))
