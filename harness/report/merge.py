"""Makes one report of several, such as the nightly's jobs."""

from pathlib import Path

from harness.report.model import CellResult, Report, keep_trace
from harness.report.status import conclude
from harness.support.errors import WRONG_CALL


def merge(sources: list[tuple[Report, Path]], folder: Path) -> Report:
    """Of two results for one cell the later counts, but a skip never hides a verdict, nor a pass a failure."""
    reports = [report for report, _ in sources]
    cells: dict[object, CellResult] = {}
    for report, origin in sorted(sources, key=lambda source: source[0].created):
        for cell in report.cells:
            key = (cell.place, tuple(sorted(cell.asked.items())))
            if key not in cells or (cell.failed, cell.ran) >= (cells[key].failed, cells[key].ran):
                trace = keep_trace(origin / cell.trace, folder) if cell.trace and (origin / cell.trace).exists() else ""
                cells[key] = cell.model_copy(update={"trace": trace})
    compared = [report.changes for report in reports if report.changes is not None]
    part = "in a merged report, " if len(reports) > 1 else ""
    merged = Report(
        created=max(report.created for report in reports),
        finished=all(report.finished for report in reports),
        incomplete=list(dict.fromkeys(part + reason for report in reports for reason in report.incomplete)),
        # Older reports have their error among the reasons for being incomplete.
        errors=[part + x for each in reports if each.exit_status == WRONG_CALL for x in each.errors or each.incomplete],
        notes=list(dict.fromkeys(note for report in reports for note in report.notes)),
        changes=[change for changes in compared for change in changes] if compared else None,
        cells=list(cells.values()),
    )
    return conclude(merged)
