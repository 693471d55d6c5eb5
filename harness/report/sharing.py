"""Runs that use one report folder at the same time. Its report has them all, and `runs/` has each by itself."""

import contextlib
import time
import uuid
from pathlib import Path

import filelock

from harness.report.files import write_all
from harness.report.merge import merge
from harness.report.model import Report, drop_other_traces, load_report, save_report
from harness.report.superseding import drop_drawn, supersede
from harness.support.errors import HarnessError
from harness.support.files import write_atomically


class ReportFolder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._own = folder, folder / "runs" / f"{uuid.uuid4().hex[:12]}.json"
        self._started = time.time()
        supersede(folder)  # another run may have ended since the command began

    def save(self, report: Report, *, final: bool) -> None:
        write_atomically(self._own, report.model_dump_json())
        with filelock.FileLock(self._own.parent / ".lock"):
            if others := self._others():
                report = merge([(each, self._folder) for each in (report, *others)], self._folder)
            if final:
                write_all(report, self._folder)
                drop_other_traces([report, *others], self._folder)
            else:
                drop_drawn(self._folder)
                save_report(report, self._folder)

    def _others(self) -> list[Report]:
        """A run that last wrote before this one began has ended, or will merge this one when it next writes."""
        others = []
        for path in sorted(set(self._own.parent.glob("*.json")) - {self._own}):
            with contextlib.suppress(FileNotFoundError, HarnessError):
                if path.stat().st_mtime < self._started:
                    path.unlink()
                else:
                    others.append(load_report(path))
        return others
