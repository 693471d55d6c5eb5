"""What one cell should give, how far from that it may be, and which link it tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from harness.compare.limit import EXACT, FLOAT32_STEP, HALF_STEP, ROUNDED, STORED_ONLY, Limit, float32_limit
from harness.core.finding import (
    OUTPUT,
    OUTPUT_ITEM,
    WITH_THE_REFERENCE,
    Finding,
    Link,
    Sharpness,
    SkipCause,
    not_examined,
    note,
)
from harness.core.roundings import Rounding
from harness.golden.golden import Beam, Golden, RoundingEffect
from harness.golden.noise import SATURATED, Noise, stored_only
from harness.golden.routes import Routes
from harness.golden.sketch import Floats
from harness.protocol import Loaded
from harness.support.dtypes import QUANTIZED
from harness.support.messages import Phrase

if TYPE_CHECKING:
    from harness.install.environment import Environment

_QUANTIZED_KERNELS = "int8_float32"  # the noise of a quantized file whose own kernels are not known


@dataclass(frozen=True)
class SameWeights:
    """The reference with the artifact's very weights. Their rounding is then no part of a cell's error."""

    effect: RoundingEffect
    limit: Limit
    rounding: Rounding | None = None  # what gives the reference those weights, where that is known

    def shifts(self, names: Sequence[str]) -> Floats:
        return np.concatenate([self.effect.shifts[name] for name in names])


@dataclass(frozen=True)
class Expectation:
    limit: Limit  # around the golden
    same_weights: SameWeights | None = None
    link: Link = Link.CONVERSION
    too_wide: str = ""  # as `Sharpness` has it
    notes: tuple[str, ...] = ()

    @property
    def sharpness(self) -> Sharpness:
        limit = self.sharpest
        hides_below = limit.multiples.rms * limit.level(list(self.golden.rows)).rms
        return Sharpness(hides_below, is_exact=limit.multiples == EXACT, too_wide=self.too_wide)

    @property
    def findings(self) -> list[Finding]:
        return list(map(note, self.notes))

    @property
    def golden(self) -> Golden:
        return self.limit.golden

    @property
    def sharpest(self) -> Limit:
        return self.same_weights.limit if self.same_weights else self.limit

    @property
    def routes(self) -> Routes | None:
        """The expected expert routing, for an MoE."""
        own = self.same_weights and self.same_weights.effect.routes
        return self.golden.routes and (own or self.golden.routes)

    @property
    def beams(self) -> tuple[list[Beam], Limit]:
        """The searches to expect, and the limit for their scores."""
        if self.same_weights and self.same_weights.effect.beams is not None:
            return self.same_weights.effect.beams, self.same_weights.limit
        return self.golden.beams, self.limit


@dataclass(frozen=True, kw_only=True)
class OnOwnWeights(Expectation):
    """Its golden is the output of the reference with other weights: those that the server has."""

    weights: Rounding
    environment: "Environment | None" = None  # in which they can be read


@dataclass(frozen=True)
class NoExpectation:
    """The cell's numbers have nothing to be held to. Faults that need no limit still fail it."""

    golden: Golden
    reason: Phrase
    link: Link = Link.CONVERSION
    sharpness = None

    @property
    def findings(self) -> list[Finding]:
        gap = not_examined(OUTPUT_ITEM, self.reason, advice=WITH_THE_REFERENCE, gap=OUTPUT)
        return [replace(gap, skip_cause=SkipCause.EARLIER_STEP)]


def expect(
    golden: Golden,
    stored: Sequence[Noise],
    kernels: Noise | None = None,
    *,
    same_weights: RoundingEffect | None = None,
    rounding: Rounding | None = None,
    step: float = FLOAT32_STEP,
) -> Expectation:
    """`stored` is what rounding the weights adds, and `kernels` what computing in less than float32 does."""
    floor, sharpest = golden.noise["float32"], float32_limit(golden)
    # A checkpoint that is already in a precision loses nothing by being stored in it.
    stored = [noise for noise in stored if noise.by_sequence.any()]
    if kernels:
        limit = Limit(golden, (floor, kernels, *stored), ROUNDED, step)
        sharpest = Limit(golden, (floor, kernels), ROUNDED)
    elif stored:
        # Where storage moves the model less than float32's own rounding may, that must still fit.
        limit = Limit(golden, (floor.scaled(EXACT.position / STORED_ONLY.position), *stored), STORED_ONLY)
    else:
        limit = sharpest
    return Expectation(limit, SameWeights(same_weights, sharpest, rounding) if same_weights and stored else None)


def noises_of(loaded: Loaded) -> tuple[str, list[str]]:
    """The names of the noise of computing as the model does, and of storing its weights."""
    computed = _QUANTIZED_KERNELS if loaded.computed == QUANTIZED else loaded.computed
    stored = [stored_only(dtype) for dtype in loaded.stored if dtype not in ("float32", *computed.split("_"))]
    return SATURATED if loaded.saturates else computed, stored


def expect_by_types(
    golden: Golden,
    loaded: Loaded,
    effects: Mapping[str, RoundingEffect | None],
    same_weights: RoundingEffect | None = None,
    rounding: Rounding | None = None,
) -> Expectation | NoExpectation:
    """The expectation for the types that the model is stored and computed in. `noises_of` names the `effects`."""
    computing, storing = noises_of(loaded)
    measured = {name: effect for name, effect in effects.items() if effect}
    if missing := [name for name in (*storing, computing) if name not in measured]:
        what = missing[0].replace("stored_", "weights stored as ")
        return NoExpectation(golden, f"the golden has no noise for {what}")
    stored = [measured[name].noise for name in storing]
    if loaded.computed != "float32":
        step = HALF_STEP.get(loaded.computed.removeprefix("int8_"), FLOAT32_STEP)
        return expect(golden, stored, measured[computing].noise, step=step)
    # There is one way to round to a half precision, and there are many to int8.
    if not same_weights and len(loaded.stored) == 1 and loaded.stored[0] in HALF_STEP and measured[storing[0]].shifts:
        same_weights = measured[storing[0]]
    return expect(golden, stored, same_weights=same_weights, rounding=rounding)
