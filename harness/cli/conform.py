"""`harness conform`: holds each variant's backend to the protocol. Whether its numbers are right is for a run."""

from dataclasses import dataclass, field, replace

from harness.backends.client import BackendClient
from harness.case.case import Case, find_case
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.core.cell import Cell, Scope
from harness.core.failures import FailureKind, StepFailed
from harness.instances.backend.conformance import check_conformance
from harness.instances.backend.driver import loading
from harness.report.terminal import say, show_table
from harness.runner.cells import CaseRun
from harness.runner.plan import Planned
from harness.runner.prepare import prepare
from harness.runner.selection import cells_of, check_selection
from harness.sources.environments import Libraries
from harness.support.errors import FAILED, INCOMPLETE, PASSED, HarnessError


@dataclass(frozen=True)
class Conformance:
    cell: Cell
    rules: dict[str, str] = field(default_factory=dict)  # each with how it is broken, if it is
    skip: str = ""


def conform(name: str, settings: Settings, world: World | None) -> int:
    case = find_case(name)
    check_selection([case], settings)
    with Pool(world=world, max_memory=settings.max_memory) as pool:
        results = pool.wait(conformance(case, pool, settings))
    for result in results:
        say(f"\n{case.name}[{result.cell.id}]", "bold")
        if result.skip:
            say(f"  Not run: {result.skip}.")
        else:
            show_table(("rule", ""), [(rule, f"FAIL: {x}" if x else "kept") for rule, x in result.rules.items()])
    if any(problem for result in results for problem in result.rules.values()):
        return FAILED
    return PASSED if any(result.rules for result in results) else INCOMPLETE


async def conformance(case: Case, pool: Pool, settings: Settings) -> list[Conformance]:
    prepared = await prepare(case, cells_of(case, settings, 1), pool, settings)
    run = CaseRun(prepared, settings, Libraries())
    return [await _of_cell(planned, run) for planned in prepared.plan]


async def _of_cell(planned: Planned, run: CaseRun) -> Conformance:
    if planned.skip:
        return Conformance(planned.cell, skip=planned.skip)
    if BackendClient not in run.prepared.drivers[planned.cell.variant].offers:
        return Conformance(planned.cell, skip="it has no backend")
    try:
        opened = await run.open(replace(planned.cell, scope=Scope.WHOLE))
    except StepFailed as error:
        return Conformance(planned.cell, skip=str(error))
    try:
        task = opened.task(check_conformance(loading(opened), opened.recorded.files))
        return Conformance(planned.cell, (await run.prepared.reference.steps.run_uncached(task))[0])
    except StepFailed as error:
        failure = error.failure
    if failure.kind in (FailureKind.USER, FailureKind.IMPORT):
        raise HarnessError(f"{run.case.name}, variant {planned.cell.variant}: {failure.reason}")
    if failure.kind is FailureKind.UNSUPPORTED:
        return Conformance(planned.cell, skip=str(failure.reason))
    return Conformance(planned.cell, {"It loads": str(failure.reason)})
