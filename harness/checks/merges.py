"""Records what an adapter's merges in half precision give, so that a golden can judge them without the reference."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from harness.checks.weights import CHECKSUMS
from harness.core.check import Check, Evidence
from harness.core.roundings import ByRecipe
from harness.reference.step_values import MERGES, MergeRun
from harness.weights.merges import only_merges, shipped_recipes
from harness.weights.types import BASE_DTYPE

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder


class HalfMerges(Check):
    """It finds nothing itself. Its part gives the other checks their limit, for an artifact of such a merge."""

    part, needs_its_part = MERGES, False

    def record(self, reference: "Recorder") -> list[MergeRun]:
        from harness.reference.recording.weights import describe_weights

        weights = reference.golden.part(CHECKSUMS) or describe_weights(reference.model, reference.share_done)
        recorded = []
        for recipe in shipped_recipes(weights, reference.golden.declared.values(BASE_DTYPE)[0]):
            run = reference.rounded(ByRecipe(recipe=recipe))
            # Only a server takes whole sketches, and it is held to the merges themselves.
            if run.is_finite:
                recorded.append(
                    MergeRun(recipe, run if recipe == only_merges(recipe) else replace(run, differences=[]))
                )
        return recorded

    def judge(self, evidence: Evidence) -> Iterable[object]:
        return ()
