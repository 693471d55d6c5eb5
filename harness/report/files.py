"""Writes a report in all its forms."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from harness.errors import HarnessError
from harness.files import write_atomically
from harness.report.formats import as_csv, as_junit, as_markdown
from harness.report.html import as_html
from harness.report.model import WRONG_CALL, Report, load_report, save_report

_FORMS = {"report.html": as_html, "junit.xml": as_junit, "summary.md": as_markdown, "cells.csv": as_csv}


def write_all(report: Report, folder: Path) -> None:
    save_report(report, folder)
    for name, render in _FORMS.items():
        write_atomically(folder / name, render(report))


def drop_drawn(folder: Path) -> None:
    """An earlier run's pages must not stand beside this run's `report.json`, should it be killed."""
    try:
        for name in _FORMS:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise HarnessError(f"Cannot write to {folder}: {error.strerror}.") from error


@contextlib.contextmanager
def superseding(folder: Path) -> Iterator[None]:
    """A run that ends in an error must not leave an earlier pass to be published as its own."""
    try:
        yield
    except HarnessError as error:
        with contextlib.suppress(HarnessError):
            if (earlier := load_report(folder)).exit_status != WRONG_CALL:
                save_report(earlier, folder / "superseded")
            if earlier.incomplete != [str(error)]:
                write_all(Report(incomplete=[str(error)], exit_status=WRONG_CALL), folder)
        raise
