"""Has an artifact corrected, and checks a variant again with other files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.case.case import Case
from harness.checks.settings import declared_in
from harness.checks.tokenizer import tokenizer_request
from harness.core.cell import Cell, Scope
from harness.core.finding import FaultKind, Link, Verdict
from harness.fix.fixer import Diagnosis
from harness.fix.steps import Corrected, correct
from harness.report.model import CellResult
from harness.runner.cells import CaseRun


async def corrected(
    case_run: CaseRun, cells: Sequence[CellResult], destination: Path | None = None, *, links: bool = False
) -> Corrected:
    """Takes one variant's results. Without a `destination`, it only works out the changes."""
    run = await case_run.open(Cell(cells[0].variant, cells[0].dtype, scope=Scope.FILES))
    reference, golden = run.recorded.reference, run.recorded.golden
    folder = await reference.small_files() or await reference.folder()
    faults = [probe for cell in cells for probe in cell.probes if probe.verdict.is_fault]
    gaps = [gap.item for cell in cells for gap in cell.not_examined if not (gap.accepted or gap.waits)]
    diagnosis = Diagnosis(
        folder=folder,
        facts=golden.facts,
        declared=declared_in(golden),
        texts=None if golden.is_seeded else tokenizer_request(run.recorded, "its tokenizer", folder),
        has_failed=any(cell.verdict.is_fault or cell.verdict is Verdict.XFAIL for cell in cells),
        has_wrong_tokens=any(x.link is Link.TOKENIZER for x in faults)
        or any("token" in item or "template" in item for item in gaps),
        has_failed_audit=any(x.subject == "audit" and x.link is not Link.WEIGHTS for x in faults),
        has_wrong_settings=any(x.link is Link.SETTINGS and x.subject != "audit" for x in faults),
        has_wrong_numbers=any(x.kind is FaultKind.NUMBERS and x.verdict is Verdict.DRIFT for x in faults),
    )
    job = correct(run.driver.variant.engine.fixer, run.artifact.address, diagnosis, destination, links=links)
    (result,) = await reference.steps.run_uncached(reference.task(job, "correcting", run.with_engine))
    return result


def with_other_files(case: Case, name: str, **changes: Any) -> Case:
    """The case with only that variant, changed so, and with no fault declared."""
    return replace(case, variants={name: case.variants[name].model_copy(update={"xfail": [], **changes})})
