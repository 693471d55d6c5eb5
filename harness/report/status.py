"""The one rule from cells to an exit status. The command, pytest, the matrix and Python all use it."""

from collections.abc import Iterator, Sequence

from harness.core.finding import SkipCause
from harness.report.model import CellResult, Report
from harness.support.errors import FAILED, INCOMPLETE, PASSED, USAGE_ERROR
from harness.support.spelling import some_of


def exit_status(cells: Sequence[CellResult], *, errors: Sequence[str] = (), incomplete: Sequence[str] = ()) -> int:
    """`incomplete` has what only the run knows, such as a miniature in place of the model that was asked for."""
    if errors:
        return USAGE_ERROR
    if any(cell.failed or cell.verdict.is_fault for cell in cells):
        return FAILED
    return INCOMPLETE if incomplete or any(shortfalls(cells)) else PASSED


def shortfalls(cells: Sequence[CellResult]) -> Iterator[str]:
    """Why these cells are less than what was asked for."""
    if any(cell.skip_cause is SkipCause.UNFINISHED for cell in cells):
        yield "the run was interrupted."
        return
    possible = [cell for cell in cells if not cell.is_impossible]
    tested = [cell for cell in possible if cell.under_test]
    if not any(cell.ran for cell in cells):
        yield "no cell ran."
    elif tested and not any(cell.ran for cell in tested):
        yield "only the reference ran, against its own golden."
    else:
        for subject in dict.fromkeys(cell.subject for cell in tested if not cell.converted):
            if not any(cell.ran for cell in tested if cell.subject == subject):
                yield f"{subject} could not be converted, so nothing of it was tested."
    strict = [cell for cell in possible if cell.strict]
    if count := sum(not cell.ran for cell in strict):
        yield f"--strict allows no skip, and there were {count}."
    sound = [cell for cell in strict if not cell.failed]
    if missing := dict.fromkeys(finding.subject for cell in sound for finding in cell.required_left_out):
        yield f"--strict needs every required probe, and these did not run: {', '.join(missing)}."
    if items := list(dict.fromkeys(each.item for cell in sound if cell.ran for each in cell.not_examined)):
        yield f"--strict needs every item examined, and these were not: {some_of(items)}."


def with_exit_status(report: Report) -> Report:
    """Sets the exit status, and adds the reasons for it that the cells show."""
    report.exit_status = exit_status(report.cells, errors=report.errors, incomplete=report.incomplete)
    reasons = report.errors or shortfalls(report.cells)
    report.incomplete = list(dict.fromkeys([*reasons, *report.incomplete]))
    return report
