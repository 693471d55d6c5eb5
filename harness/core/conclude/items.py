"""Every item of an artifact and of its reference ends as checked, wrong, or skipped for a reason."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.core.conclude.gaps import gap_name
from harness.core.finding import OUTPUT, SETTINGS, Finding, Link, Probe, SkipCause, Verdict, note, out_of_scope, skipped
from harness.support.messages import Phrase
from harness.support.spelling import counted, some_of

_ANOTHER_LAYOUT = "are laid out differently from the reference's, and give its output"


def overruled(findings: Sequence[Finding]) -> list[Finding]:
    """Rule 1: clears each doubt, for a model whose output is right. Only what acts on every token can be in doubt."""

    def cleared(finding: Finding) -> Iterator[Finding]:
        if not finding.in_doubt:
            yield finding
        elif finding.probe:
            reason = f"{finding.in_doubt} {_ANOTHER_LAYOUT}"
            yield Finding(finding.subject, Verdict.PASS, reason, link=finding.link, probe=finding.probe)
        else:
            yield Finding(finding.subject, Verdict.PASS, checked_by=(OUTPUT,))
            if finding.verdict.is_fault:
                yield note(
                    f"{finding.subject} {finding.reason}. The output in float32 shows that this changes nothing."
                )

    return [each for finding in findings for each in cleared(finding)]


def with_wrong_items(findings: Sequence[Finding]) -> list[Finding]:
    """Puts one failed probe in the place of each probe's wrong items, and adds a pass for settings that are right."""
    probes = {finding.subject: finding.probe for finding in findings if finding.probe}
    failed = {finding.subject for finding in findings if finding.probe and finding.verdict.is_fault}
    by_fault: dict[tuple[str, Verdict], list[Finding]] = {}  # a wrong number and a wrong token are two faults
    for item in findings:
        if item.is_item and item.verdict.is_fault and failed.isdisjoint(item.checked_by):
            by_fault.setdefault((item.checked_by[0], item.verdict), []).append(item)
    wrong = {name for name, _ in by_fault}
    kept = [x for x in findings if not (x.subject in wrong if x.probe else x.is_item and x.verdict.is_fault)]
    for (name, _), items in by_fault.items():
        reason, probe = some_of([f"{x.subject} {x.reason}" for x in items], "; "), probes.get(name, Probe(name))
        kept.append(replace(items[0], subject=name, reason=reason, probe=probe, checked_by=(), in_doubt=""))
    if SETTINGS not in wrong and (count := sum(SETTINGS in finding.checked_by for finding in kept)):
        reason = f"{counted(count, 'value')} as in the reference"
        kept.append(Finding(SETTINGS, Verdict.PASS, reason, link=Link.SETTINGS, probe=Probe(SETTINGS)))
    return kept


def settled(findings: Sequence[Finding], not_run: Phrase) -> list[Finding]:
    """Leaves an item as checked only if one of its probes ran. `not_run` says why the model was not run at all."""
    return [_by_its_probes(x, findings, not_run) if x.checked_by else x for x in findings]


def _by_its_probes(item: Finding, findings: Sequence[Finding], not_run: Phrase) -> Finding:
    own = [
        finding
        for name in item.checked_by
        for finding in findings
        if finding.probe and (finding.probe.sees_every_token if name == OUTPUT else finding.subject == name)
    ]
    if item.verdict is Verdict.SKIP:  # a gap that only a run of the model could have closed
        return out_of_scope(item.subject, not_run) if not_run else replace(item, checked_by=())
    if ran := [finding.subject for finding in own if finding.verdict is not Verdict.SKIP]:
        return replace(item, checked_by=(ran[0],))
    if not_run and len(own) < len(item.checked_by):
        return out_of_scope(item.subject, not_run)
    if not own:
        return skipped(item.subject, SkipCause.UNFINISHED, f"the {item.checked_by[0]} probe did not run")
    if not (applying := [x for x in own if x.skip_cause not in (SkipCause.NOT_APPLICABLE, SkipCause.OUT_OF_SCOPE)]):
        return out_of_scope(item.subject, own[-1].reason)
    return replace(applying[0], subject=item.subject, probe=None, gap=gap_name(applying[0]))
