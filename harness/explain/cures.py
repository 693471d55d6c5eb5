"""Tries cures on a variant's files: a corrected copy, and a fresh conversion. Each is checked as the variant was."""

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.case.case import Case
from harness.core.failures import StepFailed
from harness.core.finding import Link
from harness.engine import CONVERTER
from harness.fix.fixer import Change
from harness.fix.trials import corrected, with_other_files
from harness.report.model import Attempt, CellResult, Cure, Report
from harness.runner.cells import CaseRun
from harness.runner.run import Run
from harness.support import cache
from harness.support.disk import free_disk
from harness.support.errors import FAILED, PASSED, HarnessError
from harness.support.spelling import sentence, some_of

_DISK_MULTIPLE = 2  # of an artifact's size has to be free, for a copy
_STILL_TOO_COARSE = "Correct that, and store it in a finer type too: a corrected copy is over the limit on quality."
_NOT_OF_FILES = (Link.REFERENCE, Link.SHARDING, Link.RUNNING, Link.REQUEST, Link.SERVING, Link.MODEL)


def try_cures(running: Run, case_run: CaseRun, cell: CellResult, *, is_thorough: bool, may_run: bool = True) -> None:
    """Adds to the cell what it finds. Only a thorough search converts. Without `may_run`, no copy is checked."""
    driver = case_run.prepared.drivers[cell.variant]
    is_of_files = not any(link in _NOT_OF_FILES for link in cell.suspects) and cell.converted
    if not (is_of_files and driver.can_be_explained and driver.target.has_own_files):
        return
    with contextlib.suppress(HarnessError, StepFailed):
        if driver.variant.engine.fixer:
            _try_a_corrected_copy(running, case_run, cell, may_run=may_run)
    with contextlib.suppress(HarnessError, StepFailed):
        if is_thorough and not cell.cure and driver.target.is_users and driver.variant.engine.converter:
            _try_a_fresh_conversion(running, case_run, cell)


def _try_a_corrected_copy(running: Run, case_run: CaseRun, cell: CellResult, *, may_run: bool) -> None:
    case, target = case_run.case, case_run.prepared.drivers[cell.variant].target
    cells = [x for x in running.report.cells if (x.case, x.variant) == (cell.case, cell.variant)]
    may_run = may_run and free_disk() > _DISK_MULTIPLE * target.size(
        running.pool.wait(case_run.prepared.reference.shape())
    )
    with cache.work_folder() as folder:
        copy = running.pool.wait(corrected(case_run, cells, folder / "copy" if may_run else None, links=True))
        report = _check(running, with_other_files(case, cell.variant, path=str(copy.path))) if copy.path else None
    if not copy.changes or (report and _shows_a_fault(report)):
        cell.tried.append(Attempt.FIX)
        return
    status = report.exit_status if report else None
    # Where no copy was checked, only a change that was seen to work by itself is known to be a cause.
    shown = [change for change in copy.changes if status is not None or change.result]
    cell.causes += [f"Cause: {sentence(change.fault)}" for change in shown]
    cell.ruled_out = [] if shown else cell.ruled_out
    if status == FAILED:
        cell.suggestion = _STILL_TOO_COARSE
        return
    results = {
        PASSED: "Its files then show no fault." if case.static else "The check then passes.",
        None: "The model was not run with it.",
    }
    cell.cure = Cure(
        attempt=Attempt.FIX,
        text=_told(copy.changes, results.get(status, "With it no fault was found, but that check could not tell.")),
        command=_command(case, cell.variant),
        is_tested=status in results and len(shown) == len(copy.changes),
    )


def _told(changes: Sequence[Change], result: str) -> str:
    actions = some_of([change.action for change in changes], "; ", 6)
    return " ".join([f"{actions}.", *(change.result for change in changes if change.result), result])


def _command(case: Case, variant: str) -> str:
    """There is none for a seeded reference, nor for a conversion that the harness has made."""
    if not ((path := case.variants[variant].path) and case.reference.model):
        return ""
    if case.command[0] == "check":
        given = [word for word in case.command[1:] if word != "--static"]
    else:
        options = {"--revision": case.reference.revision, "--tokenizer": case.reference.tokenizer}
        given = [case.reference.model, path, *(x for flag, value in options.items() if value for x in (flag, value))]
    name = case.variants[variant].engine.name_of_a_copy(Path(path))
    return shlex.join(["harness", "fix", *given, "--output", f"fixed-{name}"])


def _try_a_fresh_conversion(running: Run, case_run: CaseRun, cell: CellResult) -> None:
    target = case_run.prepared.drivers[cell.variant].target
    variant, converter = target.variant, target.variant.engine.converter
    assert converter
    artifact = running.pool.wait(target.open(case_run.prepared.reference, case_run.libraries))
    options = converter.options_for(artifact, variant.dtypes)
    report = _check(running, with_other_files(case_run.case, cell.variant, path=None, convert=options))
    if report.exit_status == PASSED:
        versions, package = report.cells[0].versions, variant.engine.installation.package
        tool = converter.tool or f"{package} {versions[f'{package}.{CONVERTER}']}"
        text = (
            f"convert the reference with {tool} and transformers {versions['transformers']}. "
            "That gives other files than these, and they pass. "
        )
        text += converter.preparation(running.pool.wait(case_run.prepared.reference.folder()))
        cell.cure = Cure(attempt=Attempt.CONVERSION, text=text.rstrip(), is_tested=True)
    elif _shows_a_fault(report):
        cell.tried.append(Attempt.CONVERSION)


def _shows_a_fault(report: Report) -> bool:
    """Weights that are only rounded too coarsely are none."""
    return any(cell.verdict.breaks_a_link for cell in report.cells)


def _check(running: Run, case: Case) -> Report:
    with cache.work_folder() as folder:
        settings = replace(running.settings, report_dir=folder, variants=())
        report = Run(running.pool, settings).run_cases([case])
    if not report.finished:
        raise KeyboardInterrupt
    return report
