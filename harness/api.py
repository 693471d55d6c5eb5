"""What the commands and the pytest plugin do. Not public: its names may change."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from harness.case.case import Case, build_case
from harness.compare.verdict import Verdict
from harness.errors import HarnessError
from harness.folder import read_folder
from harness.report.blame import blame
from harness.report.model import WRONG_CALL, CellResult, Report, drop_other_traces, save_report
from harness.report.terminal import Display
from harness.runner.cells import CaseRun, Libraries
from harness.runner.plan import Cell, cells_of, check_selection
from harness.runner.pool import Pool
from harness.runner.prepare import Prepared, prepare
from harness.runner.settings import Settings

T = TypeVar("T")

_NOT_RUN = "the run ended before this cell had its verdict"


class Run:
    """Keeps `report.json` true at every moment: a cell is a skip until its verdict is in."""

    def __init__(self, pool: Pool, settings: Settings, display: Display | None = None) -> None:
        self.pool, self.settings, self._display = pool, settings, display
        self.report = Report(incomplete=["the run did not finish"])
        self._rows: dict[tuple[int, Cell], int] = {}
        self._runs: list[CaseRun] = []
        if display:
            pool.on_change = display.running

    def start(self, prepared: Prepared, libraries: Libraries | None = None) -> dict[Cell, asyncio.Task[CellResult]]:
        run, number = CaseRun(prepared, self.pool, self.settings, libraries or Libraries()), len(self._runs)
        self._runs.append(run)
        for planned in prepared.plan:
            self._rows[number, planned.cell] = len(self.report.cells)
            self.report.cells.append(run.blank(planned.cell, Verdict.SKIP, _NOT_RUN))
        for note in prepared.notes:
            if note not in self.report.notes:
                self.report.notes.append(note)
                if self._display:
                    self._display.note(note)
        if self._display:
            self._display.expect(len(self.report.cells))
        return run.start(lambda result: self._keep(number, result))

    def save(self) -> None:
        self.report.exit_status = self.report.status()
        save_report(self.report, self.settings.report_dir)

    def finish(self, *, named: bool) -> Report:
        """`named`: the cases were asked for by name, so a miniature is not what was asked for."""
        cells, reasons = self.report.cells, []
        if any(cell.reason == _NOT_RUN for cell in cells):
            reasons.append("the run was interrupted.")
        elif not any(cell.ran for cell in cells):
            reasons.append("no cell ran.")
        if self.settings.strict and (count := sum(not cell.ran and not cell.impossible for cell in cells)):
            reasons.append(f"--strict allows no skip, and there were {count}.")
        for number, run in enumerate(self._runs):
            if run.prepared.fell_back and (named or self.settings.strict):
                reasons.append(f"only the miniature of {run.case.name} ran. Pass --miniature if that is enough.")
            reasons += self._unused_gpus(run, self._cells_of(number))
        self.report.incomplete = list(dict.fromkeys(reasons))
        self.save()
        drop_other_traces(self.report, self.settings.report_dir)
        return self.report

    def _cells_of(self, number: int) -> list[CellResult]:
        return [self.report.cells[row] for (run, _), row in self._rows.items() if run == number]

    def _keep(self, number: int, result: CellResult) -> None:
        self.report.cells[self._rows[number, Cell(result.variant, result.dtype, result.ranks)]] = result
        blame(self._cells_of(number))
        self.save()
        if self._display:
            self._display.result(result)

    def _unused_gpus(self, run: CaseRun, cells: Sequence[CellResult]) -> Iterable[str]:
        gpus = len(self.pool.cluster.gpus)
        for name in dict.fromkeys(cell.variant for cell in cells):
            sharded = [cell for cell in cells if cell.variant == name and 1 < cell.ranks <= gpus]
            wanted = any(not cell.impossible for cell in sharded) if sharded else self.settings.ranks is None
            possible = run.prepared.device == "cuda" and gpus > 1 and run.case.variants[name].tensor_parallel
            if possible and wanted and not any(cell.ran and cell.device == "cuda" for cell in sharded):
                why = "See its skips." if sharded else f"Pass --ranks {gpus}."
                yield f"the variant {name} of {run.case.name} was not sharded, though there are {gpus} GPUs. {why}"


def run_cases(
    cases: list[Case], pool: Pool, settings: Settings, *, named: bool = True, display: Display | None = None
) -> Report:
    check_selection(cases, settings)
    run = Run(pool, settings, display)
    try:
        prepared = prepare_all(cases, pool, settings)
        tasks = [task for each in prepared for task in run.start(each).values()]
        run.save()
        with contextlib.suppress(KeyboardInterrupt):
            pool.wait(all_of(tasks))
    except HarnessError as error:
        if run.report.cells:
            run.report.incomplete, run.report.exit_status = [str(error)], WRONG_CALL
            save_report(run.report, settings.report_dir)
        raise
    finally:
        pool.cancel()
    return run.finish(named=named)


def prepare_all(cases: list[Case], pool: Pool, settings: Settings) -> list[Prepared]:
    ranks = settings.ranks or len(pool.cluster.seats)
    chosen = [(case, cells) for case in cases if (cells := cells_of(case, settings, ranks))]
    return pool.wait(all_of(prepare(case, cells, pool, settings) for case, cells in chosen))


async def all_of(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """`gather` needs the running loop, which only a coroutine has."""
    return await asyncio.gather(*awaitables)


def case_for_check(
    reference: str, converted: Path | None, *, prompts: Path | None, long_cap: int | None, device: str
) -> Case:
    """Runs the most exact precision, and the one that CTranslate2 picks for the folder on this device."""
    dtypes, variant = ["float32"], {"backend": "ctranslate2"}
    if converted:
        stored = read_folder(converted).stored
        halves = [dtype for dtype in stored if dtype.endswith("float16") and device == "cuda"]
        dtypes += ["int8"] if "int8" in stored else halves[:1]
        variant["path"] = str(converted)
    inputs = {"file": prompts and str(prompts), "long_cap": long_cap}
    command = ["check", reference, *[str(converted)] * bool(converted)]
    command += ["--prompts", str(prompts)] * bool(prompts) + ["--long-cap", str(long_cap)] * bool(long_cap)
    return build_case(
        {
            "reference": {"model": reference},
            "inputs": {key: value for key, value in inputs.items() if value is not None},
            "variants": {"ct2": variant | {"dtypes": dtypes}},
        },
        name=Path(reference).resolve().name,
        folder=Path.cwd(),
        source="check",
        command=tuple(command),
        has_file=False,
    )
