"""The cell that is to be explained, and the outcome of one hypothesis."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from harness.case.schema import Variant
from harness.compare.budget import Budget, budget_for
from harness.compare.logits import compare_logits, expected_sketches
from harness.report.model import CellResult
from harness.runner.cells import CaseRun
from harness.runner.plan import Cell, Planned
from harness.runner.pool import Pool
from harness.runner.task import HEAVY, Outcome, Task
from harness.trace.golden import Golden
from harness.trace.sketch import Sketch
from harness.trace.trace import Trace, load_trace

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


@dataclass(frozen=True)
class Subject:
    cell: CellResult
    run: CaseRun
    pool: Pool
    golden: Golden
    trace: Trace  # rank 0's
    path: Path  # what the backend loaded

    @property
    def variant(self) -> Variant:
        return self.run.case.variants[self.cell.variant]

    @cached_property
    def budget(self) -> Budget:
        return budget_for(self.golden, self.trace.loaded)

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

    def task(
        self,
        kind: str,
        *,
        ranks: int = 1,
        dtype: str = "",
        path: Path | None = None,
        decode: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> Task:
        """A job that loads the model as the cell did."""
        cell = Cell(self.cell.variant, dtype or self.cell.dtype, ranks)
        planned = next((x for x in self.run.prepared.plan if x.cell == cell), Planned(cell))
        variant = self.variant.model_copy(update={"decode": {**self.variant.decode, **(decode or {})}})
        task = self.run.task(planned, variant, path or self.path)
        preload = task.preload if kind == "cell" else HEAVY
        return replace(task, kind=kind, arguments=task.arguments | arguments, preload=preload, memory_limit=None)

    async def rerun(self, task: Task) -> list[Trace]:
        """One trace a rank."""
        async with self.pool.run(task) as outcome:
            values_of(outcome)
            return [load_trace(outcome.folder / str(rank) / "trace.safetensors") for rank in range(task.ranks)]


async def subject_of(cell: CellResult, run: CaseRun, pool: Pool) -> Subject:
    variant, reference = run.case.variants[cell.variant], run.prepared.reference
    if variant.converts:
        path = (await reference.conversion(variant, run.environments(variant)[0])).path
    else:
        path = Path(variant.path) if variant.path else await reference.folder()
    golden = await run.prepared.recorded()
    return Subject(cell, run, pool, golden, load_trace(run.settings.report_dir / cell.trace), path)


def values_of(outcome: Outcome) -> list[Any]:
    if outcome.failure:
        raise Untested(outcome.failure.reason)
    return outcome.values
