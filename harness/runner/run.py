"""One run of some cases, from their plans to the report. Every way in goes through it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from typing import TypeVar

from harness.case.case import Case
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.core.cell import Cell
from harness.core.finding import SkipCause
from harness.report.model import CellResult, Report
from harness.report.sharing import ReportFolder
from harness.report.status import exit_status, not_sharded, with_exit_status
from harness.report.superseding import UNFINISHED
from harness.report.terminal import Display
from harness.runner.cells import CaseRun
from harness.runner.endings import skip
from harness.runner.estimate import estimate
from harness.runner.plan import Planned
from harness.runner.prepare import Prepared, prepare, targets_of
from harness.runner.selection import cells_of, check_selection, choose_device
from harness.sources.environments import Libraries
from harness.support.errors import HarnessError
from harness.support.spelling import duration, size

T = TypeVar("T")

_NOT_RUN = "the run ended before this cell had its verdict"


class Run:
    """Keeps `report.json` true at every moment: a cell is a skip until its verdict is in."""

    def __init__(self, pool: Pool, settings: Settings, display: Display | None = None) -> None:
        self.pool, self.settings, self._display = pool, settings, display
        self.report = Report(finished=False, incomplete=[UNFINISHED])
        self.resumable: dict[str, CellResult] = {}  # results to keep, by their identity
        self._folder = ReportFolder(settings.report_dir)
        self.own_reasons: list[str] = []  # why it is incomplete, beyond what its cells show
        self.case_runs: list[CaseRun] = []
        self._rows: list[slice] = []  # of each one's cells in the report
        if display:
            pool.on_change = display.running

    def run_cases(self, cases: list[Case]) -> Report:
        check_selection(cases, self.settings)
        prepared = prepare_all(cases, self.pool, self.settings)
        with self.guarded():
            tasks = [task for each in prepared for task in self.start(each).values()]
            self.save()
            self.pool.wait(all_of(tasks))
        return self.finish(ranks=self.settings.ranks or len(self.pool.cluster.resources))

    def start(
        self,
        prepared: Prepared,
        libraries: Libraries | None = None,
        *,
        plan: list[Planned] | None = None,
        settings: Settings | None = None,
    ) -> dict[Cell, asyncio.Task[CellResult]]:
        run = CaseRun(prepared, settings or self.settings, libraries or Libraries(), self.case_runs)
        plan, cells = plan or prepared.plan, self.report.cells
        rows = {planned.cell: row for row, planned in enumerate(plan, len(cells))}
        self.case_runs.append(run)
        self._rows.append(slice(len(cells), len(cells) + len(plan)))
        cells += [run.results.unjudged(skip(cell, SkipCause.UNFINISHED, _NOT_RUN)) for cell in rows]
        for note in prepared.notes:
            self.note(note)
        if self._display:
            self._display.expect(len(cells))
        if self._display and prepared.shape and prepared.shape.is_large and not (prepared.golden or run.case.static):
            total = estimate(run.case, prepared.shape, plan, targets_of(prepared.drivers), self.pool.cluster)
            expected = f"about {duration(total.seconds)} on this CPU, and {size(total.memory)} of memory"
            self._display.note(f"{prepared.reference.label}: a first run takes {expected}.")

        def keep(key: Cell, result: CellResult) -> None:
            cells[rows[key]] = result
            if result.identity not in self.resumable:
                self.save()
            if self._display:
                self._display.result(result)

        return run.start(plan, keep, self.resumable)

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)
            if self._display:
                self._display.note(text)

    def save(self) -> None:
        # What an interrupted run had reached stays on disk until this one reaches it again.
        reached = {cell.identity for cell in self.report.cells}
        waiting = [cell for identity, cell in self.resumable.items() if identity not in reached]
        kept = {(cell.place, cell.libraries): cell for cell in waiting}
        cells = [kept.get((cell.place, cell.libraries), cell) if not cell.ran else cell for cell in self.report.cells]
        self.report.exit_status = exit_status(self.report.cells, incomplete=self.report.incomplete)
        self._folder.save(self.report.model_copy(update={"cells": cells}), final=False)

    def publish(self) -> None:
        self._folder.save(with_exit_status(self.report), final=True)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Ctrl-C ends the block and keeps the results; an error is written into the report, and raised."""
        try:
            with contextlib.suppress(KeyboardInterrupt):
                yield
        except HarnessError as error:
            if self.report.cells:
                self.report.errors, self.report.incomplete = [str(error)], []
                self.publish()
            raise
        finally:
            self.pool.cancel()

    def finish(self, *, ranks: int = 1, incomplete: Sequence[str] = ()) -> Report:
        """`ranks` were asked for, so some cell has to be sharded."""
        report, reasons = self.report, list(incomplete)
        report.finished = all(cell.skip_cause is not SkipCause.UNFINISHED for cell in report.cells)
        for run, rows in zip(self.case_runs, self._rows, strict=True):
            if run.prepared.fell_back:
                reasons.append(f"only the miniature of {run.case.name} ran. Pass --miniature if that is enough.")
            reasons += self._unused_gpus(run, report.cells[rows])
        self.own_reasons = reasons
        unsharded = not_sharded(report.cells, ranks, self.settings.parallel) if report.finished else ()
        report.incomplete = [*reasons, *unsharded]
        self.publish()
        return report

    def _unused_gpus(self, run: CaseRun, cells: Sequence[CellResult]) -> Iterable[str]:
        gpus = len(self.pool.cluster.gpus)
        for name in dict.fromkeys(cell.variant for cell in cells):
            sharded = [cell for cell in cells if cell.variant == name and 1 < cell.ranks <= gpus]
            wanted = any(not cell.is_impossible for cell in sharded) if sharded else run.settings.ranks is None
            possible = run.prepared.device == "cuda" and gpus > 1 and run.case.variants[name].kinds
            if possible and wanted and not any(cell.ran and cell.device == "cuda" for cell in sharded):
                why = "See its skips." if sharded else f"Pass --ranks {gpus}."
                yield f"the variant {name} of {run.case.name} was not sharded, though there are {gpus} GPUs. {why}"


def selected_cells(cases: list[Case], pool: Pool, settings: Settings) -> list[tuple[Case, Cell]]:
    return [(x, cell) for x in cases for cell in cells_of(x, settings, settings.ranks or len(pool.cluster.resources))]


def prepare_all(
    cases: list[Case], pool: Pool, settings: Settings, beside: Sequence[tuple[Case, Cell]] = ()
) -> list[Prepared]:
    """`beside` has the run's other cells, which bear on its choice of a device."""
    selected = selected_cells(cases, pool, settings)
    device = choose_device(settings, pool.cluster, [*selected, *beside])
    chosen = [(case, cells) for case in cases if (cells := [cell for each, cell in selected if each is case])]
    try:
        return pool.wait(all_of(prepare(case, cells, pool, settings, device) for case, cells in chosen))
    except BaseException:
        pool.cancel()
        raise


async def all_of(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """`gather` needs the running loop, which only a coroutine has."""
    return await asyncio.gather(*awaitables)
