"""The weights link for artifacts whose tensors are read back and set beside the reference's."""

import math
from collections.abc import Sequence

from harness.compare.verdict import Finding, Verdict
from harness.support.spelling import counted
from harness.trace.closeness import Closeness
from harness.weights.judge import NEAR, WeightsLink, wrong_weights

# docs/figures.md has what sound tensors reach.
ROW_MULTIPLE = 3
ZEROED_ROW = 0.9  # such a row's error is 1


def compare_closeness(tensors: Sequence[Closeness]) -> WeightsLink:
    found = [tensor for tensor in tensors if tensor.dtype]
    # Another build or tool may round otherwise. One tensor that comes out the same shows that this one does not.
    same_quantizer = any(x.changed_rows == 0 and not x.deterministic for x in found)
    redone = [x for x in found if x.changed_rows is not None and (x.deterministic or same_quantizer)]
    changed = {id(x) for x in redone if x.changed_rows}
    wrong = [x for x in found if id(x) in changed or x.error > x.bound or _has_a_wrong_row(x) or _is_scaled(x)]
    missing = [f"{x.name} is missing, or has other values" for x in tensors if not x.dtype]
    if not wrong and not missing:
        reason = f"{counted(len(redone), 'tensor')} as their types round the reference's"
        if bounded := len(found) - len(redone):
            reason += f", and {bounded} within their types' bounds"
        return WeightsLink(Finding("weights", Verdict.PASS, reason), None)
    near = list(dict.fromkeys(x.name for x in wrong if x.error < max(NEAR, x.bound) and _wrong_row(x) is None))
    names = {x.name for x in wrong}
    trained = len(near) > 2 or (len(near) == 2 and not any(map(_is_scaled, wrong)))
    another = near if trained and 2 * len(near) >= len(names) else []
    problems = list(dict.fromkeys([*map(_how_it_differs, wrong), *missing]))
    finding = wrong_weights(problems, another, len({x.name for x in found}))
    return WeightsLink(finding, None, may_be_equivalent=not wrong)


def row_limit(bound: float) -> float:
    return min(ROW_MULTIPLE * bound, max(ZEROED_ROW, 1.3 * bound))


def slope_limit(tensor: Closeness) -> float:
    """Quantizers clip and fit their scales, which moves the slope by a share of their error. Few values add chance."""
    chance = 5 / math.sqrt(tensor.rows * (tensor.width or 1))
    return 1.5 * tensor.residual**2 + (0.15 + chance) * tensor.residual + 1e-6


def _has_a_wrong_row(tensor: Closeness) -> bool:
    return bool(tensor.width) and tensor.worst_row_error > row_limit(tensor.bound)


def _is_scaled(tensor: Closeness) -> bool:
    # What its quantizer makes again is sound, though clipping, or equal values that round one way, move its slope.
    suspect = bool(tensor.changed_rows) or (tensor.changed_rows is None and not tensor.deterministic)
    return suspect and abs(tensor.slope - 1) > slope_limit(tensor) and tensor.residual <= tensor.bound


def _wrong_row(tensor: Closeness) -> int | None:
    if tensor.changed_rows == 1:
        return tensor.first_changed_row
    stands_out = not tensor.changed_rows and tensor.worst_row_error > ROW_MULTIPLE * tensor.error
    return tensor.worst_row if stands_out and _has_a_wrong_row(tensor) else None


def _how_it_differs(tensor: Closeness) -> str:
    if (row := _wrong_row(tensor)) is not None:
        return f"{tensor.name} has one wrong {'row' if tensor.width else 'value'}, number {row}"
    if _is_scaled(tensor):
        return f"{tensor.name} is scaled by {tensor.slope:.4g}"
    if tensor.changed_rows and 2 * tensor.changed_rows < tensor.rows and tensor.width:
        return f"{tensor.name} has {tensor.changed_rows} wrong rows, from number {tensor.first_changed_row}"
    return f"{tensor.name} differs a little" if tensor.error < NEAR else f"{tensor.name} has other values"
