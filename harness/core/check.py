"""A check: one question about a model, with what it records of the reference, asks of the target, and finds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from harness.core.finding import RECORD_AGAIN, Finding, Link, Probe, Sharpness, SkipCause, not_examined, out_of_scope
from harness.core.inputs import Inputs
from harness.core.instance import Instance, InstanceFailed, Observed, Opener
from harness.core.parallel import Parallel
from harness.core.step import PROBE, Context, step
from harness.core.trace import ProbeRun, Trace
from harness.golden.golden import Golden, GoldenFiles
from harness.golden.parts import Part
from harness.protocol import Loaded
from harness.support.messages import Phrase

if TYPE_CHECKING:
    from harness.compare.expectation import Expectation, NoExpectation
    from harness.reference.recorder import Recorder
    from harness.sources.recorded import Files

T = TypeVar("T")

_SWITCHED_OFF = "the variant's `skip` switches that off"

# A probe, and the function that asks it. That returns a `ProbeRun`, or else the probe's answer itself.
Question = tuple[Probe[Any], Callable[[], object]]


class UnverifiedWeights:
    """Stands among a cell's capabilities where nothing has checked its weights, so that its limit needs controls."""


@dataclass(frozen=True)
class Sizes:
    """How far a cell's output is from the reference's, under the keys of the default limits on quality."""

    by_key: Mapping[str, float]


@dataclass(frozen=True)
class LongestInput:
    tokens: int


@dataclass(frozen=True)
class OneRank:
    """The cell of the same variant and precision on one rank."""

    trace: Trace
    is_sound: bool


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that a cell is judged on. Where no model was run, it has no traces."""

    golden: Golden
    expectation: "Expectation | NoExpectation"
    inputs: Inputs
    offers: frozenset[type] = frozenset()  # the capabilities of the instance
    traces: Sequence[Trace] = ()  # one for each rank that was asked
    ranks: Sequence[Loaded] = ()  # what each rank holds
    parallel: Parallel | None = None  # how the model was to be split over them
    one_rank: OneRank | None = None
    limits: Mapping[str, float] = field(default_factory=dict)  # the user's, on quality
    skip: Sequence[str] = ()  # the probes that the variant switches off
    missing: Mapping[str, Phrase] = field(default_factory=dict)  # why the golden lacks a part, by the part's name
    # What the checks of files and the instance have observed, and what earlier checks have found or measured.
    details: Sequence[object] = ()

    def get(self, kind: type[T]) -> T | None:
        return next((each for each in self.details if isinstance(each, kind)), None)

    def run(self, probe: Probe[Any]) -> ProbeRun:
        """The first rank's run of a probe. It is empty where the probe was not asked."""
        return self.traces[0].probes.get(probe.name, ProbeRun())

    def answer(self, probe: Probe[T]) -> T | None:
        answer: T | None = self.run(probe).answer
        return answer

    @property
    def findings(self) -> list[Finding]:
        return [each for each in self.details if isinstance(each, Finding)]


@dataclass(frozen=True)
class Check:
    """A check has no state. Its module has to import without a model library, and without pydantic."""

    probes: ClassVar[Sequence[Probe[Any]]] = ()  # those that its findings are about
    link: ClassVar[Link | None] = None  # by default, the link that the cell tests
    needs: ClassVar[Sequence[type]] = ()  # capabilities; it is left out on an instance that lacks one
    part: ClassVar[Part[Any] | None] = None
    needs_its_part: ClassVar[bool] = True  # false for a check that does what it can without it

    def lacks_its_part(self, golden: Golden) -> bool:
        """Whether it cannot run on this golden. Its probes are then skipped, with the reason."""
        return bool(self.part and self.needs_its_part and self.part.name not in golden.parts)

    def record(self, reference: "Recorder") -> object:
        """Returns its part of the golden. It runs in a worker that has the reference."""
        raise NotImplementedError

    def judge(self, evidence: Evidence) -> Iterable[object]:
        """Gives findings, and any measurements for the report and for later checks. It is a pure function."""
        raise NotImplementedError


