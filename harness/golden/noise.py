"""How far apart two sketches are, and how far rounding alone takes the reference."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.golden.sketch import FORCED, LOG_PROBABILITIES, SLICES, SUMS, TOP_COLUMNS, Floats

# The columns of `Noise.by_sequence`.
RMS, WORST, SUMS_RMS, FORCED_RMS, FORCED_WORST, WORST_MARGIN = range(6)

# int8 as it is computed by CPUs without VNNI, whose products saturate at 16 bits.
SATURATED = "int8_saturated"
FLIPPED = "flipped_routes"  # of an MoE in which each token's nearest tie between experts goes the other way


def stored_only(dtype: str) -> str:
    """The name of the noise of weights rounded to `dtype` and computed in float32."""
    return f"stored_{dtype}"


def is_stored_only(noise: str) -> bool:
    return noise.startswith("stored_")


def stored_type(noise: str) -> str:
    return noise.removeprefix("stored_")


# In the order of recording: a rounding spoils the weights, and int8's serve the next two as well.
BUILT_IN_NOISES = (
    *map(stored_only, ("bfloat16", "float16", "int8")),
    *("int8_float32", SATURATED, "bfloat16", "int8_bfloat16", "float16", "int8_float16"),
)
# For a server whose quantized file is not at hand: blocks of 32 with a scale each, as most quantizers have.
# The first has weights and activations in 8 bits, and the second only weights in 4.
BLOCKS_8, BLOCKS_4 = BLOCK_NOISES = ("blocks_8", "blocks_4")
# Overflow is a fault, not noise. Where float16 overflows, another noise stands in: it has 3 more bits than bfloat16.
WITHOUT_OVERFLOW = {"float16": ("bfloat16", 1 / 8), "int8_float16": ("int8_float32", 1.0)}


@dataclass(frozen=True)
class Noise:
    by_sequence: Floats  # one row for each of the golden's sequences
    by_slice: Floats  # each slice's share of SUMS_RMS: one row for each group of sequences, in order
    by_router: Floats = field(default_factory=lambda: np.zeros(1))  # the most that a margin between experts moves

    def scaled(self, factor: float) -> "Noise":
        return Noise(self.by_sequence * factor, self.by_slice, self.by_router * factor)


def rms(values: Floats, axis: int | None = None) -> Floats:
    return np.asarray(np.sqrt(np.mean(np.square(values, dtype=np.float64), axis=axis)))


def position_errors(difference: Floats) -> Floats:
    """For each position, the RMS error of its log-probabilities, in nats."""
    return rms(difference[:, LOG_PROBABILITIES], axis=1)


def fold(difference: Floats) -> Floats:
    """Two numbers a position that move with any error: the forced token, and all sums together."""
    return np.stack([difference[:, FORCED], difference[:, SUMS].sum(axis=1) / np.sqrt(SLICES)], axis=1)


def measure_noise(differences: Sequence[Floats], groups: Sequence[str], overturned: Sequence[float]) -> Noise:
    """Takes, for each sequence, the rounded reference's sketch minus the exact one, its group, and the
    largest margin that rounding overturned: a winner can come from outside the sketch's top ids."""
    rows, shares = [], []
    for difference, turned in zip(differences, overturned, strict=True):
        errors, forced, top = position_errors(difference), np.abs(difference[:, FORCED]), difference[:, TOP_COLUMNS]
        margin = max(float(np.abs(top - top[:, :1]).max()), turned)
        rows.append([rms(errors), errors.max(), rms(difference[:, SUMS]), rms(forced), forced.max(), margin])
    # Rounded weights push a slice the same way at alike positions, so each group has its own loud slices.
    for group in dict.fromkeys(groups):
        own = [difference for difference, name in zip(differences, groups, strict=True) if name == group]
        slices = rms(np.concatenate(own)[:, SUMS], axis=0)
        shares.append(slices / rms(slices) if slices.any() else np.ones(SLICES))
    return Noise(np.array(rows, np.float32), np.array(shares, np.float16))
