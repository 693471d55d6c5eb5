"""The cell that is to be explained, and the outcome of one hypothesis."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from harness.case.schema import Variant
from harness.cluster.pool import Pool
from harness.cluster.task import Outcome, Task
from harness.compare.limit import Budget, budget_for
from harness.compare.logits import compare_logits, expected_sketches
from harness.compare.verdict import Verdict
from harness.engine import RUNTIME
from harness.report.model import CellResult
from harness.runner.cells import CaseRun
from harness.runner.environments import with_torch
from harness.runner.plan import CellKey, Planned
from harness.trace.golden import Golden
from harness.trace.sketch import Sketch
from harness.trace.trace import Trace, load_trace
from harness.wire.jobs import Loading, Rounding, RunProbes
from harness.wire.messages import Job

T = TypeVar("T")

# Under a coarse budget, a wrong guess can land inside it too. A cause has to remove most of the error.
CLEAR_GAIN = 3


class Untested(Exception):
    """The hypothesis could be neither confirmed nor ruled out."""


@dataclass(frozen=True)
class Cause:
    text: str
    before: float  # the largest error, in nats unless the text says otherwise
    after: float | None  # with the cause taken away; none where that cannot be done
    without: str  # how it was taken away
    advice: str = ""


@dataclass(frozen=True)
class Subject:
    cell: CellResult
    run: CaseRun
    pool: Pool
    golden: Golden
    trace: Trace  # rank 0's
    path: Path  # what the backend loaded
    judged_by: Golden  # as the cell was
    # Where the artifact's weights are rounded. `golden` is then that of the reference with the same weights.
    rounding: Rounding | None = None

    @property
    def variant(self) -> Variant:
        return self.run.case.variants[self.cell.variant]

    @cached_property
    def budget(self) -> Budget:
        budget = budget_for(self.golden, self.trace.loaded)
        return budget.sharpest() if self.rounding else budget

    @cached_property
    def errors(self) -> dict[str, float]:
        """Of each probe that gave logits."""
        return {name: self.error_in(run.sketches) for name, run in self.trace.probes.items() if run.sketches}

    @property
    def largest_error(self) -> float:
        return max(self.errors.values(), default=np.inf)

    @cached_property
    def wrong(self) -> list[str]:
        """The probes whose numbers are outside the budget, on rank 0."""
        return [name for name in self.errors if not self.fits(self.trace.probes[name].sketches, self.budget)]

    @property
    def sketches(self) -> dict[str, Sketch]:
        if not self.wrong or not np.isfinite(self.errors[self.wrong[0]]):
            raise Untested("no probe has finite numbers that are wrong")
        return self.trace.probes[self.wrong[0]].sketches

    def error_in(self, sketches: Mapping[str, Sketch], expected: Mapping[str, Sketch] | None = None) -> float:
        expected = expected or expected_sketches(self.golden, sketches)
        largest = np.max([np.abs(sketches[name].values - wanted.values).max() for name, wanted in expected.items()])
        return float(np.nan_to_num(largest, nan=np.inf, posinf=np.inf))

    def fits(
        self, sketches: Mapping[str, Sketch], budget: Budget, expected: Mapping[str, Sketch] | None = None
    ) -> bool:
        finding = compare_logits("", sketches, expected or expected_sketches(self.golden, sketches), budget, str)
        return finding.used is not None and finding.used <= 1

    @property
    def sound_on_one_rank(self) -> bool:
        """Then neither the config nor the artifact is the cause."""
        return any(probe.verdict is Verdict.TP_DRIFT and probe.probe in self.wrong for probe in self.cell.probes)

    @property
    def loading(self) -> Loading:
        """As the cell loaded its model."""
        return self.run.loading(CellKey(self.cell.variant, self.cell.dtype, self.cell.ranks), self.variant, self.path)

    def task(self, job: Job[T], *, ranks: int = 1) -> Task[T]:
        """Runs the job where the cell would run on that many ranks."""
        cell = CellKey(self.cell.variant, self.cell.dtype, ranks)
        planned = next((x for x in self.run.prepared.plan if x.cell == cell), Planned(cell))
        task = replace(self.run.task(job, planned, self.variant), memory_limit=None)
        return task if isinstance(job, RunProbes) else replace(task, preload=with_torch())

    async def rerun(self, *, ranks: int = 1, **changes: Any) -> list[Trace]:
        """The cell again, with these changes to its `loading`. One trace a rank."""
        async with self.pool.run(
            self.task(RunProbes(loading=replace(self.loading, **changes)), ranks=ranks)
        ) as outcome:
            values_of(outcome)
            return [load_trace(outcome.folder / str(rank) / "trace.safetensors") for rank in range(ranks)]


async def subject_of(cell: CellResult, run: CaseRun, pool: Pool) -> Subject:
    variant, golden = run.case.variants[cell.variant], await run.prepared.recorded()
    path, trace = (await run.artifact(variant)).path, load_trace(run.settings.report_dir / cell.trace)
    found = await run.artifacts.inspect(variant, path, golden, run.environment(variant, RUNTIME))
    expected = await run.artifacts.expect(golden, variant, trace.loaded, found)
    if expected.unjudged:
        raise Untested(expected.unjudged)
    if not expected.rounding or not (rounded := await run.artifacts.rounded.get(golden, expected.rounding)):
        return Subject(cell, run, pool, expected.golden, trace, path, expected.golden)
    pairs = zip(golden.entries, rounded.differences, strict=True)
    entries = [replace(entry, sketch=Sketch(entry.sketch.values + moved, entry.sketch.top)) for entry, moved in pairs]
    return Subject(
        cell, run, pool, replace(expected.golden, entries=entries), trace, path, expected.golden, expected.rounding
    )


def values_of(outcome: Outcome[T]) -> list[T]:
    if outcome.failure:
        raise Untested(outcome.failure.reason)
    return outcome.values
