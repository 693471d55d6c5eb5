"""Makes one verdict of a cell's findings. It is a pure function, and does not know what kind of target it has."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.cell import Scope
from harness.core.conclude.conclusion import Conclusion, EarlierCells, Judged, judges_output
from harness.core.conclude.faults import distinct_faults, tagged
from harness.core.conclude.items import overruled, settled, with_wrong_items
from harness.core.conclude.known_faults import Declaration, with_known_faults
from harness.core.conclude.links import first_broken_links, suspects
from harness.core.finding import FaultKind, Finding, Link, SkipCause, Verdict, gravest, skipped
from harness.support.messages import Message


def conclude(
    judged: Judged,
    earlier: EarlierCells = EarlierCells(),  # noqa: B008
    declarations: Sequence[Declaration] = (),
    fresh: Sequence[Finding] = (),
) -> Conclusion:
    """`declarations` are the variant's `xfail`, and `fresh` has what a fresh conversion of the reference shows."""
    findings = list(judged.findings)
    if judged.cell.scope is Scope.FIRST_LAYERS:  # their output cannot clear the other layers of a doubt
        findings = [replace(x, sharpness=x.sharpness and replace(x.sharpness, is_exact=False)) for x in findings]
    if earlier.one_rank and earlier.one_rank.has_right_output:
        findings = [_as_sharding_fault(finding, judged.cell.ranks) for finding in findings]
    if _is_exactly_right(earlier.float32.findings if earlier.float32 else _of_the_run(findings)):
        findings = overruled(findings)
    findings = with_wrong_items(findings)
    if not any(finding.verdict.breaks_a_link for finding in findings):
        findings = _without_blunt_passes(findings)
    findings.sort(key=lambda finding: finding.link is not Link.REQUEST)  # a request comes before the model
    conclusion = _verdict(settled(findings, judged.not_run), judged.cell.scope)
    conclusion = with_known_faults(conclusion, judged.cell, declarations, fresh)
    if conclusion.verdict.breaks_a_link:
        links = first_broken_links(judged, conclusion, earlier)
        conclusion = replace(conclusion, links=links, suspects=suspects(conclusion, links))
    return conclusion


def _as_sharding_fault(finding: Finding, ranks: int) -> Finding:
    """Where one rank is right, wrong output on several is the fault of sharding."""
    is_stuck = finding.verdict is Verdict.DEGENERATE and finding.kind is FaultKind.TOKENS
    is_wrong = is_stuck or finding.verdict in (Verdict.DRIFT, Verdict.MISMATCH)
    if not (is_wrong and finding.probe) or finding.link in (Link.WEIGHTS, Link.TOKENIZER):
        return finding
    reason = Message(f"1 rank matches the reference; on {ranks} ranks ", finding.reason)
    return replace(finding, verdict=Verdict.TP_DRIFT, reason=reason, link=Link.SHARDING, advice="")


def _of_the_run(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.probe and not finding.moves_numbers]


def _is_exactly_right(findings: Sequence[Finding]) -> bool:
    """Only output that is held to float32's limit can show that files which look different are the same model."""
    if any(finding.verdict in (Verdict.DRIFT, Verdict.DEGENERATE) for finding in findings):
        return False
    passes = [x for x in findings if x.verdict is Verdict.PASS and x.probe and x.probe.sees_every_token]
    return any(finding.sharpness and finding.sharpness.is_exact for finding in passes)


def _without_blunt_passes(findings: list[Finding]) -> list[Finding]:
    """Keeping to a limit that is too wide is no pass, of the probe or of the cell."""
    if not (why := next((x.sharpness.too_wide for x in findings if x.sharpness and x.sharpness.too_wide), "")):
        return findings
    unjudged = skipped("", SkipCause.EARLIER_STEP, why)
    findings = [
        replace(unjudged, subject=x.subject, link=x.link, probe=x.probe) if x.sharpness else x for x in findings
    ]
    return [*findings, skipped("", SkipCause.MACHINE, why)]


def _verdict(findings: list[Finding], scope: Scope) -> Conclusion:
    if faults := distinct_faults(findings):
        verdict, cause = gravest(fault.worst for fault in faults).verdict, faults[0].worst
        return Conclusion(
            verdict=verdict, findings=findings, reason=tagged(cause), where=cause.where, failed=True, cause=cause
        )
    if skip := _skip(findings, scope):
        return Conclusion(verdict=Verdict.SKIP, findings=findings, reason=skip.reason, skip_cause=skip.skip_cause)
    if scope is Scope.FILES:
        reason = "its files show no fault"
    elif any(finding.used is not None for finding in findings if judges_output(finding)):
        reason = f"its error is {max(finding.used or 0 for finding in findings):.0%} of the limit"
    else:
        reason = "its text is the reference's"
    return Conclusion(verdict=Verdict.PASS, findings=findings, reason=reason)


def _skip(findings: Sequence[Finding], scope: Scope) -> Finding | None:
    """Why a cell with no fault is still no pass. A pass takes a probe that has judged the output."""
    if of_the_cell := next((x for x in findings if not x.subject and x.verdict is Verdict.SKIP), None):
        return of_the_cell
    if scope is Scope.FILES or any(map(judges_output, findings)):
        return None
    unasked = [x for x in findings if x.probe and (x.probe.sees_every_token or x.probe.suffices) and not x.is_harmless]
    why = unasked[-1].reason if unasked else "no check applies to it"
    return skipped("", SkipCause.ENGINE, Message("there is no output to judge: ", why))
