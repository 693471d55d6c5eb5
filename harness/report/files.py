"""Writes a report in all its forms."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from harness.report.formats import as_csv, as_junit, as_markdown, outputs_csv
from harness.report.html import as_html
from harness.report.model import Report, load_report, save_report
from harness.report.status import with_exit_status
from harness.report.superseding import DRAWN_FORMS, supersede
from harness.support.errors import HarnessError
from harness.support.files import write_atomically
from harness.support.spelling import printable

_FORMS = dict(zip(DRAWN_FORMS, (as_html, as_junit, as_markdown, as_csv, outputs_csv), strict=True))


def write_all(report: Report, folder: Path) -> None:
    save_report(report, folder)
    for name, render in _FORMS.items():
        write_atomically(folder / name, render(report), durable=False)  # `harness report` draws them again


def record_error(message: str, folder: Path) -> None:
    """Adds the error to this run's report, where there is one."""
    with contextlib.suppress(HarnessError):
        report = load_report(folder)
        report.errors, report.incomplete = [printable(message)], []
        write_all(with_exit_status(report), folder)


@contextlib.contextmanager
def superseding(folder: Path) -> Iterator[None]:
    """Sets the earlier report aside for a run that starts from Python. The command does that sooner."""
    supersede(folder)
    try:
        yield
    except HarnessError as error:
        record_error(str(error), folder)
        raise
