"""Holds each variant's backend to the protocol. Whether its numbers are right is a run's question."""

from dataclasses import dataclass, field

from harness.case.case import Case
from harness.cluster.pool import Pool
from harness.runner.cells import CaseRun, Libraries
from harness.runner.options import Settings
from harness.runner.plan import CellKey, Planned, cells_of
from harness.runner.prepare import prepare
from harness.support.errors import HarnessError
from harness.wire.jobs import CheckConformance
from harness.wire.messages import FailureKind


@dataclass(frozen=True)
class Conformance:
    cell: CellKey
    rules: dict[str, str] = field(default_factory=dict)  # each with how it is broken, if it is
    skip: str = ""


async def conformance(case: Case, pool: Pool, settings: Settings) -> list[Conformance]:
    prepared = await prepare(case, cells_of(case, settings, 1), pool, settings)
    await prepared.recorded()
    run = CaseRun(prepared, pool, settings, Libraries())
    return [await _of_cell(planned, run, pool) for planned in prepared.plan]


async def _of_cell(planned: Planned, run: CaseRun, pool: Pool) -> Conformance:
    if planned.skip:
        return Conformance(planned.cell, skip=planned.skip)
    variant = run.case.variants[planned.cell.variant]
    artifact = await run.artifact(variant)
    if artifact.failure:
        return Conformance(planned.cell, skip=artifact.failure.reason)
    job = CheckConformance(loading=run.loading(planned.cell, variant, artifact.path))
    async with pool.run(run.task(job, planned, variant)) as outcome:
        if not (failure := outcome.failure):
            return Conformance(planned.cell, outcome.values[0])
    if failure.kind in (FailureKind.USER, FailureKind.IMPORT):
        raise HarnessError(f"{run.case.name}, variant {planned.cell.variant}: {failure.reason}")
    if failure.kind is FailureKind.UNSUPPORTED:
        return Conformance(planned.cell, skip=failure.reason)
    return Conformance(planned.cell, {"It loads": failure.reason})
