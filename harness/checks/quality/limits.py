"""Holds what earlier checks have measured to the user's limits on quality."""

from collections.abc import Iterator, Mapping

from harness.compare.quality import Quality, Unmeasured
from harness.core.check import Evidence, ModelCheck, Sizes
from harness.core.conclude.sizes import COSINE
from harness.core.finding import QUALITY, FaultKind, Finding, Verdict, not_examined, note
from harness.report.exhibits import Outputs
from harness.support.messages import SETTING, Message, Phrase

_LOGITS = "whole logits"
# Each key of a case's `limits`: how its measure is told, and what that takes.
LIMITS = {
    "mean_kl": ("mean KL is {:.3g}", _LOGITS),
    "kl_p99": ("the 99th percentile of KL is {:.3g}", _LOGITS),
    "changed_tokens": ("the share of top tokens that changed is {:.3g}", _LOGITS),
    "perplexity_ratio": ("perplexity is {:.4f} times the reference's", _LOGITS),
    "changed_outputs": ("the share of outputs that changed is {:.3g}", "outputs to count: texts, labels or rankings"),
    "min_cosine": ("the worst cosine is {:.6f}", "an encoder"),
}


class Limits(ModelCheck):
    probes = (QUALITY,)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        quality, unmeasured = evidence.get(Quality), evidence.get(Unmeasured)
        if unmeasured and evidence.inputs.text:
            yield note(Message("Nothing was measured on the text: ", unmeasured.reason, "."))
        if not evidence.limits or any(finding.probe is QUALITY for finding in evidence.findings):
            return
        sizes = (evidence.get(Sizes) or Sizes({})).by_key
        measures = {key: sizes[key] for key in sizes.keys() & {COSINE}} | (evidence.get(Outputs) or Outputs()).measures
        measures |= quality.measures if quality and not unmeasured else {}
        yield within_limits(evidence.limits, measures, unmeasured.reason if unmeasured else "")


def within_limits(limits: Mapping[str, float], measures: Mapping[str, float], why_no_logits: Phrase = "") -> Finding:
    exceeded = [
        Message(f"{LIMITS[key][0].format(measures[key])}, and ", SETTING[key], f" allows {limit:g}")
        for key, limit in limits.items()
        if key in measures and not (measures[key] >= limit if key == "min_cosine" else measures[key] <= limit)
    ]
    if exceeded:
        reason = Message(exceeded[0], *(Message("; ", each) for each in exceeded[1:]))
        return Finding(QUALITY.name, Verdict.OVER_LIMIT, reason, kind=FaultKind.QUALITY)
    for key in (key for key in limits if key not in measures):
        why = why_no_logits if why_no_logits and LIMITS[key][1] == _LOGITS else f"it needs {LIMITS[key][1]}"
        reason = Message("the limit ", SETTING[key], " cannot be checked: ", why)
        return not_examined(
            QUALITY.name, reason, advice="Remove that limit, or set one on a measure that this target gives."
        )
    return Finding(QUALITY.name, Verdict.PASS)
