"""Writes a report in all its forms."""

from pathlib import Path

from harness.files import write_atomically
from harness.report.formats import as_csv, as_junit, as_markdown
from harness.report.html import as_html
from harness.report.model import Report, save_report

_FORMS = {"report.html": as_html, "junit.xml": as_junit, "summary.md": as_markdown, "cells.csv": as_csv}


def write_all(report: Report, folder: Path) -> None:
    save_report(report, folder)
    for name, render in _FORMS.items():
        write_atomically(folder / name, render(report))


def drop_drawn(folder: Path) -> None:
    """An earlier run's pages must not stand beside this run's `report.json`, should it be killed."""
    for name in _FORMS:
        (folder / name).unlink(missing_ok=True)
