"""Sorts a cell's failed probes into distinct faults, and says which of them a declaration excuses."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.compare.verdict import FaultKind, Finding, Link, Verdict, gravest

# They repeat what the golden shows, so they count only where nothing else has failed.
_BETWEEN_CELLS = ("one-rank",)
_GENERATING = ("greedy", "stopping", "beam", "production", "timestamps", "language")


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    findings: Sequence[Finding]

    @property
    def worst(self) -> Finding:
        return gravest(self.findings)

    @property
    def probes(self) -> list[str]:
        return [finding.probe for finding in self.findings]


@dataclass(frozen=True)
class Declaration:
    verdict: Verdict
    probes: Sequence[str] = ()


def distinct_faults(findings: Sequence[Finding]) -> list[Fault]:
    """The likeliest cause first."""
    failed = [finding for finding in findings if finding.verdict.is_fault]
    failed = [finding for finding in failed if finding.probe not in _BETWEEN_CELLS] or failed
    # Wrong numbers explain wrong tokens. They do not explain a wrong stop.
    with_tokens = FaultKind.NUMBERS if any(x.kind is FaultKind.NUMBERS for x in failed) else FaultKind.STOPPING
    faults = [Fault(FaultKind.FILES, [finding]) for finding in failed if finding.kind is FaultKind.FILES]
    for kind in FaultKind:
        own = [x for x in failed if (with_tokens if x.kind is FaultKind.TOKENS else x.kind) is kind]
        if own and kind is not FaultKind.FILES:
            faults.append(Fault(kind, own))
    # The other probes are sent the golden's ids, so a tokenizer is the cause of nothing that they show.
    return sorted(faults, key=lambda fault: fault.worst.link is Link.TOKENIZER)


def unexcused(findings: Sequence[Finding], declarations: Sequence[Declaration]) -> list[Finding]:
    """A declaration that names probes excuses those. One that names none excuses one fault, with what follows."""
    named = {probe for declaration in declarations for probe in declaration.probes}
    left = distinct_faults(findings)
    for declaration in (x for x in declarations if not x.probes):
        if cause := next((fault for fault in left if fault.worst.verdict is declaration.verdict), None):
            left = [fault for fault in left if fault is not cause and not _follows(fault, cause)]
    return [finding for fault in left for finding in fault.findings if finding.probe not in named]


def _follows(fault: Fault, cause: Fault) -> bool:
    if cause.kind is FaultKind.FILES:
        return fault.kind is not FaultKind.FILES and fault.worst.verdict is cause.worst.verdict
    if cause.kind is FaultKind.EXCEPTION:
        # A request that raises in one code path often gives wrong numbers in another.
        return fault.kind is FaultKind.NUMBERS and not set(cause.probes) <= set(_GENERATING)
    return cause.kind is FaultKind.NUMBERS and fault.kind is FaultKind.QUALITY
