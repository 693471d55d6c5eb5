"""Every item of an artifact and of its reference ends as checked, harmless or not examined, unless it is wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.core.finding import (
    OUTPUT,
    SETTINGS,
    Finding,
    Link,
    Probe,
    SkipCause,
    Verdict,
    harmless,
    not_examined,
    skipped,
)
from harness.support.messages import Phrase
from harness.support.spelling import counted, some_of

_ANOTHER_LAYOUT = "are laid out differently from the reference's, and give its output"


def overruled(findings: Sequence[Finding]) -> list[Finding]:
    """Clears each doubt, for a model whose output is right. What differs is then listed as not examined."""

    def cleared(finding: Finding) -> Iterator[Finding]:
        if not finding.in_doubt:
            yield finding
        elif finding.probe:
            reason = f"{finding.in_doubt} {_ANOTHER_LAYOUT}"
            yield Finding(finding.subject, Verdict.PASS, reason, link=finding.link, probe=finding.probe)
            yield not_examined(finding.in_doubt, f"{finding.reason}; and yet the output is right")
        else:
            why = f"it {finding.reason}, and yet the output is right on the inputs that were tried"
            yield not_examined(finding.in_doubt, why)

    return [each for finding in findings for each in cleared(finding)]


def with_wrong_items(findings: Sequence[Finding]) -> list[Finding]:
    """Puts one failed probe in the place of each probe's wrong items, and adds a pass for settings that are right."""
    probes = {finding.subject: finding.probe for finding in findings if finding.probe}
    failed = {finding.subject for finding in findings if finding.probe and finding.verdict.is_fault}
    wrong: dict[str, list[Finding]] = {}
    for item in findings:
        if item.is_item and item.verdict.is_fault and failed.isdisjoint(item.checked_by):
            wrong.setdefault(item.checked_by[0], []).append(item)
    kept = [x for x in findings if not (x.subject in wrong if x.probe else x.is_item and x.verdict.is_fault)]
    for name, items in wrong.items():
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
    if ran := [finding.subject for finding in own if finding.verdict is not Verdict.SKIP]:
        return replace(item, checked_by=(ran[0],))
    if not_run and len(own) < len(item.checked_by):
        return not_examined(item.subject, not_run)
    if not own:
        return skipped(item.subject, SkipCause.UNFINISHED, f"the {item.checked_by[0]} probe did not run")
    applying = [finding for finding in own if not finding.is_harmless]
    return not_examined(item.subject, applying[0].reason) if applying else harmless(item.subject, own[-1].reason)
