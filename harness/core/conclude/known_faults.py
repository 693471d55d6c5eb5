"""Applies a variant's `xfail`. Only the very fault that is declared is excused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.core.cell import Scope
from harness.core.conclude.conclusion import Conclusion, Judged, SeenFault, judges_output
from harness.core.conclude.faults import Fault, distinct_faults, tagged
from harness.core.conclude.sizes import beyond_the_declared, size_text
from harness.core.finding import SETTINGS, SUBTLE_FAULT, FaultKind, Finding, Link, Verdict, note
from harness.support.messages import Message, Phrase
from harness.support.spelling import some_of

_ONLY_BY_NAME = (FaultKind.SHARDING, FaultKind.IMAGES)  # a declaration excuses these only if it names their probes
_MAY_BE_HIDDEN = "The case's known fault does not show here, which this precision's rounding may explain."


@dataclass(frozen=True)
class Declaration:
    """One `xfail` of a cell's variant."""

    verdict: Verdict
    reason: str = ""
    link: str = ""  # to its report
    probes: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    holds_here: bool = True  # for the cell's ranks, device and versions
    unused_packages: Sequence[str] = ()  # those whose versions it names, and which the cell does not use
    names_the_output: bool = False  # one of its probes asks the running model
    sizes: Mapping[str, float] = field(default_factory=dict)  # how far it takes the model, by the limits' keys


def with_known_faults(
    conclusion: Conclusion, judged: Judged, declarations: Sequence[Declaration], fresh: Sequence[Finding]
) -> Conclusion:
    """A declared fault is an `xfail`. Another fault still fails, and so does a pass: the declaration is out of date."""
    findings, verdict, cell = conclusion.findings, conclusion.verdict, judged.cell
    declared = [x for x in declarations if x.holds_here and cell.dtype in (x.dtypes or [cell.dtype])]
    if not declared and {x.subject for x in findings if x.verdict.is_fault} == {SETTINGS}:
        # A wrong setting is in every dtype, and a case may have declared it only where its output shows it.
        declared = [x for x in declarations if x.holds_here and x.verdict is Verdict.DRIFT]
    unused = sorted({package for each in declarations for package in each.unused_packages})
    if conclusion.failed and not declared and unused:
        hint = f"The known fault is declared for {', '.join(unused)}, which this variant does not use."
        return replace(conclusion, where=" ".join(filter(None, (conclusion.where, hint))))
    is_unjudged = not (conclusion.failed or cell.scope is Scope.FILES or any(map(judges_output, findings)))
    if not declared or is_unjudged:
        return conclusion
    matching = next((each for each in declared if verdict.is_declared_by(each.verdict)), None)
    if matching and (other := unexcused(findings, declared, fresh)):
        reason = Message(tagged(other[0]), "; that is not among the faults that the case's `xfail` declares")
        return replace(conclusion, reason=reason, where=other[0].where, cause=other[0])
    sizes = {key: size for each in declared for key, size in each.sizes.items()}
    if matching and (too_large := beyond_the_declared(judged.sizes, sizes)):
        return replace(
            conclusion, reason=Message(conclusion.reason, "; that is more than the known fault: ", too_large)
        )
    if matching:
        faults = [tagged(fault.worst) for fault in distinct_faults(findings)]
        seen = SeenFault(matching.reason, [*faults, *filter(None, [size_text(judged.sizes)])], matching.link)
        known = f"known {matching.verdict}: {matching.reason}"
        return replace(conclusion, verdict=Verdict.XFAIL, failed=False, reason=known, known_fault=seen)
    if verdict is not Verdict.PASS:
        return _contradicted(conclusion, declared, conclusion.reason)
    not_run = _not_run(declared, findings)
    if not_run and any(
        x.gap and (not x.is_accepted or x.subject in not_run or x.link is Link.IMAGES) for x in findings
    ):
        return conclusion  # the gap says why
    is_too_coarse = (conclusion.hides_below or 0) > SUBTLE_FAULT and cell.precision != "float32"
    if is_too_coarse and not any(each.dtypes for each in declared):
        said = f"The case's known fault was not looked for: {some_of(not_run)} did not run." if not_run else None
        return replace(conclusion, findings=[*findings, note(said or _MAY_BE_HIDDEN)])
    if not_run:  # so the fault has not been seen to go away
        why = f"{some_of(not_run)} did not run; remove the `skip`, or narrow the `xfail` to the cells that run it"
        return _contradicted(conclusion, declared, why)
    return _contradicted(conclusion, declared, "it passed; remove the `xfail`, or narrow its `versions`")


