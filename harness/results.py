"""The harness from Python. Each name is also `harness.NAME`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from harness import api
from harness.case.case import find_cases
from harness.errors import HarnessError
from harness.report import model
from harness.report.files import superseding
from harness.report.formats import row_of
from harness.report.text import failure_text, first_failures
from harness.runner.pool import Pool
from harness.runner.settings import Settings, comma_list
from harness.spelling import nearest
from harness.statuses import PASSED
from harness.superseding import DEFAULT_REPORT_DIR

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
            incomplete = [f"Incomplete: {reason}" for reason in self._report.incomplete]
            raise AssertionError("\n".join([*failures, *incomplete, self._report.tally()]))


def run_cases(*cases: Location, **options: Any) -> Results:
    """As `harness run`. Options have the flags' names, with _ for -."""
    with superseding(_report_dir(options)):
        settings, found = _settings(options), find_cases([fspath(case) for case in cases])
        with Pool(settings.ranks) as pool:
            return _results(api.run_cases(found, pool, settings, named=bool(cases)))


def check(reference: Location, converted: Location | None = None, **options: Any) -> Results:
    """As `harness check`. Options have the flags' names, with _ for -."""
    with superseding(_report_dir(options)):
        own = {field.name: options.pop(field.name) for field in fields(api.Check) if field.name in options}
        if isinstance(audio := own.pop("audio", ()), str | PathLike):
            audio = [audio]
        if not isinstance(own.get("prompts"), str | PathLike | None):
            raise HarnessError("`prompts` is the path of a file. For a list of prompts, write a case.")
        folder, settings = None if converted is None else Path(converted), _settings(options)
        asked = api.Check(reference=fspath(reference), converted=folder, audio=audio, **own)
        with Pool(settings.ranks) as pool:
            return _results(api.run_cases([asked.case(pool, settings)], pool, settings))


def load_results(path: Location) -> Results:
    """From a report.json, or from its folder."""
    return Results(model.load_report(Path(path)))


def _results(report: model.Report) -> Results:
    if not report.finished:
        raise KeyboardInterrupt  # the run took it, to keep its results
    return Results(report)


def _report_dir(options: dict[str, Any]) -> Path:
    return Path(options.get("report_dir") or DEFAULT_REPORT_DIR)


def _settings(options: dict[str, Any]) -> Settings:
    def names(value: str | Sequence[str]) -> tuple[str, ...]:
        return comma_list(value) if isinstance(value, str) else tuple(value)

    known = [field.name for field in fields(Settings)]
    for key in options.keys() - known:
        raise HarnessError(f"There is no option {key!r}. {nearest(key, known)}")
    readers: dict[str, Any] = {"dtypes": names, "variants": names, "goldens": Path, "report_dir": Path}
    given = {key: value for key, value in options.items() if value is not None}
    return Settings(**{key: readers[key](value) if key in readers else value for key, value in given.items()})
