"""The one rule from cells to an exit status. The command, pytest, the matrix and Python all use it."""

from collections.abc import Iterator, Sequence

from harness.core.finding import SkipCause
from harness.core.parallel import Parallel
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
        yield from _kinds_not_run(cells)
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


def _kinds_not_run(cells: Sequence[CellResult]) -> Iterator[str]:
    """A kind of parallelism that was asked for by name has to run on some number of ranks."""
    named = [cell for cell in cells if cell.is_a_named_kind and not cell.untestable]
    for key in dict.fromkeys((cell.subject, cell.variant, cell.parallel) for cell in named):
        first, *_ = own = [cell for cell in named if (cell.subject, cell.variant, cell.parallel) == key]
        has_run_whole = any(cell.ran for cell in cells if (cell.subject, cell.variant) == key[:2])
        if not any(cell.ran or cell.may_be_skipped for cell in own) and (has_run_whole or first.is_impossible):
            yield (
                f"{first.subject} · {first.name} did not run in {first.parallel} parallel: "
                f"{first.summary.rstrip('.')}. To go on without it: --accept {NOT_RUN}"
            )


def not_sharded(cells: Sequence[CellResult], ranks: int, kinds: Sequence[Parallel]) -> Iterator[str]:
    """Why a run that was given these --ranks and --parallel has not done what they ask."""
    if ranks > 1 and not any(cell.ran and cell.ranks > 1 for cell in cells):
        has_some = any(cell.ranks > 1 for cell in cells)
        why = "See the skips." if has_some else "No variant has `parallel` or `tensor_parallel`."
        yield f"{ranks} ranks were asked for, and no cell was sharded. {why}"
    elif ranks > 1:
        for kind in (kind for kind in kinds if not any(cell.parallel is kind for cell in cells)):
            yield f"no variant can take {kind} parallel. Leave it out of --parallel."


def with_exit_status(report: Report) -> Report:
    """Sets the exit status, and adds the reasons for it that the cells show."""
    report.exit_status = exit_status(report.cells, errors=report.errors, incomplete=report.incomplete)
    reasons = report.errors or shortfalls(report.cells)
    report.incomplete = list(dict.fromkeys([*reasons, *report.incomplete]))
    return report
