"""The one rule from cells to an exit status. The command, pytest, the matrix and Python all use it."""

from collections.abc import Iterator, Sequence

from harness.core.finding import SkipCause
from harness.report.model import CellResult, Report
from harness.support.errors import FAILED, INCOMPLETE, PASSED, USAGE_ERROR
from harness.support.spelling import some_of

NOT_RUN = "not-run"  # for --accept: a whole variant that was skipped, or a cell that did not fit


def exit_status(cells: Sequence[CellResult], *, errors: Sequence[str] = (), incomplete: Sequence[str] = ()) -> int:
    """`incomplete` has what only the run knows, such as a miniature in place of the model that was asked for."""
    if errors:
        return USAGE_ERROR
    if any(cell.failed or cell.verdict.is_fault for cell in cells):
        return FAILED
    cannot_tell = any(cell.is_inconclusive for cell in cells)
    return INCOMPLETE if cannot_tell or incomplete or any(shortfalls(cells)) else PASSED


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
        yield from _skips_that_count(tested)
    strict = [cell for cell in possible if cell.strict]
    if count := sum(not cell.ran for cell in strict):
        yield f"--strict allows no skip, and there were {count}."
    if any(cell.files_only and not cell.failed for cell in strict):
        yield "--strict needs the model to be run, and --static runs none."
    if accepted := list(dict.fromkeys(name for cell in strict if not cell.failed for name in cell.accepted)):
        yield f"--strict allows no gap, and these were accepted: {some_of(accepted)}."


def _skips_that_count(cells: Sequence[CellResult]) -> Iterator[str]:
    """A precision that the engine lacks here is out of scope. A whole variant is not, nor a cell that did not fit.

    A matrix has its own rule for versions that cannot be tested.
    """
    for subject, variant in dict.fromkeys((cell.subject, cell.variant) for cell in cells):
        own = [cell for cell in cells if (cell.subject, cell.variant) == (subject, variant) and not cell.untestable]
        lacking = [cell for cell in own if cell.is_too_large] if any(cell.ran for cell in own) else own
        if cell := next((cell for cell in lacking if not cell.may_be_skipped), None):
            yield f"{cell.title} did not run: {cell.summary.rstrip('.')}. To go on without it: --accept {NOT_RUN}"


def with_exit_status(report: Report) -> Report:
    """Sets the exit status, and adds the reasons for it that the cells show."""
    report.exit_status = exit_status(report.cells, errors=report.errors, incomplete=report.incomplete)
    reasons = report.errors or shortfalls(report.cells)
    report.incomplete = list(dict.fromkeys([*reasons, *report.incomplete]))
    return report
