"""JUnit XML, Markdown and CSV. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree import ElementTree

from harness.core.finding import Verdict
from harness.report import comparison
from harness.report.grid import CPU_ONLY, REHEARSED, conclusion, grids, in_grid
from harness.report.model import CellResult, Report
from harness.report.text import failure_text, first_failures, gap_lines, pass_text
from harness.support.spelling import printable


def row_of(cell: CellResult) -> dict[str, Any]:
    """A cell as one flat row."""
    fields = ("case", "variant", "dtype", "ranks", "device", "miniature", "failed", "reason", "link")
    return {name: getattr(cell, name) for name in fields[:6]} | {
        "verdict": cell.verdict.value,
        **{name: getattr(cell, name) for name in fields[6:]},
        "budget_used": cell.used,
        "kl": cell.kl,
        "changed_tokens": cell.changed_tokens,
        "seconds": round(cell.seconds, 2),
        "resident_bytes": sum(rank.resident_bytes for rank in cell.by_rank),
        "asked": cell.libraries,
        "versions": ", ".join(f"{name} {version}" for name, version in cell.versions.items()),
        "rehearsed": cell.rehearsed,
        "precision": cell.precision,
        "parallel": cell.parallel and cell.parallel.value,
    }


def as_csv(report: Report) -> str:
    rows = [row_of(cell) for cell in report.cells]
    return _csv([*rows[:1], *(row.values() for row in rows)])


def outputs_csv(report: Report) -> str:
    cell = ("case", "variant", "dtype", "ranks")
    output = ("input", "reference_output", "output", "changed", "expected")
    header = (*cell, *output, "asked", "precision", "parallel")
    rows = [
        [*(getattr(x, key) for key in cell), *(getattr(y, key) for key in output), x.libraries, x.precision, x.parallel]
        for x in report.cells
        for y in x.outputs
    ]
    return _csv([header, *rows])


def _csv(rows: Iterable[Iterable[Any]]) -> str:
    def inert(value: Any) -> Any:
        # A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(value)) if isinstance(value, str) else value

    csv.writer(text := io.StringIO()).writerows(map(inert, row) for row in rows)
    return text.getvalue()


def as_junit(report: Report) -> str:
    root = ElementTree.Element("testsuites")
    counts = {
        "tests": len(report.cells) + len(report.incomplete),
        "failures": sum(cell.failed or cell.is_inconclusive for cell in report.cells),
        "errors": len(report.incomplete),
        "skipped": sum(cell.verdict in (Verdict.SKIP, Verdict.XFAIL) for cell in report.cells),
    }
    suite = ElementTree.SubElement(root, "testsuite", {"name": "harness"} | {k: str(v) for k, v in counts.items()})
    for cell in report.cells:
        name = f"{cell.id} on {cell.device} {cell.libraries}".strip()
        attributes = {"classname": printable(cell.subject), "name": printable(name), "time": f"{cell.seconds:.2f}"}
        test = ElementTree.SubElement(suite, "testcase", attributes)
        if cell.failed or cell.verdict is not Verdict.PASS:
            tag = "failure" if cell.failed or cell.is_inconclusive else "skipped"
            outcome = ElementTree.SubElement(test, tag, type=cell.verdict.value, message=printable(cell.reason))
            if tag == "failure":
                outcome.text = failure_text(cell) if cell.failed else pass_text([cell])[0]
    for reason in report.incomplete:
        test = ElementTree.SubElement(suite, "testcase", classname="harness", name="the run is complete")
        ElementTree.SubElement(test, "error", message=printable(reason))
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def as_markdown(report: Report) -> str:
    parts = [f"## {_escaped(conclusion(report))}"]
    if report.changes is not None:
        lines = [f"- **{change.kind}**: {_escaped(f'{change.cell}: {change.text}')}" for change in report.changes]
        parts += ["### Since the last run", "\n".join(lines) or "Nothing changed."]
    for grid in grids(report.cells):
        rows = [[*names, *map(in_grid, cells)] for names, cells in grid.rows]
        parts += [f"### {_escaped(grid.title)}", _table([*grid.headings, *grid.columns], rows)]
    if compared := comparison.compared(report.cells):
        parts += [_table(header, rows) for header, rows in comparison.tables(compared)]
        parts += map(_escaped, comparison.method(compared))
    shown = [cell for cell, _ in first_failures(report.cells)]
    for cell in shown:
        text = failure_text(cell)
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        parts.append(f"{fence}\n{text}\n{fence}")
    unexamined = [f"{cell.title}: {line}" for cell in report.cells if cell not in shown for line in gap_lines([cell])]
    notes = [*report.notes, *unexamined, *(f"Incomplete: {reason}" for reason in report.incomplete)]
    if any(cell.device == "cpu" and cell.verdict is Verdict.PASS and cell.trace for cell in report.cells):
        notes.append(CPU_ONLY)
    if any(cell.rehearsed for cell in report.cells):
        notes.append(REHEARSED)
    return "\n\n".join([*parts, *map(_escaped, notes), report.tally()]) + "\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([_row(header), "|" + " --- |" * len(header), *map(_row, rows)])


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(_escaped, cells)) + " |"


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#~&!$@]|:(?=/)|(?<=www)\.)", r"\\\1", " ".join(printable(text).split()))
