"""Recognises tensors that were made from an adapter's merge in half precision, and not from the reference's own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from harness.golden.checksums import Weight
from harness.weights.comparison import TensorComparison
from harness.weights.source import Tensor, WeightSource

OF_MERGE = "/"  # stands between the name of a merge and a form or a storage, as in "safe merge/int8"
CAST = "cast merge"  # the reference's own tensor, rounded


def compare_with_merges(wanted: Tensor, compare: Callable[[Tensor], TensorComparison]) -> TensorComparison:
    """Compares a stored tensor with the reference's, or with a half merge if it is an exact rounding of only that."""
    if _is_exact(compared := compare(wanted)):
        return compared
    if not (merge := next(filter(_is_exact, map(compare, wanted.half_merges.values())), None)):
        return compared
    # The error is still told against the reference, so the bound moves by what merging has added to it.
    return replace(merge, error=compared.error, bound=merge.bound + max(compared.error - merge.error, 0))


def _is_exact(compared: TensorComparison) -> bool:
    """Whether each test of rounding that applies to the tensor's type holds."""
    return not (compared.changed_rows or compared.unrounded_rows or compared.non_finite)


def merge_of(weight: Weight) -> str:
    return weight.form.rpartition(OF_MERGE)[0]


def stretch_of(weight: Weight) -> str:
    """The weight's form, whichever merge it is of."""
    return weight.form.rpartition(OF_MERGE)[2]


def only_merges(recipe: Mapping[str, str]) -> dict[str, str]:
    """The recipe that takes the same half merges, and rounds nothing further."""
    return {name: f"{x.partition(OF_MERGE)[0]}{OF_MERGE}float32" for name, x in recipe.items() if OF_MERGE in x}


def shipped_recipes(weights: Sequence[Weight], half: str) -> list[dict[str, str]]:
    """The recipes of each merge as it is, and stored in each other type. Those that repeat one are left out."""
    table, recipes = _by_merge(weights), dict[object, dict[str, str]]()
    for merge in dict.fromkeys(merge for merge, _ in table if merge):
        for dtype in ("float32", "float16", "bfloat16", "int8"):
            recipe = {}
            for name in (name for own, name in table if not own):
                source = next(x for x in (merge, CAST, "") if (x, name) in table)
                weight = table[source, name]
                # What is not in half precision is a buffer, which engines compute anew.
                is_cast = half in weight.lossless and dtype not in weight.lossless
                is_rounded = weight.quantized if dtype == "int8" else is_cast
                storage = dtype if is_rounded else "float32"
                recipe[name] = f"{source}{OF_MERGE}{storage}" if source else storage
            values = tuple(_values(table, name, storage, half) for name, storage in recipe.items())
            recipes.setdefault(values, {name: x for name, x in recipe.items() if x != "float32"})
    return list(recipes.values())


def as_shipped(recipe: dict[str, str], weights: Sequence[Weight], half: str) -> dict[str, str]:
    """The one of `shipped_recipes` that gives the same tensors, or else the recipe itself."""
    table = _by_merge(weights)

    def is_the_same(other: dict[str, str]) -> bool:
        pairs = ((name, storage, other.get(name, "float32")) for name, storage in recipe.items())
        return all(_values(table, name, own, half) == _values(table, name, theirs, half) for name, own, theirs in pairs)

    return next(filter(is_the_same, shipped_recipes(weights, half)), recipe)


def _by_merge(weights: Sequence[Weight]) -> dict[tuple[str, str], Weight]:
    return {(merge_of(weight), weight.name): weight for weight in weights if not stretch_of(weight)}


def _values(table: Mapping[tuple[str, str], Weight], name: str, storage: str, half: str) -> object:
    """A checksum that is equal for equal values, whichever merge and storage they come from."""
    merge, _, dtype = storage.rpartition(OF_MERGE)
    weight = table[merge, name]
    return weight.sums.get(half if dtype == "float32" and half in weight.lossless else dtype)


class MergedSource(WeightSource):
    """Another source's tensors, each in the half merge that a recipe names for it, if any."""

    def __init__(self, source: WeightSource, recipe: Mapping[str, str]) -> None:
        self._source, self._recipe = source, recipe

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return {
            name: x.half_merges[merge] if (merge := self._recipe.get(x.name, "").rpartition(OF_MERGE)[0]) else x
            for name, x in self._source.tensors.items()
        }
