"""Sets an earlier report aside, so that it cannot be published as this run's.

It runs before the arguments are parsed and before the slow imports, so it needs only the standard library.
"""

import contextlib
import json
from pathlib import Path

from harness.support.errors import INCOMPLETE, HarnessError
from harness.support.files import write_json

DEFAULT_REPORT_DIR = Path("reports/latest")
SUPERSEDED = "superseded"
DRAWN_FORMS = ("report.html", "junit.xml", "summary.md", "cells.csv", "outputs.csv")
UNFINISHED = "the run did not finish."


def supersede(folder: Path) -> None:
    """Leaves a report that says that the run did not finish. A folder with no report is left alone."""
    if not (report := folder / "report.json").is_file():
        return
    try:
        drop_drawn(folder)
        # A report with no results must not push out the last one that has some.
        if _has_results(report):
            (folder / SUPERSEDED).mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # a run that started at the same time has moved it
                report.replace(folder / SUPERSEDED / report.name)
    except OSError as error:
        raise HarnessError(f"Cannot write to {folder}: {error.strerror}.") from error
    unfinished = {"format": 1, "exit_status": INCOMPLETE, "finished": False, "incomplete": [UNFINISHED], "cells": []}
    write_json(report, unfinished)


def drop_drawn(folder: Path) -> None:
    """An earlier run's pages must not stand beside this run's `report.json`, should it be killed."""
    try:
        for name in DRAWN_FORMS:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise HarnessError(f"Cannot write to {folder}: {error.strerror}.") from error


def _has_results(report: Path) -> bool:
    try:
        return bool(json.loads(report.read_bytes())["cells"])
    except (ValueError, KeyError, TypeError, FileNotFoundError):
        return True  # not ours to throw away
