"""`harness report`."""

from pathlib import Path

from harness.report.changes import what_changed, what_moved
from harness.report.files import write_all
from harness.report.merge import merge
from harness.report.model import load_report
from harness.report.terminal import show_report


def report(paths: list[Path], against: Path | None, folder: Path | None, *, verbose: bool) -> int:
    sources = [(load_report(path), _folder_of(path)) for path in paths]
    old = load_report(against) if against else None
    folder = folder or (sources[0][1] if len(sources) == 1 else Path("reports/merged"))
    merged = merge(sources, folder)
    if old and against:
        merged.changes = what_changed(old, merged) + what_moved(old, _folder_of(against), merged, folder)
    write_all(merged, folder)
    show_report(merged, verbose=verbose)
    return merged.exit_status


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent
