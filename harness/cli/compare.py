"""`harness compare`."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from harness import registry
from harness.case.case import Case, find_case, names_a_model
from harness.case.options import CheckOptions, Settings
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.core.cell import Scope
from harness.core.failures import StepFailed
from harness.instances.backend.driver import loading
from harness.instances.backend.timing import time_requests
from harness.report.exhibits import Cost
from harness.report.model import CellResult
from harness.report.scores import scores_of
from harness.report.terminal import Display, show_report
from harness.runner.cells import CaseRun
from harness.runner.check import case_with, variant_for_check
from harness.runner.driver import driver_of
from harness.runner.run import Run
from harness.support.dtypes import AS_SERVED
from harness.support.errors import HarnessError
from harness.support.spelling import sentence

_USUAL = ("float32", "int8")


def compare(
    asked: CheckOptions, artifacts: Sequence[str], settings: Settings, world: World | None, *, verbose: bool
) -> int:
    is_case = not artifacts and not names_a_model(asked.reference)
    if is_case and asked != CheckOptions(reference=asked.reference):
        raise HarnessError("A case file has its own inputs, limits and revision. Set them there, or name a model.")
    with Pool(settings.ranks, world, settings.max_memory) as pool, Display() as display:
        case = find_case(asked.reference) if is_case else _case(asked, artifacts, pool, settings)
        running = Run(pool, replace(settings, saves_time=False), display)
        report = running.run_cases([case])
        if report.finished:
            for cell in report.cells:
                if is_case or settings.dtypes or _is_as_shipped(cell, case):
                    cell.cost = pool.wait(_cost_of(cell, running.case_runs[0]))
            unjudged = [cell.variant_and_dtype for cell in report.cells if not cell.ran and not cell.is_impossible]
            reasons = [f"{', '.join(dict.fromkeys(unjudged))} could not be judged."] if unjudged else []
            report = running.finish(ranks=settings.ranks or len(pool.cluster.resources), incomplete=reasons)
    show_report(report, verbose=verbose, folder=settings.report_dir)
    return report.exit_status


def _is_as_shipped(cell: CellResult, case: Case) -> bool:
    """A quantized artifact also has a float32 cell, which only sharpens its verdict."""
    return driver_of(case.variants[cell.variant]).dtypes[-1] in (cell.dtype, AS_SERVED)


def _case(asked: CheckOptions, artifacts: Sequence[str], pool: Pool, settings: Settings) -> Case:
    variants: dict[str, dict[str, Any]] = {}
    targets = list(dict.fromkeys(map(asked.of, artifacts)))
    paths = [target.converted for target in targets if target.converted]
    for target in targets:
        name = target.target.partition("://")[2]
        if path := target.converted:
            short = path.resolve().name if path.name in ("", "..") else path.name
            name = str(path) if sum(other.name == path.name for other in paths) > 1 else short
            target = replace(target, weights=None, served_model=None) if len(paths) < len(targets) else target
        variants[name.replace(",", " ").strip()] = variant_for_check(target, pool, settings)
    for dtype in () if artifacts else settings.dtypes or _USUAL:
        converter = registry.for_check(asked.engine, None).converter
        stored = converter.storing(dtype) if converter else {}
        variants[dtype] = variant_for_check(asked, pool, settings) | {"dtypes": [dtype], "convert": stored}
    command = ("compare", asked.reference, *(target.target for target in targets), *list(asked.arguments())[1:])
    return replace(case_with(asked, variants), command=command)


async def _cost_of(cell: CellResult, case_run: CaseRun) -> Cost:
    """Times the cell. Await one at a time, so that nothing else runs meanwhile."""
    if cell.speed:  # its probes have timed it
        return replace(cell.speed, scores=scores_of(cell, "decoder"))
    if not cell.trace or (run := case_run.run_of(cell)[0]).cell.scope is not Scope.WHOLE:
        return Cost()
    disk = sum(file.stat().st_size for file in run.artifact.files() if file.is_file())
    cost = Cost(disk_bytes=disk, scores=scores_of(cell, run.recorded.golden.facts.task))
    task = run.task(time_requests(loading(run), run.recorded.files))
    try:
        # Two rows have to be timed on the same number of threads.
        timings = await run.recorded.reference.steps.run_uncached(replace(task, keeps_threads=True))
    except StepFailed as error:
        cell.notes.append(sentence(f"It could not be timed: {error}"))
        return cost
    return replace(
        cost,
        peak_bytes=sum(each.peak_bytes for each in timings),
        tokens_per_second=timings[0].tokens / sum(timings[0].seconds),
        latency=statistics.median(timings[0].seconds),
    )
