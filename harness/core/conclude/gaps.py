"""Rules 2 and 3: whatever was skipped is a gap, unless it is listed as harmless or lies outside the check's scope."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from harness.core.conclude.conclusion import Conclusion
from harness.core.finding import OUTPUT, Finding, Link, SkipCause, Verdict
from harness.support.messages import Message

_ADVICE = "Correct what stopped this part of the check, as given above, and run the check again."


def with_gaps_named(findings: Sequence[Finding], accepted: Collection[str]) -> list[Finding]:
    """Gives each gap its name for `--accept`, and marks those that the user has accepted."""

    def named(finding: Finding) -> Finding:
        if finding.verdict is not Verdict.SKIP or not finding.subject or finding.is_listed:
            return finding
        if finding.probe and finding.skip_cause is SkipCause.NOT_APPLICABLE:
            return finding
        if _is_out_of_scope(finding):
            return replace(finding, skip_cause=SkipCause.OUT_OF_SCOPE, gap="")
        name = gap_name(finding)
        return replace(finding, gap=name, advice=finding.advice or _ADVICE, is_accepted=name in accepted)

    return list(map(named, findings))


def gap_name(finding: Finding) -> str:
    """Its own name for the gap, or else its subject, in a form that needs no quoting."""
    if finding.gap or finding.skip_cause is SkipCause.EARLIER_STEP:
        return finding.gap or OUTPUT
    subject = re.sub(r"^(the|its) (reference's )?", "", finding.subject).replace(": ", ":").replace(",", "")
    return re.sub(r"[^\w.:/]+", "-", subject).strip("-")


def _is_out_of_scope(finding: Finding) -> bool:
    """An optional probe need not be offered. A check names the gap where it was offered, and could not be judged."""
    is_optional = finding.probe and not finding.probe.required and finding.skip_cause is not SkipCause.MACHINE
    return bool(is_optional and not finding.gap) or finding.skip_cause is SkipCause.OUT_OF_SCOPE


def unless_a_gap_is_open(conclusion: Conclusion, *, is_sized: bool) -> Conclusion:
    """A cell that would exit 0 is inconclusive while it has a gap that nobody accepted.

    `is_sized`: its distance from the reference was measured. That stands in for probes that a declared fault spoils.
    """
    if conclusion.failed or conclusion.verdict not in (Verdict.PASS, Verdict.XFAIL):
        return conclusion
    spoils_text = any(x.verdict.is_fault and x.link is not Link.IMAGES for x in conclusion.findings)
    if conclusion.verdict is Verdict.XFAIL and is_sized and spoils_text:
        findings = [
            replace(x, gap="", skip_cause=SkipCause.OUT_OF_SCOPE) if x.skip_cause is SkipCause.EARLIER_STEP else x
            for x in conclusion.findings
        ]
        conclusion = replace(conclusion, findings=findings)
    if not (gaps := [finding for finding in conclusion.findings if finding.gap and not finding.is_accepted]):
        return conclusion
    reason = Message(f"not examined: {gaps[0].title} (", gaps[0].reason, ")")
    return replace(conclusion, verdict=Verdict.INCONCLUSIVE, reason=reason, where="", cause=None)