def _contradicted(conclusion: Conclusion, declared: Sequence[Declaration], outcome: Phrase) -> Conclusion:
    return replace(conclusion, failed=True, reason=Message(f"the case declares {declared[0].verdict}, but ", outcome))


def _not_run(declared: Sequence[Declaration], findings: Sequence[Finding]) -> list[str]:
    """The probes that are declared to fail, if none of them gave a verdict."""
    named = list(dict.fromkeys(probe for each in declared for probe in each.probes))
    return [] if any(x.subject in named and x.verdict is Verdict.PASS for x in findings) else named


def unexcused(
    findings: Sequence[Finding], declarations: Sequence[Declaration], fresh: Sequence[Finding] = ()
) -> list[Finding]:
    """A declaration that names probes excuses those. One that names none excuses one fault, with what follows.

    `fresh` has the findings of a fresh conversion. If that fails too, the declared fault is the library's, and a
    fault that only the user's files have is a second one.
    """
    named = {probe for declaration in declarations for probe in declaration.probes}
    left = distinct_faults(findings)
    for declaration in (x for x in declarations if not x.probes):
        unnamed = (fault for fault in left if fault.kind not in _ONLY_BY_NAME)
        if cause := next((fault for fault in unnamed if fault.worst.verdict.is_declared_by(declaration.verdict)), None):
            left = [fault for fault in left if fault is not cause and not _follows(fault, cause, findings)]
    # Drift in a probe of the output also covers the wrong setting behind it, and no setting of decoding.
    covered = named | {SETTINGS for x in declarations if x.verdict is Verdict.DRIFT and x.names_the_output}
    has_other_tokens = any(x.verdict is Verdict.MISMATCH for x in declarations)
    own = [
        finding
        for fault in left
        for finding in fault.findings
        if finding.probe
        if finding.subject not in covered
        or (finding.subject == SETTINGS and finding.verdict is Verdict.MISMATCH and not has_other_tokens)
    ]
    if any(finding.verdict.is_fault for finding in fresh):
        shared = [_identity(finding) for finding in fresh if finding.verdict.is_fault]
        own += [x for x in findings if x.moves_numbers and _identity(x) not in shared and x.subject not in named]
    return own


def _identity(finding: Finding) -> object:
    """What makes two findings the same fault. The errors of wrong weights differ from one precision to the next."""
    return finding.subject, "" if finding.link is Link.WEIGHTS else finding.reason


def _follows(fault: Fault, cause: Fault, findings: Sequence[Finding]) -> bool:
    if cause.kind is FaultKind.FILES:
        return fault.kind not in (FaultKind.FILES, *_ONLY_BY_NAME) and fault.worst.verdict.is_declared_by(
            cause.worst.verdict
        )
    if cause.kind is FaultKind.EXCEPTION:
        return fault.kind is FaultKind.NUMBERS and _has_the_same_cause(fault, cause, findings)
    # The decoder's start token is the one wrong token that moves every number.
    is_the_start_token = fault.worst.moves_numbers and fault.worst.verdict is Verdict.MISMATCH
    explains_the_drift = is_the_start_token and cause.worst.verdict is Verdict.DRIFT
    return cause.kind is FaultKind.NUMBERS and (fault.kind is FaultKind.QUALITY or explains_the_drift)


def _has_the_same_cause(numbers: Fault, raised: Fault, findings: Sequence[Finding]) -> bool:
    """A request that raises in one code path often goes wrong in another. It does not make every answer wrong."""
    if not _lengths(raised):
        return False
    if all(finding.link is Link.SHARDING for finding in numbers.findings):
        return True  # one rank is right
    some_are_right = any(finding.verdict is Verdict.PASS and finding.used is not None for finding in findings)
    return some_are_right and _lengths(numbers) <= _lengths(raised)


def _lengths(fault: Fault) -> set[bool]:
    """Whether the fault shows on long teacher-forced inputs, on short ones, or on both."""
    return {x.probe.is_long for x in fault.findings if x.probe and not x.probe.generates}
