"""Recognises tensors that were made from an adapter's merge in half precision, and not from the reference's own."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

from harness.golden.checksums import Weight
from harness.weights.comparison import TensorComparison
from harness.weights.source import Tensor, WeightSource

OF_MERGE = "/"  # stands between the name of a merge and a form or a storage, as in "safe merge/int8"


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
