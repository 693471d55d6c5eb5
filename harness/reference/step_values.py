"""What the steps on the reference take and leave, for the modules that do their work."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.golden.golden import RoundingEffect
from harness.golden.parts import Part
from harness.golden.sketch import Floats
from harness.weights.source import ChecksummedSource
from harness.weights.types import BASE_DTYPE

GOLDEN_FILE, PARTS_FILE = "golden.safetensors", "parts.safetensors"  # in a step's output


@dataclass(frozen=True, kw_only=True)
class Seeding:
    config: dict[str, Any]
    miniature: bool
    is_deep: bool = False  # of a miniature
    seed: int
    recipe: int
    start: int | None  # the decoder's start token, where the case gives one


@dataclass(frozen=True)
class RoundedRun:
    differences: list[Floats]  # from the golden's sketches, by entry
    effect: RoundingEffect

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(difference).all() for difference in self.differences)


@dataclass(frozen=True)
class MergeRun:
    """The reference with an adapter's merge in half precision, perhaps stored in yet another type."""

    recipe: dict[str, str]
    run: RoundedRun


# A golden that stays in the cache of a large reference can do without it, as it can without the checksums.
MERGES = Part[list[MergeRun]](
    "merges",
    list[MergeRun],
    wanted_by=ChecksummedSource,
    applies=lambda golden, _: bool(golden.declared.values(BASE_DTYPE)),
)
