"""Intervals, so that a few prompts do not read as proof."""

import math
from collections.abc import Sequence

import numpy as np

_RESAMPLES = 2000


def bootstrap(
    value: float, each: Sequence[float], weights: Sequence[float], *, least: float = 0, most: float = math.inf
) -> tuple[float, float] | None:
    """95%, over the prompts, set around the corpus's score. Equal scores give it nothing to go by."""
    if max(each) - min(each) < 1e-9:
        return None
    scores, shares, random = np.array(each), np.maximum(weights, 1), np.random.default_rng(0)
    drawn = (random.integers(len(each), size=len(each)) for _ in range(_RESAMPLES))
    sums = scores * shares
    means = np.array([sums[rows].sum() / shares[rows].sum() for rows in drawn])
    low, high = np.clip(value + np.quantile(means, [0.025, 0.975]) - sums.sum() / shares.sum(), least, most)
    return float(low), float(high)
