"""Sorts a cell's failed probes into distinct faults, and says which of them a declaration excuses."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.compare.verdict import FaultKind, Finding, Link, Verdict, gravest

# They repeat what the golden shows, so they count only where nothing else has failed.
_BETWEEN_CELLS = ("one-rank",)
_EACH_ITS_OWN = (FaultKind.FILES, FaultKind.SERVER)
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
    faults = [Fault(finding.kind, [finding]) for finding in failed if finding.kind in _EACH_ITS_OWN]
    for kind in FaultKind:
        own = [x for x in failed if (with_tokens if x.kind is FaultKind.TOKENS else x.kind) is kind]
        if own and kind not in _EACH_ITS_OWN:
            faults.append(Fault(kind, own))
    # The other probes are sent the golden's ids, so a tokenizer is the cause of nothing that they show.
    return sorted(faults, key=lambda fault: fault.worst.link is Link.TOKENIZER)


def unexcused(
    findings: Sequence[Finding], declarations: Sequence[Declaration], fresh: Sequence[Finding] = ()
) -> list[Finding]:
    """A declaration that names probes excuses those. One that names none excuses one fault, with what follows.

    `fresh` has the findings of a fresh conversion. If that fails too, the declared fault is the library's, and a
    fault that only the user's files have is a second one.
    """
    named = {probe for declaration in declarations for probe in declaration.probes}
    left = distinct_faults(findings)
    # These show the same fault again, and cases from before them cannot name them.
    drifting = {probe for x in declarations if x.verdict is Verdict.DRIFT for probe in x.probes} - {"weights", "audit"}
    implied = {"settings", "head", "overflow"} if "batched" in drifting else {"settings"} if drifting else set()
    implied |= {"routes", "own-routes"} if drifting else set()
    implied |= {probe.replace("prefill", "chunked") for probe in named} | (
        {"chunked"} if "batched" in drifting else set()
    )
    for declaration in (x for x in declarations if not x.probes):
        if cause := next((fault for fault in left if fault.worst.verdict.is_declared_by(declaration.verdict)), None):
            left = [fault for fault in left if fault is not cause and not _follows(fault, cause, findings)]
    own = [finding for fault in left for finding in fault.findings if finding.probe not in named | implied]
    if any(finding.verdict.is_fault for finding in fresh):
        shared = {_identity(finding) for finding in fresh if finding.verdict.is_fault}
        own += [x for x in findings if x.moves_numbers and _identity(x) not in shared and x.probe not in named]
    return own


def _identity(finding: Finding) -> tuple[str, str]:
    """Wrong weights are told otherwise in another precision."""
    return finding.probe, "" if finding.link is Link.WEIGHTS else finding.reason


def _follows(fault: Fault, cause: Fault, findings: Sequence[Finding]) -> bool:
    if cause.kind is FaultKind.FILES:
        return fault.kind is not FaultKind.FILES and fault.worst.verdict.is_declared_by(cause.worst.verdict)
    if cause.kind is FaultKind.EXCEPTION:
        return fault.kind is FaultKind.NUMBERS and _has_the_same_cause(fault, cause, findings)
    is_the_start_token = (
        fault.worst.moves_numbers and fault.probes == ["audit"] and cause.worst.verdict is Verdict.DRIFT
    )
    return cause.kind is FaultKind.NUMBERS and (fault.kind is FaultKind.QUALITY or is_the_start_token)


def _has_the_same_cause(numbers: Fault, raised: Fault, findings: Sequence[Finding]) -> bool:
    """A request that raises in one code path often goes wrong in another. It does not make every answer wrong."""
    if not (lengths := {probe.startswith("long") for probe in raised.probes if probe not in _GENERATING}):
        return False
    if all(finding.link is Link.SHARDING for finding in numbers.findings):
        return True  # one rank is right
    forced = [probe for probe in numbers.probes if probe not in _GENERATING]
    some_are_right = any(finding.verdict is Verdict.PASS and finding.used is not None for finding in findings)
    return some_are_right and {probe.startswith("long") for probe in forced} <= lengths
