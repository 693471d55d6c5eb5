"""The weights link: is each stored tensor what its type's rounding makes of the reference's?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.compare.verdict import FaultKind, Finding, Link, Verdict
from harness.support.spelling import counted

# docs/figures.md has what sound tensors reach.
ROW_MULTIPLE = 3
ZEROED_ROW = 0.9  # such a row's error is 1
CLIPPING = 0.15  # a quantizer that clips, or fits its scales, moves the slope by this share of its error
NEAR = 0.5  # an unrelated tensor is about 1.4 away, and a fine-tuned one well under this
RESHAPED = 0.05  # a converter that moves a factor from one tensor into another changes both by more
_MOST_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class TensorComparison:
    """One of the reference's tensors beside the artifact's. Errors are shares of the reference's norm."""

    name: str  # in the reference
    rows: int
    width: int  # 0 for a vector, whose rows are its values
    dtype: str = ""  # as the artifact stores it; empty where the artifact has nothing like it
    non_finite: int = 0
    bound: float = 0  # the most that its type's rounding makes of `error`
    error: float = 0
    slope: float = 1  # of the stored values against the reference's
    residual: float = 0  # the error with that slope divided out
    worst_row: int = 0
    worst_row_error: float = 0
    # How many rows are not what the type's quantizer makes of the reference's. None where that cannot be told.
    changed_rows: int | None = None
    first_changed_row: int = 0
    deterministic: bool = False  # every tool rounds to its type alike, so any changed row is a fault
    guessed: bool = False  # the stored tensor is only the nearest one, and the graph link will not use its values
    misplaced_as: str = ""  # the artifact's name for the wrong place that it stands in


def judge_weights(tensors: Sequence[TensorComparison]) -> Finding:
    found = [tensor for tensor in tensors if tensor.dtype]
    # Another build or tool may round otherwise. One tensor that comes out the same shows that this one does not.
    same_quantizer = any(x.changed_rows == 0 and not x.deterministic for x in found)

    def is_redone(tensor: TensorComparison) -> bool:
        return tensor.changed_rows is not None and (tensor.deterministic or same_quantizer)

    wrong = [x for x in found if (is_redone(x) and x.changed_rows) or _is_out_of_bounds(x)]
    problems = [
        *map(_how_it_differs, wrong),
        *_misplacements([x for x in found if x.misplaced_as]),
        *(f"{x.name} is missing, or has other values" for x in tensors if not x.dtype),
    ]
    names = {x.name for x in found}
    if not problems:
        bounded = {x.name for x in found if not is_redone(x)}
        reason = f"{counted(len(names - bounded), 'tensor')} as their types round the reference's"
        reason += f", and {len(bounded)} within their types' bounds" if bounded else ""
        return Finding("weights", Verdict.PASS, reason, link=Link.WEIGHTS)

    if retrained := _retrained(wrong):
        reason = (
            f"this is another checkpoint of this model: {len(retrained)} of {len(names)} tensors differ a little from "
            "the reference's. Look for a base model in place of its fine-tune, or an adapter left unmerged"
        )
        where = f"Such as: {', '.join(retrained[:_MOST_NAMED])}."
    else:
        problems = list(dict.fromkeys(problems))
        more = f"; and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
        reason, where = f"the weights are not the reference's: {'; '.join(problems[:_MOST_NAMED])}{more}", ""
    # A factor that was moved shows in two tensors at least, and in all of their rows.
    reshaped = len(wrong) != 1 and all(x.guessed and x.error >= RESHAPED and _wrong_row(x) is None for x in wrong)
    finding = Finding("weights", Verdict.DRIFT, reason, where, kind=FaultKind.FILES, link=Link.WEIGHTS)
    return replace(finding, may_be_a_layout=reshaped)


def row_limit(bound: float) -> float:
    return min(ROW_MULTIPLE * bound, max(ZEROED_ROW, 1.3 * bound))


def slope_limit(tensor: TensorComparison) -> float:
    """Rounding moves the slope by chance too: less, the more values there are."""
    share = 5 / math.sqrt(tensor.rows * (tensor.width or 1)) + (0 if tensor.deterministic else CLIPPING)
    return 1.5 * tensor.residual**2 + share * tensor.residual + 1e-6


def _is_out_of_bounds(tensor: TensorComparison) -> bool:
    return tensor.error > tensor.bound or _has_a_wrong_row(tensor) or _is_scaled(tensor)


def _has_a_wrong_row(tensor: TensorComparison) -> bool:
    return bool(tensor.width) and tensor.worst_row_error > row_limit(tensor.bound)


def _is_scaled(tensor: TensorComparison) -> bool:
    # A tensor that its quantizer makes again is sound, even where clipping has moved its slope.
    suspect = bool(tensor.changed_rows) or (tensor.changed_rows is None and not tensor.deterministic)
    return suspect and abs(tensor.slope - 1) > slope_limit(tensor) and tensor.residual <= tensor.bound


def _wrong_row(tensor: TensorComparison) -> int | None:
    """The row to blame, where only one is wrong."""
    if tensor.changed_rows == 1:
        return tensor.first_changed_row
    stands_out = not tensor.changed_rows and tensor.worst_row_error > ROW_MULTIPLE * tensor.error
    return tensor.worst_row if stands_out and _has_a_wrong_row(tensor) else None


def _retrained(wrong: Sequence[TensorComparison]) -> list[str]:
    """The tensors that differ a little, if there are enough of them to suggest another checkpoint."""
    near = list(dict.fromkeys(x.name for x in wrong if x.error < max(NEAR, x.bound) and _wrong_row(x) is None))
    trained = len(near) > 2 or (len(near) == 2 and not any(map(_is_scaled, wrong)))
    return near if trained and 2 * len(near) >= len({x.name for x in wrong}) else []


def _how_it_differs(tensor: TensorComparison) -> str:
    if (row := _wrong_row(tensor)) is not None:
        return f"{tensor.name} has one wrong {'row' if tensor.width else 'value'}, number {row}"
    if _is_scaled(tensor):
        return f"{tensor.name} is scaled by {tensor.slope:.4g}"
    if tensor.changed_rows and 2 * tensor.changed_rows < tensor.rows and tensor.width:
        return f"{tensor.name} has {tensor.changed_rows} wrong rows, from number {tensor.first_changed_row}"
    return f"{tensor.name} differs a little" if tensor.error < NEAR else f"{tensor.name} has other values"


def _misplacements(misplaced: Sequence[TensorComparison]) -> list[str]:
    if len(misplaced) == 2:
        return [f"{misplaced[0].name} and {misplaced[1].name} are swapped"]
    return [f"{tensor.name} stands in the place of {tensor.misplaced_as}" for tensor in misplaced]
