"""The reference's distributions on a user's text, kept small, and how far an engine's are from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.golden.golden import Input
from harness.golden.sketch import Floats, Ids, kl_divergence, log_sum_exp

LENGTH = 512  # of a passage, whose second half is scored: llama-perplexity's way
_TOP = _DRAWN = 128
_MOST_CORRECTION = 0.1


@dataclass(frozen=True, kw_only=True)
class Passage(Input):
    """At each position it keeps the forced token, the likeliest ones, and draws from all others by their share."""

    ids: Ids
    log_probabilities: Floats  # of those, and then of all others together

    def measure(self, logits: Floats) -> Floats:
        """One row a position, in the columns of `harness.compare.quality`."""
        with np.errstate(all="ignore"):
            return np.array([_position(*each) for each in zip(self.ids, self.log_probabilities, logits, strict=True)])


def cut(tokens: Sequence[int], length: int, start: int | None) -> list[Input]:
    """Each passage begins with `start`, for a model that has such a token. What is left at the end is dropped."""
    length = min(length, len(tokens))
    rows = [list(tokens[at : at + length]) for at in range(0, len(tokens) - length + 1, length)]
    rows = rows if start is None else [[start, *row[1:]] for row in rows]
    half = length // 2 + 1
    return [Input(name=f"passage {n}", group="text", prompt=x[:half], target=x[half:]) for n, x in enumerate(rows, 1)]


def passage_of(item: Input, logits: Floats) -> Passage:
    ids, kept, top = [], [], _top(logits.shape[1])
    random = np.random.default_rng(item.target)
    for forced, row in zip(item.target, logits, strict=True):
        row = row.astype(np.float64) - log_sum_exp(row)
        best = np.argpartition(-row, top)[:top]
        best = best[np.argsort(-row[best], kind="stable")]
        tail = np.exp(row)
        tail[best] = 0
        reached = np.cumsum(tail)
        # Evenly spaced draws vary far less than free ones.
        drawn = np.searchsorted(reached, (np.arange(_DRAWN) + random.random()) / _DRAWN * reached[-1])
        ids.append(np.r_[forced, best, drawn])
        kept.append(np.r_[row[ids[-1]], np.log(reached[-1] + 1e-300)])
    return Passage(**vars(item), ids=np.array(ids, np.int32), log_probabilities=np.array(kept, np.float32))


def _top(width: int) -> int:
    return min(_TOP, width // 2)


def _position(ids: Ids, expected: Floats, logits: Floats) -> list[float]:
    row, best = logits.astype(np.float64) - log_sum_exp(logits), slice(1, 1 + _top(len(logits)))
    tail = np.exp(row)
    tail[ids[best]] = 0
    first = np.r_[expected[best], expected[-1]].astype(np.float64)
    second = np.r_[row[ids[best]], np.log(tail.sum() + 1e-300)]
    ratios = (row[ids[best.stop :]] - second[-1]) - (expected[best.stop : -1] - first[-1])
    # The ratios average 1 over the whole tail, so what the draws miss of that takes their luck out.
    within = np.clip(np.expm1(ratios).mean(), -_MOST_CORRECTION, _MOST_CORRECTION) - ratios.mean()
    kl = float(kl_divergence(first, second) + np.exp(first[-1]) * within)
    is_changed = row[ids[1]] < row.max()
    return [max(kl, 0), is_changed, -row[ids[0]], -expected[0]]
