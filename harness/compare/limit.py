"""How much error a precision explains. A limit never depends on the output under test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.golden.golden import Golden
from harness.golden.noise import FORCED_RMS, FORCED_WORST, RMS, SUMS_RMS, WORST, WORST_MARGIN, Noise, rms
from harness.golden.sketch import Floats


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

FLOAT32_STEP = 2.0**-24
HALF_STEP = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


@dataclass(frozen=True)
class Level:
    """Noise pooled over a probe's positions, in nats."""

    rms: float
    position: float
    slices: Floats


@dataclass(frozen=True)
class Limit:
    golden: Golden
    parts: tuple[Noise, ...]  # independent roundings, which add as squares
    multiples: Multiples
    step: float = FLOAT32_STEP  # the relative rounding of a score that the engine itself adds up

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

    @property
    def token_tie(self) -> float:
        """The tie for generated tokens, which long inputs and a check's own inputs have no part in."""
        return self.tie([entry.name for entry in self.golden.entries if entry.group in ("text", "random")])

    @property
    def route_ties(self) -> Floats:
        """For each router of an MoE, the largest margin between two experts that rounding can turn round."""
        return np.asarray(self.multiples.rms * np.sqrt(sum(np.square(part.by_router) for part in self.parts)))

    def between_cells(self) -> "Limit":
        """The limit for two outputs that were each rounded."""
        parts = tuple(part.scaled(math.sqrt(2)) for part in self.parts)
        return replace(self, parts=parts, step=self.step * math.sqrt(2))


def float32_limit(golden: Golden) -> Limit:
    return Limit(golden, (golden.noise["float32"],), EXACT)
