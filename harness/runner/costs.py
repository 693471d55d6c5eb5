"""What a cell costs to run and to keep, for `harness compare`."""

import statistics

from harness.report.model import CellResult, Cost
from harness.report.scores import scores_of
from harness.runner.cells import CaseRun
from harness.runner.plan import CellKey
from harness.wire.jobs import TimeRequests


async def cost_of(cell: CellResult, run: CaseRun) -> Cost:
    """Await one at a time, so that nothing else runs beside the timing."""
    if not cell.trace:
        return Cost()
    key, variant = CellKey(cell.variant, cell.dtype, cell.ranks), run.case.variants[cell.variant]
    golden, path = await run.prepared.recorded(), (await run.artifact(variant)).path
    disk = sum(file.stat().st_size for file in variant.engine.files(path) if file.is_file())
    cost = Cost(disk_bytes=disk, scores=scores_of(cell, golden.facts.task))
    planned = next(planned for planned in run.prepared.plan if planned.cell == key)
    async with run.prepared.reference.pool.run(
        run.task(TimeRequests(loading=run.loading(key, variant, path)), planned, variant)
    ) as outcome:
        if outcome.failure:
            cell.notes.append(f"It could not be timed: {outcome.failure.reason.rstrip('.')}.")
            return cost
        timing = outcome.values[0]
        cost.peak_bytes = sum(each.peak_bytes for each in outcome.values)
    cost.tokens_per_second, cost.latency = timing.tokens / sum(timing.seconds), statistics.median(timing.seconds)
    return cost