class ModelCheck(Check):
    """A check of a running model."""

    def ask(self, instance: Instance, golden: Golden) -> Iterable[Question]:
        """Lists its questions. They are then asked in turn, on every rank."""
        return ()

    async def follow_up(self, files: "Files", evidence: Evidence) -> object:
        """For answers that only a step can examine. As `FileCheck.ask`. The evidence has the findings so far."""
        return None


class FileCheck(Check):
    """A check of a variant's files. It is asked once for all of the variant's cells."""

    async def ask(self, files: "Files") -> object:
        """Returns an observation of its own type, for `Evidence.get`. It runs in the coordinator, and starts steps."""
        raise NotImplementedError


@step
def ask(
    context: Context,
    opener: Opener,
    files: GoldenFiles,
    checks: Sequence[ModelCheck],
    *,
    only_sample: bool = False,
    skip: Sequence[str] = (),
) -> Observed:
    """Opens the instance, and asks it the questions of each check whose needs it meets."""
    golden = files.load()
    try:
        with opener.open(context, golden) as instance:
            applying = [check for check in checks if all(instance.find(x) is not None for x in check.needs)]
            applying = [check for check in applying if not check.lacks_its_part(golden)]
            questions = [question for check in applying for question in check.ask(instance, golden)]
            questions = [question for question in questions if question[0].sees_every_token or not only_sample]
            for count, (probe, question) in enumerate(questions, 1):
                assert probe.name not in instance.runs, f"two checks ask a probe called {probe.name!r}"
                context.progress(PROBE + probe.name)
                if probe.name in skip:
                    instance.runs[probe.name] = ProbeRun(skipped=_SWITCHED_OFF)
                    continue
                instance.runs[probe.name] = instance.run(probe, partial(_as_run, question))
                context.share_done(count / len(questions))
            return instance.observed()
    except InstanceFailed as failure:
        return failure.observed


def _as_run(question: Callable[[], object]) -> ProbeRun:
    return answer if isinstance(answer := question(), ProbeRun) else ProbeRun(answer=answer)


def judge(checks: Sequence[Check], evidence: Evidence) -> Evidence:
    """Has each check that was asked judge in turn. Returns the evidence with all that they gave among its details."""
    sharpness = evidence.expectation.sharpness
    if evidence.traces:
        evidence = replace(evidence, details=[*evidence.details, *evidence.expectation.findings])
    for check in checks:
        if isinstance(check, FileCheck) or (evidence.traces and set(check.needs) <= evidence.offers):
            lacks, tested = check.lacks_its_part(evidence.golden), evidence.expectation.link
            found = _without_its_part(check, evidence) if lacks else check.judge(evidence)
            found = [_unless_switched_off(x, evidence) if isinstance(x, Finding) else x for x in found]
            given = [_completed(x, check, tested, sharpness) if isinstance(x, Finding) else x for x in found]
            evidence = replace(evidence, details=[*evidence.details, *given])
    return evidence


def _unless_switched_off(finding: Finding, evidence: Evidence) -> Finding:
    return out_of_scope(finding.subject, _SWITCHED_OFF) if finding.subject in evidence.skip else finding


def _without_its_part(check: Check, evidence: Evidence) -> list[Finding]:
    assert check.part
    if not check.part.applies(evidence.golden, evidence.inputs):
        return []
    why = evidence.missing.get(check.part.name, f"the golden has no part {check.part.name!r}")
    gaps = [not_examined(probe.name, why, advice=RECORD_AGAIN) for probe in check.probes]
    return [replace(gap, skip_cause=SkipCause.MACHINE) for gap in gaps]


def _completed(finding: Finding, check: Check, tested: Link, sharpness: Sharpness | None) -> Finding:
    """Fills in the finding's probe, its link and its sharpness."""
    probe = None if finding.checked_by else next((x for x in check.probes if x.name == finding.subject), None)
    is_an_item = finding.checked_by or finding.skip_cause
    assert probe or is_an_item or not finding.subject, f"{type(check).__name__} declares no probe {finding.subject!r}"
    sharpness = finding.sharpness or (None if finding.used is None else sharpness)
    return replace(finding, probe=probe, link=finding.link or check.link or tested, sharpness=sharpness)
