"""What a precision costs, whether or not the cell is faithful to it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.golden.golden import Golden
from harness.golden.sketch import FORCED, REST, TOP_COLUMNS, Floats, Sketch, kl_divergence
from harness.support.intervals import bootstrap
from harness.support.messages import Phrase

# The columns of what is measured at each position.
KL, CHANGED, SURPRISE, REFERENCE_SURPRISE = range(4)


@dataclass(frozen=True)
class Quality:
    kl: float
    kl_interval: tuple[float, float] | None  # 95%, over the prompts or passages
    kl_p99: float
    changed_tokens: float
    perplexity: float
    reference_perplexity: float
    tokens: int
    on_text: bool  # and not on the reference's outputs, where KL is a lower bound: a sketch lumps the tail together

    @property
    def measures(self) -> dict[str, float]:
        return {
            "mean_kl": self.kl,
            "kl_p99": self.kl_p99,
            "changed_tokens": self.changed_tokens,
            "perplexity_ratio": self.perplexity / self.reference_perplexity,
        }


@dataclass(frozen=True)
class Unmeasured:
    """Why quality could not be measured as the case asks."""

    reason: Phrase


def quality_of(sequences: Sequence[Floats], *, on_text: bool) -> Quality:
    """Each sequence has one row a position, in the columns above."""
    whole, lengths = np.concatenate(sequences), [len(each) for each in sequences]
    kl, means = float(whole[:, KL].mean()), [float(each[:, KL].mean()) for each in sequences]
    with np.errstate(all="ignore"):
        own, of_reference = np.exp(whole[:, [SURPRISE, REFERENCE_SURPRISE]].mean(axis=0)).tolist()
        interval, p99 = bootstrap(kl, means, lengths) if math.isfinite(kl) else None, np.quantile(whole[:, KL], 0.99)
    return Quality(kl, interval, float(p99), float(whole[:, CHANGED].mean()), own, of_reference, len(whole), on_text)


def quality_on_prompts(actual: Mapping[str, Sketch], golden: Golden) -> Quality | None:
    # Only whole logits have a top token.
    if not actual or any(s.top[0] < 0 or not np.isfinite(s.values).all() for s in actual.values()):
        return None
    pairs = [(golden[name].sketch, sketch) for name, sketch in actual.items()]
    sequences = [
        np.c_[divergences(x.values, y.values), x.top != y.top, -y.values[:, FORCED], -x.values[:, FORCED]]
        for x, y in pairs
    ]
    return quality_of(sequences, on_text=False)


def divergences(expected: Floats, actual: Floats) -> Floats:
    """The KL between two sketches' values, at each position."""
    first, second = (values[:, TOP_COLUMNS.start : REST + 1].astype(np.float64) for values in (expected, actual))
    return np.maximum(kl_divergence(first, second), 0)
