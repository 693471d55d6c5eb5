"""Compares an artifact's tensors with the checksums in a golden, and finds how each of them was rounded."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from harness.golden.checksums import PLUS_ONE, Weight, layer_of
from harness.weights.casts import cast_fault
from harness.weights.comparison import TensorComparison, Unpaired
from harness.weights.matching import Match, match, same_place
from harness.weights.merges import OF_MERGE, merge_of
from harness.weights.source import ChecksummedSource
from harness.weights.unpaired import kind_of, sort_unpaired

Recipe = dict[str, str]  # the storage of each of the reference's tensors, after the half merge that it is of, if any


def compare_by_checksum(
    source: ChecksummedSource, weights: Sequence[Weight]
) -> tuple[list[TensorComparison], Recipe | None]:
    """There is no recipe where the artifact's rounding cannot be redone on the reference."""
    matches, extra = match(source, weights)
    misplaced = _misplaced(matches, weights)
    tensors = [replace(_named(x, source), misplaced_as=x.tensor if x in misplaced else "") for x in matches]
    tensors += [replace(each.comparison, name=equal.name) for each in matches for equal in each.weights[1:]]
    found = {tensor.name for tensor in tensors}
    lost = {
        x.name: TensorComparison(name=x.name, rows=x.rows, width=x.width, unpaired=_if_lost(x))
        for x in reversed(weights)
        if x.name not in found and x.norm  # converters drop a bias of zeros
    }
    tensors += sort_unpaired(list(lost.values())[::-1], extra, list(found))
    is_read = not any(x.is_unread_and_rounded for x in tensors)
    return tensors, _recipe(matches) if is_read else None


def _named(each: Match, source: ChecksummedSource) -> TensorComparison:
    fault = (
        "" if each.exact else cast_fault(source.tensors[each.tensor], each.comparison.error, each.weights[0].lossless)
    )
    return replace(each.comparison, fault=fault)


def _if_lost(weight: Weight) -> Unpaired:
    """Outside the layers, a golden does not say which tensors are buffers, which an engine may compute anew."""
    is_learned = weight.expected or re.search(r"lm_head|norm|\bln_f\b", weight.name, re.I)
    return Unpaired.MISSING if is_learned else Unpaired.UNREAD


def is_uniform(recipe: Recipe, weights: Sequence[Weight], dtype: str) -> bool:
    """Whether the recipe is the one that goldens record for this stored type."""
    rounded = {x.name for x in weights if (dtype != "int8" or x.quantized) and dtype not in x.lossless}
    return all(storage == (dtype if name in rounded else "float32") for name, storage in recipe.items())


def _recipe(matches: Sequence[Match]) -> Recipe | None:
    recipe: Recipe = {}
    for each in matches:
        for weight in each.weights:
            storage = "float32" if each.storage in weight.lossless else each.storage
            # A tied tensor that is stored in two ways, or one that was shifted before it was rounded.
            shifted = weight.form == PLUS_ONE and each.storage != "float32"
            if merge := merge_of(weight):
                storage = f"{merge}{OF_MERGE}{storage}"
            if recipe.setdefault(weight.name, storage) != storage or shifted:
                return None
    return recipe


def _misplaced(matches: Sequence[Match], weights: Sequence[Weight]) -> set[Match]:
    """Right tensors in the wrong place: in another layer, or where the other layers have another kind."""
    exact = [each for each in matches if each.exact and layer_of(each.tensor) is not None]
    wrong = {x for x in exact if not any(same_place(x.tensor, y.name) or layer_of(y.name) is None for y in x.weights)}
    slots: dict[tuple[str, int], list[Match]] = defaultdict(list)
    for each in exact:
        if len({weight.name for weight in each.weights}) == 1 and layer_of(each.weights[0].name) is not None:
            slots[re.sub(r"layer_\d+", "", each.tensor), each.part].append(each)
    order, taken = {kind_of(weight.name): index for index, weight in reversed(list(enumerate(weights)))}, set[str]()
    for _, in_slot in sorted(slots.items()):
        votes = Counter(kind_of(each.weights[0].name) for each in in_slot)
        # Two layers cannot outvote each other. Converters keep the model's order, so that decides.
        taken.add(usual := min(votes, key=lambda kind: (-votes[kind], kind in taken, order[kind])))
        wrong.update(each for each in in_slot if kind_of(each.weights[0].name) != usual)
    return wrong
