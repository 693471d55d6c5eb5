"""Sorts a cell's failed probes into distinct faults."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.core.finding import FaultKind, Finding, Link, gravest
from harness.support.messages import Message, Phrase, ProbeTag

_EACH_ITS_OWN = (FaultKind.FILES, FaultKind.SERVER, FaultKind.IMAGES)


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    findings: Sequence[Finding]

    @property
    def worst(self) -> Finding:
        return gravest(self.findings)


def distinct_faults(findings: Sequence[Finding]) -> list[Fault]:
    """The faults behind these findings, with the likeliest cause first."""
    failed = [finding for finding in findings if finding.verdict.is_fault]
    failed = [x for x in failed if x.kind is FaultKind.SHARDING or not (x.probe and x.probe.is_secondary)] or failed
    included = {name for finding in failed if finding.probe for name in finding.probe.includes}
    failed = [finding for finding in failed if finding.subject not in included]
    # Wrong numbers explain wrong tokens. They do not explain a wrong stop.
    with_tokens = FaultKind.NUMBERS if any(x.kind is FaultKind.NUMBERS for x in failed) else FaultKind.STOPPING
    faults = [Fault(finding.kind, [finding]) for finding in failed if finding.kind in _EACH_ITS_OWN]
    for kind in FaultKind:
        own = [x for x in failed if (with_tokens if x.kind is FaultKind.TOKENS else x.kind) is kind]
        if own and kind not in _EACH_ITS_OWN:
            faults.append(Fault(kind, own))
    # The other probes are sent the golden's ids, so a tokenizer is the cause of nothing that they show.
    # A fault of the text model also shows on images.
    return sorted(faults, key=lambda fault: (fault.worst.link is Link.IMAGES, fault.worst.link is Link.TOKENIZER))


def tagged(finding: Finding) -> Phrase:
    """A finding's reason, with the name of its probe."""
    return Message(finding.reason, ProbeTag(finding.subject)) if finding.probe else finding.reason
