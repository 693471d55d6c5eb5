"""Weights and activations that are stored as a level times a scale: integers, FP8, FP4 and NF4."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from harness.golden.sketch import Floats, Ids
from harness.weights.source import Rows
from harness.weights.types import Round, TensorType

WHOLE = 0  # as a side of a group: all rows, or all columns
_ROUNDS_UP = np.float32(7 / 8)  # from this share of a power of two on, a group's largest value counts as that power


@dataclass(frozen=True)
class Levels:
    name: str
    low: float
    high: float
    nearest: Round  # of values between those two
    is_even: bool = False
    has_binary_scales: bool = False  # each is a power of two

    def rounded(self, values: Floats, scales: Floats, zeros: Floats | float = 0) -> Floats:
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(values / scales) + zeros
        return np.asarray((self.nearest(np.clip(steps, self.low, self.high)) - zeros) * scales, np.float32)

    def spanning(self, low: Floats, high: Floats, *, symmetric: bool) -> tuple[Floats, Floats | float]:
        """The scales and zero points of plain rounding, for values of that range."""
        low, high = np.minimum(low, 0), np.maximum(high, 0)
        if self.has_binary_scales:
            # A group's largest value goes into the top binade of the levels, or just under it.
            exponents = np.frexp(np.maximum(-low, high) / _ROUNDS_UP)[1] - np.frexp(self.high)[1]
            return np.ldexp(np.float32(1), exponents), 0
        if symmetric or not self.is_even:
            return np.maximum(-low, high) / np.float32((self.high - self.low) / 2), 0
        scales = (high - low) / np.float32(self.high - self.low)
        return scales, np.rint(self.low - low / np.where(scales > 0, scales, 1))


def integers(bits: int) -> Levels:
    return Levels(f"int{bits}", -(1 << bits - 1), (1 << bits - 1) - 1, np.rint, is_even=True)


def table(name: str, values: Sequence[float]) -> Levels:
    levels = np.unique(np.array(values, np.float32))
    return Levels(name, levels[0], levels[-1], lambda x: levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, x)])


def _to_e4m3(values: Floats) -> Floats:
    step = np.ldexp(np.float32(1), np.maximum(np.frexp(values)[1], -5) - 4)
    return np.asarray(np.rint(values / step) * step)


FP8 = Levels("FP8", -448, 448, _to_e4m3)
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)  # by their four bits
FP4 = table("E2M1", E2M1)


def microscaled(levels: Levels) -> Levels:
    """The same levels, as the MX formats scale them."""
    return replace(levels, has_binary_scales=True)


def unsigned(bits: int) -> Levels:
    return Levels(f"uint{bits}", 0, (1 << bits) - 1, np.rint, is_even=True)


def plainly_rounded(values: Floats, levels: Levels, group: tuple[int, int], *, symmetric: bool) -> Floats:
    """Each group of that many rows and columns gets the scale that spans it."""
    return levels.rounded(values, *levels.spanning(*_ranges(values, group), symmetric=symmetric))


def _ranges(values: Floats, group: tuple[int, int]) -> tuple[Floats, Floats]:
    """The least and the largest value of each value's group."""
    sides = [side or size for side, size in zip(group, values.shape, strict=True)]
    ranges = []
    for extreme in (np.minimum, np.maximum):
        own = extreme.reduceat(values, np.arange(0, values.shape[1], sides[1]), axis=1)
        own = extreme.reduceat(own, np.arange(0, len(values), sides[0])).repeat(sides[0], axis=0)[: len(values)]
        ranges.append(own.repeat(sides[1], axis=1)[:, : values.shape[1]])
    return ranges[0], ranges[1]


@dataclass(frozen=True)
class InputRounding:
    """What a scheme does to a layer's input."""

    levels: Levels
    group: tuple[int, int] = (1, WHOLE)  # of tokens and columns that share a scale, where it is found as it runs
    symmetric: bool = True
    scale: float | None = None  # where it is stored
    zero: float = 0

    @property
    def has_two_scales(self) -> bool:
        """As NVFP4 has: each group's own scale is found as it runs, and is an FP8 multiple of the stored one."""
        return self.levels is FP4 and self.scale is not None

    @property
    def reach(self) -> tuple[float, float]:
        """The range that its stored scale covers."""
        scale = (self.scale or 0) * (FP8.high if self.has_two_scales else 1)
        return (self.levels.low - self.zero) * scale, (self.levels.high - self.zero) * scale

    def spanning(self, low: float, high: float) -> "InputRounding":
        """The same, with the stored scale that just covers this range."""
        scale, zero = self.levels.spanning(np.array(low), np.array(high), symmetric=self.symmetric)
        return replace(self, scale=float(scale) / (FP8.high if self.has_two_scales else 1), zero=float(zero))

    def __call__(self, inputs: Floats) -> Floats:
        rows, stored = inputs.reshape(-1, inputs.shape[-1]), np.array(self.scale or 0, np.float32)
        if self.has_two_scales:
            scales, _ = self.levels.spanning(*_ranges(rows, self.group), symmetric=True)
            return self.levels.rounded(rows, FP8.rounded(scales, stored)).reshape(inputs.shape)
        if self.scale is not None:
            return self.levels.rounded(inputs, stored, self.zero)
        return plainly_rounded(rows, self.levels, self.group, symmetric=self.symmetric).reshape(inputs.shape)


class Moves(StrEnum):
    """What a quantizer's own record says that it did to the weights."""

    NOT = "not"
    GPTQ = "GPTQ"
    FREELY = "freely"


@dataclass
class GridType(TensorType):
    levels: Levels
    group: tuple[int, int]
    symmetric: bool
    scales: Callable[[Rows], tuple[Floats, Floats | float]]  # and zero points, of each weight in these rows
    moves: Moves = Moves.NOT
    inputs: InputRounding | None = None
    # As a share of a weight. Quantizers divide by the scale in the weights' own dtype, and round the scale after use.
    slack: float = 2.0**-6
    scale_step: float = 0  # where the scales are themselves on a grid
    deterministic = False
    by_rows = True
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        self.name, self.round_inputs = self.levels.name, self.inputs
        self.bound = 0.5  # for pairing. Each tensor is then held to what plain rounding makes of it.

    def of_rows(self, rows: Ids) -> "GridType":
        part, scales = copy.copy(self), self.scales
        part.scales = lambda own: scales(rows[own])
        return part

    def changed_rows(self, expected: Floats, values: Floats) -> None:
        return None


def by_groups(
    scales: Floats, zeros: Floats | None, rows: int, group: tuple[int, int], columns: Ids
) -> Callable[[Rows], tuple[Floats, Floats | float]]:
    """`GridType.scales`, for a scale a group. `columns` has the number of each column's group."""
    numbers = np.arange(rows) // (group[0] or rows)

    def spread(own: Rows) -> tuple[Floats, Floats | float]:
        return scales[numbers[own]][:, columns], 0 if zeros is None else zeros[numbers[own]][:, columns]

    return spread
