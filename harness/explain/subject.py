"""The cell that is to be explained, and the outcome of one hypothesis."""

import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from harness.artifact import Artifact
from harness.case.schema import Variant
from harness.cluster.task import Task
from harness.compare.expectation import Expectation, NoExpectation
from harness.compare.logits import compare_logits, expected_sketches
from harness.core.failures import StepFailed
from harness.core.finding import Verdict
from harness.core.instance import Observed
from harness.core.roundings import Rounding
from harness.core.step import Job
from harness.core.trace import Trace, load_trace
from harness.explain.observations import Tried
from harness.golden.golden import Golden
from harness.golden.sketch import Sketch
from harness.instances.backend.driver import asking, loading
from harness.instances.backend.instance import Loading
from harness.instances.server.expectations import with_own_weights
from harness.report.exhibits import LayerPlot
from harness.report.model import CellResult
from harness.runner.cell_run import CellRun
from harness.runner.cells import CaseRun
from harness.sources.environments import with_torch
from harness.sources.targets import Target

T = TypeVar("T")

# Under a wide limit, a wrong guess can land inside it too. A cause has to remove most of the error.
CLEAR_GAIN = 3


class Untested(Exception):
    """The hypothesis could be neither confirmed nor ruled out."""


@dataclass(frozen=True)
class Cause:
    text: str
    before: float | None  # the error, in nats unless the text says otherwise
    after: float | None  # with the cause taken away; none where that cannot be done
    without: str  # how it was taken away
    advice: str = ""  # a suggestion, which was not tried
    is_a_clue: bool = False  # it says when the fault shows, and not what it is
    plot: LayerPlot | None = None

    @property
    def line(self) -> str:
        after = "" if self.after is None else f", and {_figure(self.after)} {self.without}"
        effect = "" if self.before is None else f" The error is {_figure(self.before)}{after}."
        return f"{'Clue' if self.is_a_clue else 'Cause'}: {self.text}{effect}"


Test = Callable[[], Awaitable[Cause | None]]  # None where the hypothesis is ruled out. It may raise `Untested`.


def _figure(error: float) -> str:
    return f"{error:.2g}" if math.isfinite(error) else "not finite"


