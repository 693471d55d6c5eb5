"""The harness from Python. Each name is also `harness.NAME`."""

from dataclasses import dataclass, fields
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from harness.case.case import find_cases
from harness.case.options import CheckOptions, Settings, refuse_unknown
from harness.cluster.pool import Pool
from harness.explain.explain import run_and_name_causes
from harness.report import model
from harness.report.files import superseding
from harness.report.formats import row_of
from harness.report.superseding import DEFAULT_REPORT_DIR
from harness.report.text import failure_text, first_failures, pass_text
from harness.runner.check import case_for_check
from harness.runner.run import Run
from harness.support.errors import PASSED, HarnessError

Location = str | PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Cell:
    case: str
    variant: str
    dtype: str
    ranks: int
    device: str
    miniature: bool
    verdict: str
    failed: bool
    reason: str
    link: str
    budget_used: float | None
    kl: float | None
    changed_tokens: float | None
    seconds: float
    versions: dict[str, str]
    rehearsed: bool = False
    parallel: str | None = None


class Results:
    """Made by `check`, `run_cases` and `load_results`."""

    def __init__(self, report: model.Report) -> None:
        self._report, self.exit_status = report, report.exit_status
        rows: list[dict[str, Any]] = [row_of(cell) | {"versions": cell.versions} for cell in report.cells]
        self.cells = [Cell(**{field.name: row[field.name] for field in fields(Cell)}) for row in rows]

    def __repr__(self) -> str:
        return f"<Results: {self._report.tally()}>"

    def to_dataframe(self) -> Any:
        """One row a cell, with the columns of cells.csv."""
        import pandas

        return pandas.DataFrame(map(row_of, self._report.cells))

    def assert_passed(self) -> None:
        """Raises AssertionError wherever the command would exit with another status than 0."""
        __tracebackhide__ = True
        if self.exit_status != PASSED:
            failures = [failure_text(cell) for cell, _ in first_failures(self._report.cells)]
            failures += [pass_text([cell])[0] for cell in self._report.cells if cell.is_inconclusive]
            incomplete = [f"Incomplete: {reason}" for reason in self._report.incomplete]
            raise AssertionError("\n".join([*failures, *incomplete, self._report.tally()]))


def run_cases(*cases: Location, **options: Any) -> Results:
    """As `harness run`. Options have the flags' names, with _ for -."""
    with superseding(_report_dir(options)):
        refuse_unknown(options, Settings)
        settings, found = Settings.read(options), find_cases([fspath(case) for case in cases])
        with Pool(settings.ranks, max_memory=settings.max_memory) as pool:
            return _results(Run(pool, settings).run_cases(found))


def check(reference: Location, converted: Location | None = None, **options: Any) -> Results:
    """As `harness check`. Options have the flags' names, with _ for -."""
    with superseding(_report_dir(options)):
        refuse_unknown(options, Settings, CheckOptions)
        if not isinstance(options.get("prompts"), str | PathLike | None):
            raise HarnessError("`prompts` is the path of a file. For a list of prompts, write a case.")
        settings, asked = Settings.read(options), CheckOptions.read(options, reference=fspath(reference)).of(converted)
        with Pool(settings.ranks, max_memory=settings.max_memory) as pool:
            return _results(run_and_name_causes(Run(pool, settings), case_for_check(asked, pool, settings)))


def load_results(path: Location) -> Results:
    """Reads a report.json, or the one in a folder."""
    return Results(model.load_report(Path(path)))


def _results(report: model.Report) -> Results:
    if not report.finished:
        raise KeyboardInterrupt  # the run took it, to keep its results
    return Results(report)


def _report_dir(options: dict[str, Any]) -> Path:
    return Path(options.get("report_dir") or DEFAULT_REPORT_DIR)
