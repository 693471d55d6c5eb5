"""Things that no quantizer which rounds can do, however it chose its scales. docs/figures.md has where each holds."""

import math

import numpy as np
from numpy.typing import NDArray

from harness.golden.sketch import Floats

RUN = 16  # neighbouring weights that share a scale in every type
_HALF_STEP = 0.502  # with float32's own error in working the step out
_POWER_STEPS = 12
_DIRECTIONS = 8


def out_of_order(expected: Floats, values: Floats) -> NDArray[np.bool_]:
    """The rows in which two weights of one run have changed places. Rounding can only make them equal."""
    wanted, stored = (np.ascontiguousarray(each.reshape(-1, RUN).T) for each in (expected, values))
    swapped = np.zeros(wanted.shape[1], bool)
    for place in range(1, RUN):
        rises, falls = stored[:place] < stored[place], stored[:place] > stored[place]
        swapped |= ((rises & (wanted[:place] > wanted[place])) | (falls & (wanted[:place] < wanted[place]))).any(axis=0)
    return np.asarray(swapped.reshape(len(expected), -1).any(axis=1))


def off_the_nearest_step(
    expected: Floats, values: Floats, ends: tuple[Floats, Floats], steps: int
) -> NDArray[np.bool_]:
    """The rows with a weight that is not its grid's nearest point. `ends` has the grid's two ends, for each run."""
    low, high = np.minimum(*ends)[..., None], np.maximum(*ends)[..., None]
    runs = (len(expected), -1, RUN)
    distance = np.abs(np.minimum(np.maximum(expected.reshape(runs), low), high) - values.reshape(runs))
    return np.asarray((distance > (high - low) * np.float32(_HALF_STEP / steps)).any(axis=(1, 2)))


def spectrum(expected: Floats, values: Floats) -> float:
    """The largest singular value of the error, over that of white noise. An adapter's low rank stands out of it."""
    error = values - expected
    for axis in (0, 1):
        # A quantizer shrinks each column and each row by a factor of its own.
        error -= expected * _ratio((error * expected).sum(axis, keepdims=True), _squares(expected, axis))
    for axis in (0, 1, 0, 1):
        error *= np.sqrt(_ratio(np.float32(error.shape[axis]), _squares(error, axis)))
    directions = np.random.default_rng(0).standard_normal((error.shape[1], _DIRECTIONS), np.float32)
    for _ in range(_POWER_STEPS):
        directions = np.linalg.qr(error.T @ (error @ directions))[0]
    return float(np.linalg.norm(error @ directions, 2)) / (math.sqrt(error.shape[0]) + math.sqrt(error.shape[1]))


def _squares(values: Floats, axis: int) -> Floats:
    return np.asarray(np.square(values).sum(axis, keepdims=True))


def _ratio(above: Floats | np.float32, below: Floats) -> Floats:
    return np.asarray(above / np.where(below > 0, below, 1))
