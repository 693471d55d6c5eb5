"""How a cell's run ended: with evidence, or with a skip or a failure in its place."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from packaging.version import Version

from harness.core.cell import Cell
from harness.core.check import Evidence
from harness.core.conclude.conclusion import Judged
from harness.core.failures import Failure, FailureKind
from harness.core.finding import WORKER, FaultKind, Finding, SkipCause, Verdict, skipped
from harness.core.instance import Observed
from harness.sources.environments import Libraries, base_environment
from harness.support.errors import HarnessError
from harness.support.messages import Message, Phrase

_INTERFACE_ERRORS = ("AttributeError", "ImportError", "KeyError", "TypeError", "ValueError")


@dataclass(frozen=True)
class Ran:
    judged: Judged
    observed: Observed = field(default_factory=Observed)
    evidence: Evidence | None = None
    log: str = ""
    untestable: str = ""  # in a matrix, what these versions cannot do: "install", "convert" or "run"
    fresh: Sequence[Finding] = ()  # what a fresh conversion shows, where that was asked

    def after(self, files: Judged) -> Self:
        """An artifact that kills its engine can still be read, and a sure fault in it is the likelier cause."""
        ending, *notes = [*self.judged.findings, *(x for x in self.observed.findings if x.verdict is Verdict.PASS)]
        sure = [x for x in files.findings if x.subject and x.verdict.is_fault and not x.in_doubt]
        named = [*sure, replace(ending, subject=WORKER.name, probe=WORKER)]
        findings = named if sure and ending.verdict is Verdict.CRASH else [ending]
        return replace(self, judged=replace(files, findings=[*findings, *notes]))


def skip(cell: Cell, cause: SkipCause, reason: Phrase) -> Ran:
    return Ran(Judged(cell=cell, findings=[skipped("", cause, reason)]))


def untestable(cell: Cell, step: str, reason: Phrase) -> Ran:
    """A matrix has asked for versions that cannot "install", "convert" or "run"."""
    return replace(skip(cell, SkipCause.EARLIER_STEP, Message(f"cannot {step}: ", reason)), untestable=step)


def ended_by(failure: Failure, cell: Cell, step: str, case: str, libraries: Libraries) -> Ran:
    """The worker that was to "convert" or "run" has failed. Raises HarnessError where that is no verdict."""
    in_matrix, kind, reason = bool(libraries.asked), failure.kind, failure.reason
    if in_matrix and (kind is FailureKind.USER or (step == "convert" and _versions_clash(failure, libraries))):
        ran = replace(untestable(cell, step, failure.raised or reason), log=failure.details)
    elif kind is FailureKind.USER:
        raise HarnessError(f"{case}, variant {cell.variant}: {reason}")
    elif kind is FailureKind.IMPORT and not in_matrix:
        raise HarnessError(f"{case}, variant {cell.variant}: {reason}. Install what it lacks.")
    elif kind is FailureKind.UNSUPPORTED:
        ran = skip(cell, SkipCause.ENGINE, reason)
    else:
        if kind is FailureKind.IMPORT:
            kind, reason = FailureKind.CRASH, f"the release installs, but {reason}"
        ending = Finding("", Verdict(kind), reason, kind=FaultKind.EXCEPTION)
        ran = Ran(Judged(cell=cell, findings=[ending]), log=failure.details)
    return replace(ran, judged=replace(ran.judged, converted=step != "convert"))


def _versions_clash(failure: Failure, libraries: Libraries) -> bool:
    """Whether an older release trips over another's interface. A new one that breaks is what a nightly is for."""
    installed, converting = base_environment().versions, libraries.converter.versions
    older = any(Version(converting[name]) < Version(Version(version).public) for name, version in installed.items())
    return failure.kind is FailureKind.UNSUPPORTED or (older and failure.exception in _INTERFACE_ERRORS)
