"""Makes one verdict of a cell's findings. It is a pure function, and does not know what kind of target it has.

There are three answers: the same, not the same, and cannot tell. Six rules decide, for every check alike:

1. A difference that was seen is a fault, unless output as sharp as float32's clears it (items.py).
2. Only a key on a tested list is harmless (gaps.py).
3. What can change the output and was not examined gives "cannot tell", until the user accepts it (gaps.py).
4. A limit with nothing sharp behind it has to fail the reference with a fault planted (controls.py).
5. A faithful model that is ruined does not pass (sizes.py).
6. A declared fault excuses only about as much as was declared (sizes.py and known_faults.py).
"""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.cell import Scope
from harness.core.conclude.conclusion import Conclusion, EarlierCells, Judged, judges_output
from harness.core.conclude.controls import unverified_weights, without_blunt_passes
from harness.core.conclude.faults import distinct_faults, tagged
from harness.core.conclude.gaps import unless_a_gap_is_open, with_gaps_named
from harness.core.conclude.items import overruled, settled, with_wrong_items
from harness.core.conclude.known_faults import Declaration, with_known_faults
from harness.core.conclude.links import first_broken_links, suspects
from harness.core.conclude.sizes import ruined
from harness.core.finding import (
    OUTPUT,
    OUTPUT_ITEM,
    WORKER,
    FaultKind,
    Finding,
    Link,
    SkipCause,
    Verdict,
    gravest,
    not_examined,
)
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
    if not any(finding.verdict.breaks_a_link and finding.link is not Link.IMAGES for finding in findings):
        findings = without_blunt_passes(findings) + ruined(judged.sizes, judged.own_limits)
    if judged.cell.scope is not Scope.FILES and not any(map(_ended_the_cell, findings)):
        findings += [*unverified_weights(judged, findings), *_unjudged_output(findings)]
    findings.sort(key=lambda finding: finding.link is not Link.REQUEST)  # a request comes before the model
    findings = with_gaps_named(settled(findings, judged.not_run), judged.accepted)
    conclusion = with_known_faults(_verdict(findings, judged.cell.scope), judged, declarations, fresh)
    conclusion = unless_a_gap_is_open(conclusion, is_sized=bool(judged.sizes))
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
    if any(x.verdict in (Verdict.DRIFT, Verdict.DEGENERATE) and x.link is not Link.IMAGES for x in findings):
        return False
    passes = [x for x in findings if x.verdict is Verdict.PASS and x.probe and x.probe.sees_every_token]
    return any(finding.sharpness and finding.sharpness.is_exact for finding in passes)


def _verdict(findings: list[Finding], scope: Scope) -> Conclusion:
    if faults := distinct_faults(findings):
        verdict, cause = gravest(fault.worst for fault in faults).verdict, faults[0].worst
        return Conclusion(
            verdict=verdict, findings=findings, reason=tagged(cause), where=cause.where, failed=True, cause=cause
        )
    if skip := next((x for x in findings if not x.subject and x.verdict is Verdict.SKIP), None):
        return Conclusion(verdict=Verdict.SKIP, findings=findings, reason=skip.reason, skip_cause=skip.skip_cause)
    if scope is Scope.FILES:
        reason = "its files show no fault"
    elif any(finding.used is not None for finding in findings if judges_output(finding)):
        reason = f"its error is {max(finding.used or 0 for finding in findings):.0%} of the limit"
    elif any(map(judges_output, findings)):
        reason = "its text is the reference's"
    else:
        reason = "what was examined shows no fault"
    return Conclusion(verdict=Verdict.PASS, findings=findings, reason=reason)


def _ended_the_cell(finding: Finding) -> bool:
    """Whether the model was not run to the end: the cell was skipped, crashed, hung or ran out of memory."""
    return finding.verdict is not Verdict.PASS and (not finding.subject or finding.probe is WORKER)


def _unjudged_output(findings: Sequence[Finding]) -> list[Finding]:
    """A pass takes a probe that has judged the output."""
    is_told = any(finding.gap == OUTPUT for finding in findings)
    if is_told or any(map(judges_output, findings)):
        return []
    unasked = [x for x in findings if x.probe and (x.probe.sees_every_token or x.probe.suffices)]
    why = [x.reason for x in unasked if x.skip_cause is not SkipCause.NOT_APPLICABLE] or ["no check applies to it"]
    return [not_examined(OUTPUT_ITEM, why[-1], advice="", gap=OUTPUT)]
