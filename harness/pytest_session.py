"""The one run behind all of a pytest session's cells, so that they share the ranks."""

import asyncio
import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from harness.case.case import Case, load_case
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.core.cell import Cell
from harness.core.finding import Verdict
from harness.core.parallel import Parallel
from harness.report.files import write_all
from harness.report.model import CellResult, Report
from harness.report.status import not_sharded, with_exit_status
from harness.report.superseding import supersede
from harness.report.text import failure_text, pass_text, unexamined_lines
from harness.runner.prepare import prepare
from harness.runner.run import Run
from harness.runner.selection import cells_of, choose_device
from harness.support.errors import PASSED, HarnessError
from harness.support.spelling import one_line, printable

Started = dict[Cell, asyncio.Task[CellResult]]


class Session:
    def __init__(self, config: pytest.Config) -> None:
        options = {name: config.getoption(f"harness_{name}") for name, _, how in Settings.declared() if how.pytest_flag}
        self._writes = not config.getoption("collectonly")
        if self._writes:
            supersede(options["report_dir"])
        if worker := getattr(config, "workerinput", None):
            options["report_dir"] /= worker["workerid"]  # each xdist process has only some of the cells
        self._settings = Settings.read(options)
        self._selected: set[tuple[Path, str, Cell]] = set()
        self._reported: set[tuple[Path, str, Cell]] = set()
        self._sharded: set[tuple[Path, str, Cell]] = set()
        self._everything: list[tuple[Case, Cell]] = []
        self._errors: list[str] = []
        self._full_size = config.getoption("harness_full_size")
        self._stack = contextlib.ExitStack()
        self._run: Run | None = None
        self._started: dict[tuple[Path, str, Cell], asyncio.Task[Started]] = {}
        self.summary: list[str] = []
        self.share: dict[str, Any] = {}  # what an xdist process sends for `joined`

    def collect(self, path: Path) -> tuple[Case, list[Cell]]:
        try:
            case = load_case(path)
        except HarnessError as error:
            self._errors.append(str(error))
            raise
        cells = cells_of(case, self._settings, self._settings.ranks or 1)
        self._sharded |= {(case.folder, case.name, cell) for cell in cells if cell.ranks > 1}
        return case, cells

    def test(
        self, case: Case, cell: Cell, selected: list[tuple[Case, Cell]], everything: list[tuple[Case, Cell]]
    ) -> None:
        """`selected` has the cells that this process is to run, and `everything` those of all xdist's processes."""
        self._everything = everything
        self._selected |= {(x.folder, x.name, y) for x, y in selected}
        try:
            result = self._result(case, cell, selected)
        except HarnessError as error:
            self._errors.append(str(error))
            raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None
        self._reported.add((case.folder, case.name, cell))
        if result.failed:
            pytest.fail(failure_text(result), pytrace=False)
        if result.is_inconclusive:
            pytest.fail(pass_text([result], accept_flag="--harness-accept")[0], pytrace=False)
        if self._settings.strict and not result.is_impossible and (result.accepted or not result.ran):
            why = f"{', '.join(result.accepted)} was not examined" if result.ran else result.reason
            pytest.fail(one_line(f"--harness-strict allows no skip: {why}"), pytrace=False)
        if result.verdict is Verdict.XFAIL:
            pytest.xfail(one_line(result.reason))
        if result.verdict is Verdict.SKIP:
            raise pytest.skip.Exception(one_line(result.reason), _use_item_location=True)

    def finish(self) -> int:
        with self._stack:
            errors = list(dict.fromkeys(self._errors))
            if not self._run:
                if errors and self._writes:
                    write_all(with_exit_status(Report(errors=errors)), self._settings.report_dir)
                return PASSED
            self._run.pool.cancel()
            self._run.report.errors = errors
            unreported = ["the session ended before all its cells had run."] if self._selected - self._reported else []
            # Cells that -k has left out, or that another xdist process runs, may be the sharded ones.
            left_out = self._sharded - {(case.folder, case.name, cell) for case, cell in self._everything}
            ranks = 1 if left_out else self._settings.ranks or 1
            has_all = not self._sharded - self._selected
            report = self._run.finish(ranks=ranks if has_all else 1, incomplete=[] if errors else unreported)
            self.share = {
                "report": report.model_copy(update={"incomplete": self._run.own_reasons}).model_dump_json(),
                "ranks": ranks,
                "parallel": [kind.value for kind in self._settings.parallel],
            }
        passed = [cell for cell in report.cells if cell.accepted and not (cell.failed or cell.is_inconclusive)]
        accepted = [f"{cell.title}: {line}" for cell in passed for line in unexamined_lines(cell)]
        incomplete = [f"Incomplete: {reason}" for reason in report.incomplete]
        self.summary = [one_line(line) for line in (*accepted, *report.notes, *incomplete)]
        if small := dict.fromkeys(cell.case for cell in report.cells if cell.miniature):
            self.summary.append(one_line(f"Checked as miniatures, not at full size: {', '.join(small)}."))
        return report.exit_status

    def _result(self, case: Case, cell: Cell, selected: list[tuple[Case, Cell]]) -> CellResult:
        if not self._run:
            ranks = self._settings.ranks or 1
            self._run = Run(
                self._stack.enter_context(Pool(ranks, max_memory=self._settings.max_memory)), self._settings
            )
        pool = self._run.pool
        waiting = [(x, y) for x, y in selected if (x.folder, x.name, y) not in self._started]
        for each in {(x.folder, x.name): x for x, _ in waiting}.values():
            cells = [y for x, y in waiting if x is each]
            task = pool.loop.create_task(self._start(each, cells, self._run))
            self._started |= {(each.folder, each.name, y): task for y in cells}
        return pool.wait(pool.wait(self._started[case.folder, case.name, cell])[cell])

    async def _start(self, case: Case, cells: list[Cell], run: Run) -> Started:
        small = self._settings.miniature or (case.reference.large and not self._full_size)
        device = choose_device(self._settings, run.pool.cluster, self._everything)
        return run.start(await prepare(case, cells, run.pool, replace(self._settings, miniature=small), device))


def joined(shares: list[dict[str, Any]]) -> Report:
    """The report of all of xdist's processes. None of them can tell alone whether all that was asked for has run."""
    reports = [Report.model_validate_json(share["report"]) for share in shares]
    cells = [cell for report in reports for cell in report.cells]
    unsharded = not_sharded(cells, shares[0]["ranks"], list(map(Parallel, shares[0]["parallel"])))
    reasons = [*(reason for report in reports for reason in report.incomplete), *unsharded]
    return with_exit_status(Report(cells=cells, incomplete=reasons))
