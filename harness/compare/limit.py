"""How much error a precision explains. A budget never depends on the output under test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.protocol import Loaded
from harness.trace.golden import Beam, Golden
from harness.trace.noise import (
    FORCED_RMS,
    FORCED_WORST,
    OWN_KERNELS,
    OWN_WEIGHTS,
    RMS,
    SATURATED,
    SUMS_RMS,
    WORST,
    WORST_MARGIN,
    Noise,
    rms,
    stored_only,
)
from harness.trace.sketch import Floats


@dataclass(frozen=True)
class Multiples:
    """How many times the noise a cell may reach: over all positions, at one, and in one slice."""

    rms: float
    position: float
    slice: float


# docs/figures.md has what sound and faulty cells reach, and how these were set.
EXACT = Multiples(8, 12, 8)
ROUNDED = Multiples(2, 4, 2.5)
STORED_ONLY = Multiples(1.5, 2, 1.5)

# Slices are measured over a whole group. One sequence that repeats itself errs alike at each position,
# so by itself its loudest slice is the largest of 64 normal values: about this many times their RMS.
LOUDEST_SLICE = 3

HALF_STEP = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


class Unmeasured(Exception):
    """The golden has no noise for this precision."""


@dataclass(frozen=True)
class Level:
    """Noise pooled over a probe's positions, in nats."""

    rms: float
    position: float
    slices: Floats


@dataclass(frozen=True)
class Budget:
    golden: Golden
    parts: tuple[Noise, ...]  # independent roundings, which add as squares
    multiples: Multiples
    # Weights were only rounded, in this way, so the golden says exactly what to expect.
    rounded_to: str | None = None
    kernels: Noise | None = None  # against the reference with those weights, where the engine rounds as it computes
    step: float = 2.0**-24  # the relative rounding of a score that the engine itself adds up

    def level(self, names: Sequence[str], *, forced_only: bool = False) -> Level:
        rows, asked = [self.golden.rows[name] for name in names], set(names)
        weights = [len(self.golden[name].target) for name in names]
        groups = [self.golden.groups.index(self.golden[name].group) for name in names]
        whole = {group: all(x.name in asked for x in self.golden.group(group)) for group in self.golden.groups}
        least = [[1 if whole[self.golden[name].group] else LOUDEST_SLICE] for name in names]
        pooled, worst, slices = [], [], []
        for part in self.parts:
            noise = part.by_sequence[rows].astype(np.float64)
            mean, largest = np.sqrt(np.average(noise**2, axis=0, weights=weights)), noise.max(axis=0)
            pooled.append(max(mean[RMS], mean[FORCED_RMS]) if forced_only else mean[RMS])
            worst.append(max(largest[WORST], largest[FORCED_WORST]) if forced_only else largest[WORST])
            # A slice that was quiet in one measurement need not be quiet in the next.
            by_slice = noise[:, [SUMS_RMS]] * np.maximum(part.by_slice[groups], least)
            slices.append(np.sqrt(np.average(by_slice**2, axis=0, weights=weights)))
        if forced_only:
            scores = np.concatenate([self.golden[name].sketch.values[:, 0] for name in names])
            pooled.append(self.step * float(rms(scores)) / 2)
            worst.append(self.step * float(np.abs(scores).max()))
        return Level(math.hypot(*pooled), math.hypot(*worst), np.hypot.reduce(slices))

    def tie(self, names: Sequence[str]) -> float:
        """The largest margin between two tokens that rounding can turn round."""
        rows = [self.golden.rows[name] for name in names]
        return self.multiples.rms * math.hypot(*(part.by_sequence[rows, WORST_MARGIN].max() for part in self.parts))

    def between_cells(self) -> "Budget":
        """For two outputs that were each rounded."""
        budget = self.sharpest()  # both have the same rounded weights
        parts = tuple(part.scaled(math.sqrt(2)) for part in budget.parts)
        return replace(budget, parts=parts, step=self.step * math.sqrt(2))

    @property
    def beams(self) -> tuple[list[Beam], "Budget"]:
        """The searches to expect, and the budget for their scores."""
        if self.rounded_to and (rounded := self.golden.rounded_beams.get(self.rounded_to)) is not None:
            return rounded, self.sharpest()
        return self.golden.beams, self

    def sharpest(self) -> "Budget":
        """Against the reference with the same weights, where those are known."""
        if not self.rounded_to:
            return self
        return (
            Budget(self.golden, (self.golden.noise["float32"], self.kernels), ROUNDED) if self.kernels else self.exact()
        )

    def exact(self) -> "Budget":
        return Budget(self.golden, (self.golden.noise["float32"],), EXACT)


def budget_for(golden: Golden, loaded: Loaded) -> Budget:
    """Judges a model by how it is stored and how it computes, together."""
    if OWN_WEIGHTS in golden.noise:
        return _on_own_weights(golden, loaded)
    floor = golden.noise["float32"]
    # A checkpoint that is already in a precision loses nothing by being stored in it.
    stored = [n for name in _of_storing(loaded) if (n := _noise(golden, name)).by_sequence.any()]
    if loaded.computed != "float32":
        step = HALF_STEP.get(loaded.computed.removeprefix("int8_"), Budget.step)
        return Budget(golden, (floor, _noise(golden, _of_computing(loaded)), *stored), ROUNDED, step=step)
    if not stored:
        return Budget(golden, (floor,), EXACT)
    # Where storage moves the model less than float32's own rounding may, that must still fit.
    floor = floor.scaled(EXACT.position / STORED_ONLY.position)
    # There is one way to round to a half precision, and there are many to int8.
    uniform = len(loaded.stored) == 1 and loaded.stored[0] in HALF_STEP.keys() & golden.entries[0].shifts
    return Budget(
        golden, (floor, *stored), STORED_ONLY, rounded_to=golden.rounded_as or (loaded.stored[0] if uniform else None)
    )


def noises_of(loaded: Loaded) -> list[str]:
    """Those that its budget is made of."""
    return [_of_computing(loaded), *_of_storing(loaded)]


def _of_computing(loaded: Loaded) -> str:
    return SATURATED if loaded.saturates else loaded.computed


def _of_storing(loaded: Loaded) -> list[str]:
    return [stored_only(dtype) for dtype in loaded.stored if dtype not in ("float32", *loaded.computed.split("_"))]


def _on_own_weights(golden: Golden, loaded: Loaded) -> Budget:
    floor, weights = golden.noise["float32"], golden.noise[OWN_WEIGHTS]
    if loaded.computed != "float32":
        kernels = _noise(golden, OWN_KERNELS)
        return Budget(golden, (floor, kernels, weights), ROUNDED, rounded_to=golden.rounded_as, kernels=kernels)
    if not golden.rounded_as:
        return Budget(golden, (floor,), EXACT)
    floor = floor.scaled(EXACT.position / STORED_ONLY.position)
    return Budget(golden, (floor, weights), STORED_ONLY, rounded_to=golden.rounded_as)


def _noise(golden: Golden, name: str) -> Noise:
    if name not in golden.noise:
        raise Unmeasured(f"the golden has no noise for {name.replace('stored_', 'weights stored as ')}")
    return golden.noise[name]
