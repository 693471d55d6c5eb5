"""`harness fix`."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.case.case import Case
from harness.case.options import CheckOptions, Settings
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.core.cell import Cell, Scope
from harness.core.failures import StepFailed
from harness.core.finding import LINKS_IN_FILES, Link, Verdict
from harness.fix.trials import corrected, with_other_files
from harness.report.model import Attempt, CellResult, Report
from harness.report.terminal import Display, say, show_report
from harness.report.words import doubt_of_the_reference
from harness.runner.check import case_for_check
from harness.runner.run import Run
from harness.support.errors import FAILED, PASSED, HarnessError
from harness.support.spelling import sentence


def fix(asked: CheckOptions, output: Path, settings: Settings, world: World | None) -> int:
    if asked.url:
        raise HarnessError("A running server cannot be corrected from here. Give the file that it serves.")
    refuse_as_output(output, [Path(asked.reference), *filter(None, [asked.converted])])
    with Pool(settings.ranks, world, settings.max_memory) as pool, Display() as display:
        case = case_for_check(asked, pool, settings)
        shown = replace(case, command=("check", *asked.of(output).arguments()))
        report, lines = fix_and_check(case, shown, output, Run(pool, settings, display), display)
    show_report(report, folder=settings.report_dir)
    say()
    for line in lines:
        say(line)
    return report.exit_status


def refuse_as_output(output: Path, originals: Sequence[Path]) -> None:
    if os.path.lexists(output):
        raise HarnessError(f"{output} exists, and nothing is overwritten. Give --output a new name.")
    if not output.absolute().parent.is_dir():
        raise HarnessError(f"There is no folder {output.absolute().parent} to write {output.name} into. Make it first.")
    for original in (x for x in originals if x.is_dir() and output.resolve().is_relative_to(x.resolve())):
        raise HarnessError(f"{output} lies inside {original}, which is left as it is. Give --output another place.")


def fix_and_check(
    case: Case, shown: Case, output: Path, first: Run, display: Display | None = None
) -> tuple[Report, list[str]]:
    """Returns the report of the last check, and what was done. `shown` is the case as the copy's report names it."""
    ((name, variant),) = case.variants.items()
    if not variant.engine.fixer:
        raise HarnessError(f"{variant.engine.title} has no files that the harness can correct.")
    report, pool = first.run_cases([case]), first.pool
    if not report.finished:
        raise KeyboardInterrupt
    # The copy is checked under a hidden name, so that nothing at the output's path is ever unchecked or incomplete.
    with _beside(output) as folder:
        try:
            copy = pool.wait(corrected(first.case_runs[0], report.cells, Path(folder, output.name).absolute()))
        except StepFailed as error:
            raise HarnessError(f"No copy could be written: {error}") from error
        lines = [f"Changed: {sentence(change.action)} {change.result}".rstrip() for change in copy.changes]
        if doubt := doubt_of_the_reference(report.cells):
            lines.append(f"Before you ship a copy: {doubt}")
        if not copy.path:
            return _as_tried(first), [f"Nothing was written. {_why_not(report.cells)}"]
        second = Run(pool, first.settings, display)
        report = second.run_cases(
            [with_other_files(shown, name, path=str(copy.path), mmproj=_mmproj_of(first, report))]
        )
        if not report.finished:
            raise KeyboardInterrupt
        if report.exit_status == FAILED:
            return _as_tried(second), [*lines, f"The copy still fails, so it was not kept. {_why_not(report.cells)}"]
        _move(Path(folder, output.name), output)
    result = (
        "It passes." if report.exit_status == PASSED else "It shows no fault, but its check cannot tell: see above."
    )
    return report, [*(lines or ["No change was needed."]), f"Wrote {output}. {result}"]


def _mmproj_of(run: Run, report: Report) -> str | None:
    """The copy lies in another folder, and is checked with the original's vision tower."""
    cell = report.cells[0]
    return run.pool.wait(run.case_runs[0].open(Cell(cell.variant, cell.dtype, scope=Scope.FILES))).mmproj or None


def _beside(output: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix=".harness-fix-", dir=output.absolute().parent)
    except OSError as error:
        raise HarnessError(f"Cannot write beside {output}: {error.strerror}.") from error


def _as_tried(run: Run) -> Report:
    for cell in run.report.cells:
        cell.tried.append(Attempt.FIX)
    run.publish()
    return run.report


def _why_not(cells: Sequence[CellResult]) -> str:
    faults = [probe for cell in cells for probe in cell.probes if probe.verdict.is_fault]
    if any(fault.link is Link.WEIGHTS for fault in faults):
        return "`harness fix` cannot help: the weights are wrong, and it changes none."
    if faults and all(fault.link is Link.IMAGES for fault in faults):
        return "`harness fix` cannot help: it changes nothing of how images are processed."
    if all(cell.verdict is Verdict.OVER_LIMIT for cell in cells if cell.failed):
        return "`harness fix` cannot help: the weights are rounded too coarsely, and it changes none."
    if any(fault.link in LINKS_IN_FILES for fault in faults):
        return "`harness fix` cannot help: no setting that it can write would make the engine match the reference."
    return (
        "`harness fix` cannot help: it knows of no wrong setting. The fault lies in what the engine computes, or in a "
        "setting that only the output checks."
    )


def _move(source: Path, output: Path) -> None:
    """Taking the name first fails if anything has appeared there meanwhile."""
    try:
        output.mkdir() if source.is_dir() else output.touch(exist_ok=False)
    except FileExistsError:
        raise HarnessError(f"{output} has appeared meanwhile, and nothing is overwritten. Give a new name.") from None
    source.replace(output)