@dataclass(frozen=True)
class Subject:
    cell: CellResult
    run: CellRun
    trace: Trace  # rank 0's
    expectation: Expectation  # which the cell was judged by
    # What hypotheses are tested against. Where the reference can be given the artifact's rounded weights, its golden
    # is that reference's output, and their rounding is no part of any error.
    baseline: Expectation

    @property
    def artifact(self) -> Artifact:
        return self.run.artifact

    @property
    def target(self) -> Target:
        return self.run.driver.target

    @property
    def variant(self) -> Variant:
        return self.target.variant

    @property
    def golden(self) -> Golden:
        return self.baseline.golden

    @property
    def rounding(self) -> Rounding | None:
        """What makes the reference give `golden`."""
        same_weights = self.expectation.same_weights
        return same_weights.rounding if same_weights and self.baseline is not self.expectation else None

    @cached_property
    def errors(self) -> dict[str, float]:
        """The largest error of each probe that gave logits."""
        return {name: self.error_in(run.sketches) for name, run in self.trace.probes.items() if run.sketches}

    @property
    def largest_error(self) -> float:
        return max(self.errors.values(), default=np.inf)

    @cached_property
    def wrong(self) -> list[str]:
        """The probes whose numbers are outside the limit, on rank 0."""
        return [name for name in self.errors if not self.fits(self.trace.probes[name].sketches)]

    @property
    def sketches(self) -> dict[str, Sketch]:
        if not self.wrong or not np.isfinite(self.errors[self.wrong[0]]):
            raise Untested("no probe has finite numbers that are wrong")
        return self.trace.probes[self.wrong[0]].sketches

    def mode_of(self, probe: str) -> str:
        """The way in which a teacher-forced probe asked for its logits."""
        mode, modes = probe.rpartition("-")[2], self.trace.loaded.modes
        return mode if mode in modes else modes[0]

    def some_sketches(self, count: int = 4) -> dict[str, Sketch]:
        """Those of the first failing probe that are furthest off, for an experiment to be run on."""
        sketches = {name: x for name, x in self.sketches.items() if self.golden[name].kind in ("logits", "states")}
        if not sketches or next(iter(sketches.values())).forced_only:
            raise Untested("the engine gives no whole logits or hidden states for the inputs that fail")
        return dict(sorted(sketches.items(), key=lambda pair: -self.error_in(dict([pair])))[:count])

    def best_of(self, tried: Iterable[Tried], sketches: Mapping[str, Sketch]) -> tuple[str, float, float] | None:
        """The planted fault that gives these sketches, with the error before and after."""
        before, matches = self.error_in(sketches), []
        for each in tried:
            expected = {name: Sketch(each.sketches[name], sketches[name].top) for name in sketches}
            if (after := self.error_in(sketches, expected)) * CLEAR_GAIN < before and self.fits(sketches, expected):
                matches.append((each.fault, before, after))
        return min(matches, key=lambda match: match[2], default=None)

    def error_in(self, sketches: Mapping[str, Sketch], expected: Mapping[str, Sketch] | None = None) -> float:
        expected = expected or expected_sketches(self.golden, sketches)
        largest = np.max([np.abs(sketches[name].values - wanted.values).max() for name, wanted in expected.items()])
        return float(np.nan_to_num(largest, nan=np.inf, posinf=np.inf))

    def fits(self, sketches: Mapping[str, Sketch], expected: Mapping[str, Sketch] | None = None) -> bool:
        """Whether they keep to the limit, around the golden's sketches or around other ones."""
        baseline = replace(self.baseline, same_weights=None) if expected else self.baseline
        finding = compare_logits("", sketches, expected or expected_sketches(self.golden, sketches), baseline, str)
        return finding.used is not None and finding.used <= 1

    @property
    def sound_on_one_rank(self) -> bool:
        """Whether one rank is right, so that neither the config nor the artifact is the cause."""
        return any(probe.verdict is Verdict.TP_DRIFT and probe.subject in self.wrong for probe in self.cell.probes)

    @property
    def loading(self) -> Loading:
        return loading(self.run)

    def task(self, job: Job[T], *, ranks: int = 1) -> Task[T]:
        """Runs the job where the cell would run on that many ranks, with the reference's libraries imported."""
        return replace(self.run.task(job, ranks), memory_limit=None, preload=with_torch())

    async def values_of(self, task: Task[T]) -> list[T]:
        try:
            return await self.run.recorded.reference.steps.run_uncached(task)
        except StepFailed as error:
            raise Untested(str(error)) from error

    async def on_reference(self, job: Job[T]) -> T:
        reference = self.run.recorded.reference
        task = reference.task(job, "explaining", self.run.with_engine)
        (value,) = await self.values_of(await reference.with_weights(task, self.run.recorded.device))
        return value

    async def beside_the_reference(self, job: Job[T], *, ranks: int = 1) -> T:
        """The first rank's value, of a job that takes both the engine and the reference."""
        reference = await self.run.recorded.reference.files(self.run.recorded.device)
        return (await self.values_of(replace(self.task(job, ranks=ranks), reference=reference)))[0]

    async def rerun(self, *, ranks: int = 1, **changes: Any) -> Observed:
        """The cell again, with these changes to its `loading`."""
        observed = await self.run.observe(replace(await asking(self.run, ranks, **changes), memory_limit=None))
        if observed.failure:
            raise Untested(str(observed.failure.reason))
        return observed

    def faults_in(self, observed: Observed) -> list[str]:
        """The probes that fail in a rerun. Its files are not examined again."""
        evidence = replace(self.run, of_files=()).judge(observed, self.expectation)
        return [x.subject for x in evidence.findings if x.verdict.breaks_a_link]


async def subject_of(cell: CellResult, case_run: CaseRun) -> Subject:
    run, expectation = case_run.run_of(cell)
    if isinstance(expectation, NoExpectation):
        raise Untested(str(expectation.reason))
    baseline = await with_own_weights(run.recorded, expectation)
    return Subject(cell, run, load_trace(run.settings.report_dir / cell.trace), expectation, baseline)
