"""Rule 4: where nothing sharp stands behind a cell, its limit has to show that it can fail."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.conclude.conclusion import Judged, judges_output
from harness.core.finding import RECORD_AGAIN, Finding, SkipCause, not_examined
from harness.support.messages import Message, Phrase

_NO_CONTROLS = "the golden has no planted faults to try its limit on, and the reference is not here"


def without_blunt_passes(findings: list[Finding]) -> list[Finding]:
    """Keeping to a limit that is wider than the artifact deserves is no pass."""

    def unjudged(finding: Finding) -> Finding:
        if not (finding.sharpness and finding.sharpness.too_wide):
            return finding
        gap = not_examined(finding.subject, finding.sharpness.too_wide, advice=RECORD_AGAIN)
        return replace(gap, link=finding.link, probe=finding.probe, skip_cause=SkipCause.EARLIER_STEP)

    return list(map(unjudged, findings))


def unverified_weights(judged: Judged, findings: Sequence[Finding]) -> list[Finding]:
    """The gap of a cell whose weights nothing has checked, unless its limit fails every control."""
    if not (gap := judged.unverified):
        return []
    limits = [finding.sharpness for finding in findings if finding.sharpness and judges_output(finding)]
    if any(limit.is_exact for limit in limits):
        return []
    why: Phrase
    if not limits:
        why = "no log-probabilities could be judged, and the text alone can hide other weights"
    elif not judged.controls:
        return [replace(gap, reason=_NO_CONTROLS, advice=Message(gap.advice, " ", RECORD_AGAIN))]
    elif passed := [control.fault for control in judged.controls if control.used <= 1]:
        why = f"its limit of {limits[0].hides_below:.2g} nats is wide enough to pass {' or '.join(passed)}"
    else:
        return []
    return [replace(gap, reason=why)]
