"""What a precision costs, whether or not the cell is faithful to it, and the user's limits on that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.compare.verdict import FaultKind, Finding, SkipCause, Verdict, skipped
from harness.support.intervals import bootstrap
from harness.trace.golden import Golden
from harness.trace.passages import CHANGED, KL, REFERENCE_SURPRISE, SURPRISE
from harness.trace.sketch import FORCED, REST, TOP_COLUMNS, Floats, Sketch, kl_divergence

_LOGITS = "whole logits"
# Each key of a case's `limits`: how its measure is told, and what that takes.
LIMITS = {
    "mean_kl": ("mean KL is {:.3g}", _LOGITS),
    "kl_p99": ("the 99th percentile of KL is {:.3g}", _LOGITS),
    "changed_tokens": ("the share of top tokens that changed is {:.3g}", _LOGITS),
    "perplexity_ratio": ("perplexity is {:.4f} times the reference's", _LOGITS),
    "changed_outputs": ("the share of outputs that changed is {:.3g}", "outputs to count: texts, labels or rankings"),
    "min_cosine": ("the worst cosine is {:.6f}", "a sentence-transformers model's embeddings"),
}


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


def quality_of(sequences: Sequence[Floats], *, on_text: bool) -> Quality:
    """Each sequence has the columns of `harness.trace.passages`."""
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


def within_limits(limits: Mapping[str, float], measures: Mapping[str, float], why_no_logits: str = "") -> Finding:
    passed = [
        f"{LIMITS[key][0].format(measures[key])}, and {key} allows {limit:g}"
        for key, limit in limits.items()
        if key in measures and not (measures[key] >= limit if key == "min_cosine" else measures[key] <= limit)
    ]
    if passed:
        return Finding("quality", Verdict.OVER_LIMIT, "; ".join(passed), kind=FaultKind.QUALITY)
    for key in (key for key in limits if key not in measures):
        why = why_no_logits if why_no_logits and LIMITS[key][1] == _LOGITS else f"it takes {LIMITS[key][1]}"
        return skipped("quality", SkipCause.ENGINE, f"the limit {key} cannot be held: {why}")
    return Finding("quality", Verdict.PASS)
