"""The weights link: is each stored tensor what its type's rounding makes of the reference's?"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from harness.compare.verdict import FaultKind, Finding, Verdict
from harness.support.spelling import counted
from harness.trace.checksums import PLUS_ONE, STORAGES, StoredTensor, Weight, layer_of
from harness.weights.matching import Match, match, same_place

# A type's rounding, as a share of a tensor's norm. int8's is under 0.01 for normal weights, and more with outliers.
_ROUNDING = {"float32": 1e-6, "float16": 3e-4, "bfloat16": 2e-3, "int8": 1.2e-2}
NEAR = 0.5  # an unrelated tensor is about 1.4 away, and a fine-tuned one well under this
_RESHAPED = 0.05  # a converter that moves a factor from one tensor into another changes both by more
_MOST_NAMED = 3

Recipe = dict[str, str]  # how each of the reference's tensors is stored, where that changes it


@dataclass(frozen=True)
class WeightsLink:
    finding: Finding
    recipe: Recipe | None  # none where the artifact's rounding cannot be redone on the reference
    # The differences could be another layout of the same model, which only its output can tell.
    may_be_equivalent: bool = False


def compare_weights(tensors: Iterable[StoredTensor], weights: Sequence[Weight]) -> WeightsLink:
    matches = match(tensors, weights)
    found = {weight.name for each in matches for weight in each.weights}
    missing = list(dict.fromkeys(weight.name for weight in weights if weight.expected and weight.name not in found))
    differing, misplaced = [each for each in matches if not each.exact], _misplaced(matches, weights)
    if not (differing or misplaced or missing):
        reason = f"{counted(len(found), 'tensor')}, each as its type rounds the reference's"
        return WeightsLink(Finding("weights", Verdict.PASS, reason), _recipe(matches))

    problems = [*map(_how_it_differs, differing), *_swaps(misplaced), *(f"{name} is missing" for name in missing)]
    another = [each.weights[0].name for each in differing] if _is_another_checkpoint(differing) else []
    plainly_wrong = len(differing) == 1 or any(x.wrong_row is not None or x.distance < _RESHAPED for x in differing)
    finding = wrong_weights(problems, another, len(found))
    return WeightsLink(finding, _recipe(matches), may_be_equivalent=not plainly_wrong)


def wrong_weights(problems: Sequence[str], retrained: Sequence[str], total: int) -> Finding:
    """`retrained` names the tensors that differ, where they do so as another checkpoint's would."""
    if retrained:
        reason = (
            f"this is another checkpoint of this model: {len(retrained)} of {total} tensors differ a little from "
            "the reference's. Look for a base model in place of its fine-tune, or an adapter left unmerged"
        )
        where = f"Such as: {', '.join(retrained[:_MOST_NAMED])}."
    else:
        more = f"; and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
        reason, where = f"the weights are not the reference's: {'; '.join(problems[:_MOST_NAMED])}{more}", ""
    return Finding("weights", Verdict.DRIFT, reason, where, kind=FaultKind.FILES)


def is_uniform(recipe: Recipe, weights: Sequence[Weight], dtype: str) -> bool:
    """Whether the recipe is the one that goldens record for this stored type."""
    usual = {
        x.name: dtype if (dtype != "int8" or x.quantized) and dtype not in x.lossless else "float32" for x in weights
    }
    return all(usual[name] == storage for name, storage in recipe.items())


def _recipe(matches: Sequence[Match]) -> Recipe | None:
    recipe: Recipe = {}
    for each in matches:
        for weight in each.weights:
            storage = "float32" if each.storage in weight.lossless else each.storage
            # A tied tensor that is stored in two ways, or one that was shifted before it was rounded.
            shifted = weight.form == PLUS_ONE and each.storage != "float32"
            if recipe.setdefault(weight.name, storage) != storage or shifted:
                return None
    return recipe


def _is_scaled(each: Match) -> bool:
    weight, rounding = each.weights[0], _ROUNDING[STORAGES[each.storage]]
    # Rounding moves a norm too: less, the more values there are.
    least = 3 * rounding / math.sqrt(weight.rows * (weight.width or 1)) + rounding**2 + _ROUNDING["float32"]
    return abs(each.scale - 1) > least and each.unscaled_distance < 3 * rounding


def _how_it_differs(each: Match) -> str:
    weight = each.weights[0]
    if each.wrong_row is not None:
        return f"{weight.name} has one wrong {'row' if weight.width else 'value'}, number {each.wrong_row}"
    if _is_scaled(each):
        return f"{weight.name} is scaled by {each.scale:.4g}"
    return f"{weight.name} differs a little" if each.distance < NEAR else f"{weight.name} has other values"


def _is_another_checkpoint(differing: Sequence[Match]) -> bool:
    near = [each for each in differing if each.distance < NEAR and each.wrong_row is None]
    trained = len(near) > 2 or (len(near) == 2 and not any(map(_is_scaled, near)))
    return trained and 2 * len(near) >= len(differing)


def _misplaced(matches: Sequence[Match], weights: Sequence[Weight]) -> list[Match]:
    """Right tensors in the wrong place: in another layer, or where the other layers have another kind."""
    exact = [each for each in matches if each.exact and layer_of(each.tensor) is not None]
    wrong = [x for x in exact if not any(same_place(x.tensor, y.name) or layer_of(y.name) is None for y in x.weights)]
    slots: dict[tuple[str, int], list[Match]] = defaultdict(list)
    for each in exact:
        if len({weight.name for weight in each.weights}) == 1 and layer_of(each.weights[0].name) is not None:
            slots[re.sub(r"layer_\d+", "", each.tensor), each.part].append(each)
    order, taken = {_kind(weight.name): index for index, weight in reversed(list(enumerate(weights)))}, set[str]()
    for _, own in sorted(slots.items()):
        votes = Counter(_kind(each.weights[0].name) for each in own)
        # Two layers cannot outvote each other. Converters keep the model's order, so that decides.
        taken.add(usual := min(votes, key=lambda kind: (-votes[kind], kind in taken, order[kind])))
        wrong += [each for each in own if _kind(each.weights[0].name) != usual and not any(each is x for x in wrong)]
    return wrong


def _swaps(misplaced: Sequence[Match]) -> list[str]:
    if len(misplaced) == 2:
        return [f"{misplaced[0].weights[0].name} and {misplaced[1].weights[0].name} are swapped"]
    return [f"{each.weights[0].name} stands in the place of {each.tensor}" for each in misplaced]


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name, count=1)
