"""Makes one report of several, such as the nightly's jobs."""

from collections import Counter
from pathlib import Path

from harness.report.model import CellResult, Report, keep_trace
from harness.report.status import with_exit_status


def merge(sources: list[tuple[Report, Path]], folder: Path) -> Report:
    """Of two results for one cell the later counts, but a skip never hides a verdict, nor a pass a failure."""
    reports = [report for report, _ in sources]
    cells: dict[object, CellResult] = {}
    targets = {(cell.case, cell.variant, cell.target) for report in reports for cell in report.cells if cell.target}
    counts = Counter((case, variant) for case, variant, _ in targets)
    for report, origin in sorted(sources, key=lambda source: source[0].created):
        for cell in report.cells:
            if cell.target and counts[cell.case, cell.variant] > 1:  # `check` names a variant only for its engine
                cell = cell.model_copy(update={"variant": f"{cell.variant} {cell.target}", "shown_as": cell.target})
            key = (cell.place, tuple(sorted(cell.asked.items())))
            if key not in cells or _gravity(cell) >= _gravity(cells[key]):
                is_there = cell.trace and (origin / cell.trace).exists()
                trace = keep_trace((origin / cell.trace).read_bytes(), folder) if is_there else ""
                cells[key] = cell.model_copy(update={"trace": trace})
    compared = [report.changes for report in reports if report.changes is not None]
    part = "in a merged report, " if len(reports) > 1 else ""
    merged = Report(
        created=max(report.created for report in reports),
        finished=all(report.finished for report in reports),
        incomplete=list(dict.fromkeys(part + reason for report in reports for reason in report.incomplete)),
        errors=[part + error for report in reports for error in report.errors],
        notes=list(dict.fromkeys(note for report in reports for note in report.notes)),
        changes=[change for changes in compared for change in changes] if compared else None,
        cells=list(cells.values()),
    )
    return with_exit_status(merged)


def _gravity(cell: CellResult) -> tuple[bool, bool, bool]:
    return cell.failed, cell.is_inconclusive, cell.ran
