"""The weights link: is each stored tensor what its type's rounding makes of the reference's?"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from harness.core.finding import FaultKind, Finding, Link, Verdict
from harness.golden.checksums import layer_of
from harness.golden.head import HEAD_MODULE
from harness.support.spelling import counted, some_of
from harness.weights.comparison import TensorComparison, Unpaired
from harness.weights.grids import Moves
from harness.weights.unpaired import acts_on_every_token

# docs/figures.md has what sound tensors reach.
ROW_MULTIPLE = 3
ZEROED_ROW = 0.9  # such a row's error is 1
WRONG_BLOCK = 1.25  # an importance matrix can give up a block's one outlier, and with it most of its norm
CLIPPING = 0.15  # a quantizer that clips, or fits its scales, moves the slope by this share of its error
PART_MULTIPLE = 1.4  # one part may have more outliers than the whole has
SMALLEST_PART_SLOPE = 0.01
SPECTRUM = 1.25
PATTERNED_SHARE = 0.1  # of the tensors: an adapter is in every layer, where a sound file has an odd tensor or two
NEAR = 0.5  # an unrelated tensor is about 1.4 away, and a fine-tuned one well under this
RESHAPED = 0.05  # a converter that moves a factor from one tensor into another changes both by more
_OTHER_CHECKPOINT = (
    "See which checkpoint it was made from. If that lacked an adapter, merge the adapter first. "
    "If it is the model that you want, give that one as the reference."
)


def wrong_tensors(tensors: Sequence[TensorComparison]) -> list[TensorComparison]:
    """Among those that were paired."""
    found = [tensor for tensor in tensors if not tensor.unpaired]
    patterned = sum(x.spectrum > SPECTRUM for x in found) > max(1, PATTERNED_SHARE * sum(x.spectrum > 0 for x in found))
    is_redone = _redone_among(found)
    return [
        x
        for x in found
        if (is_redone(x) and x.changed_rows)
        or x.fault
        or _is_beyond_rounding(x)
        or (patterned and x.spectrum > SPECTRUM)
    ]


def _redone_among(found: Sequence[TensorComparison]) -> Callable[[TensorComparison], bool]:
    """Another build or tool may round differently. One tensor that comes out the same shows that this one does not."""
    same_quantizer = any(x.changed_rows == 0 and not x.deterministic for x in found)
    return lambda tensor: tensor.changed_rows is not None and (tensor.deterministic or same_quantizer)


def judge_weights(tensors: Sequence[TensorComparison]) -> Finding:
    found = [tensor for tensor in tensors if not tensor.unpaired]
    wrong, names, is_redone = wrong_tensors(tensors), {x.name for x in found}, _redone_among(found)
    problems = [
        *map(_how_it_differs, wrong),
        *_misplacements([x for x in found if x.misplaced_as]),
        *(f"{_in_words(x.name)} is missing, or has other values" for x in tensors if x.unpaired == Unpaired.MISSING),
    ]
    if not problems:
        bounded = {x.name for x in found if not is_redone(x) and not x.on_its_grid and x.moves != Moves.NOT}
        reason = f"{counted(len(names - bounded), 'tensor')} as their types round the reference's"
        reason += f", and {len(bounded)} within their types' bounds" if bounded else ""
        return Finding("weights", Verdict.PASS, reason, link=Link.WEIGHTS)

    if retrained := _retrained(wrong):
        reason = (
            f"it is another checkpoint of the same architecture: {len(retrained)} of {len(names)} tensors "
            f"differ by more than rounding can explain. {_likely_cause(wrong)}"
        )
        errors = {x.name: x.error / (x.bound or 1) for x in wrong}
        where = f"Worst: {some_of(sorted(retrained, key=lambda name: -errors[name]))}."
    else:
        reason, where = f"the weights are not the reference's: {some_of(list(dict.fromkeys(problems)), '; ')}", ""
    # A factor that was moved shows in two tensors at least, and in all of their rows.
    reshaped = len(wrong) != 1 and all(x.guessed and x.error >= RESHAPED and _wrong_row(x) is None for x in wrong)
    absent = [x for x in tensors if x.unpaired == Unpaired.MISSING or x.misplaced_as]
    reshaped = reshaped and all(acts_on_every_token(x.name) for x in (*wrong, *absent))
    finding = Finding("weights", Verdict.DRIFT, reason, where, kind=FaultKind.FILES, link=Link.WEIGHTS)
    return replace(
        finding,
        in_doubt="some tensors" if reshaped else "",
        moves_numbers=True,
        advice=_OTHER_CHECKPOINT if retrained else "",
    )


def is_another_checkpoint(tensors: Sequence[TensorComparison]) -> bool:
    return bool(_retrained(wrong_tensors(tensors)))


def _in_words(name: str) -> str:
    """A head's layers have no names of the reference's."""
    if not name.startswith(HEAD_MODULE):
        return name
    layer, kind = name.split(".")[-2:]
    return f"the {kind} of its head's layer {int(layer.removeprefix('linear')) + 1} (a pooler or a dense layer)"


def row_limit(bound: float) -> float:
    return min(ROW_MULTIPLE * bound, max(ZEROED_ROW, 1.3 * bound))


def slope_limit(residual: Any, values: int, clipping: float = CLIPPING) -> Any:
    """Rounding moves the slope by chance too: less, the more values there are."""
    return 1.5 * residual**2 + (5 / values**0.5 + clipping) * residual + 1e-6


def _is_beyond_rounding(tensor: TensorComparison) -> bool:
    whole = tensor.error > tensor.bound or _is_scaled(tensor)
    in_part = tensor.part_slope is not None and tensor.changed_rows != 0
    return whole or in_part or _has_a_wrong_row(tensor) or bool(tensor.wrong_blocks or tensor.unrounded_rows)


def _has_a_wrong_row(tensor: TensorComparison) -> bool:
    """With one scale for a whole tensor, its quantizer rounds a small row to zeros."""
    return bool(tensor.width) and tensor.worst_row_error > row_limit(tensor.bound) and tensor.changed_rows != 0


def _is_scaled(tensor: TensorComparison) -> bool:
    # A tensor that its quantizer makes again is sound, even where clipping has moved its slope.
    suspect = bool(tensor.changed_rows) or (tensor.changed_rows is None and not tensor.deterministic)
    limit = slope_limit(tensor.residual, tensor.size, 0 if tensor.deterministic else CLIPPING)
    return suspect and not tensor.on_its_grid and abs(tensor.slope - 1) > limit and tensor.residual <= tensor.bound


def _wrong_row(tensor: TensorComparison) -> int | None:
    """The row to blame, where only one is wrong."""
    if tensor.changed_rows == 1:
        return tensor.first_changed_row
    stands_out = (
        not tensor.changed_rows and tensor.part_rows < 2 and tensor.worst_row_error > ROW_MULTIPLE * tensor.error
    )
    return tensor.worst_row if stands_out and _has_a_wrong_row(tensor) else None


def _retrained(wrong: Sequence[TensorComparison]) -> list[str]:
    """The tensors that differ a little, if there are enough of them to suggest another checkpoint."""
    wrong = [x for x in wrong if x.unrounded_rows or not x.fault]
    all_over = [x for x in wrong if _wrong_row(x) is None and not x.wrong_blocks and x.part_slope is None]
    near = list(dict.fromkeys(x.name for x in all_over if x.error < max(NEAR, x.bound)))
    trained = len(near) > 2 or (len(near) == 2 and not any(map(_is_scaled, wrong)))
    only_scaled = 2 * sum(map(_is_scaled, wrong)) > len(wrong)
    return near if trained and not only_scaled and 2 * len(near) >= len({x.name for x in wrong}) else []


def _likely_cause(wrong: Sequence[TensorComparison]) -> str:
    if all(x.width and layer_of(x.name) is not None for x in wrong):
        return "All of them are attention or feed-forward matrices, as when an adapter was not merged"
    return "Look for a base model in place of its fine-tune, or for another step of the training"


def _how_it_differs(tensor: TensorComparison) -> str:
    if tensor.slope == 0:
        return f"{tensor.name} is all zeros"
    if tensor.fault and not (_is_scaled(tensor) and abs(tensor.slope - 1) > SMALLEST_PART_SLOPE):
        return f"{tensor.name} {tensor.fault}"
    is_an_expert = tensor.part.startswith("expert")
    if (row := _wrong_row(tensor)) is not None and not is_an_expert:
        return f"{tensor.name} has one wrong {'row' if tensor.width else 'value'}, number {row}"
    if is_an_expert and tensor.worst_row_error > 1:
        return f"{tensor.name} has other values in {tensor.part}"
    if tensor.wrong_blocks:
        where = f", in {tensor.part}" if tensor.part else ""
        return f"{tensor.name} has {counted(tensor.wrong_blocks, 'block')} of zeros or of other values{where}"
    if tensor.part_slope is not None and tensor.part:
        return f"{tensor.name} is scaled by {tensor.part_slope:.3g} in {tensor.part}"
    if _is_scaled(tensor):
        return f"{tensor.name} is scaled by {tensor.slope:.4g}"
    if tensor.part:
        return f"{tensor.name} differs by more than rounding can explain, in {tensor.part}"
    if tensor.changed_rows and 2 * tensor.changed_rows < tensor.rows and tensor.width:
        return f"{tensor.name} has {tensor.changed_rows} wrong rows, from number {tensor.first_changed_row}"
    return f"{tensor.name} differs a little" if tensor.error < NEAR else f"{tensor.name} has other values"


def _misplacements(misplaced: Sequence[TensorComparison]) -> list[str]:
    if len(misplaced) == 2:
        return [f"{misplaced[0].name} and {misplaced[1].name} are swapped"]
    return [f"{tensor.name} stands in the place of {tensor.misplaced_as}" for tensor in misplaced]
