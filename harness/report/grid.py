"""The grid of verdicts, and the conclusion. Every form of report shows both."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.core.parallel import Layout, Parallel
from harness.report.model import CellResult, Report
from harness.report.text import by_variant, first_failures, is_sound
from harness.report.words import verdict_on_failure, verdict_on_pass
from harness.support.spelling import plural

CPU_ONLY = "A pass on the CPU says nothing about CUDA."
REHEARSED = "A rehearsed cell ran the engine's multi-GPU code on the CPU, without its CUDA kernels and NCCL."


@dataclass(frozen=True)
class Grid:
    """Variants, precisions and a matrix's versions go down. Kinds of parallelism and numbers of ranks go across."""

    title: str
    headings: list[str]  # of the names that each row starts with
    columns: list[str]
    rows: list[tuple[list[str], list[CellResult | None]]]  # its names, and a cell for each column


def grids(cells: Sequence[CellResult]) -> list[Grid]:
    groups: dict[tuple[str, str], list[CellResult]] = {}
    for cell in cells:
        groups.setdefault((cell.subject, cell.device), []).append(cell)
    return [_grid(f"{subject}, on {device}", group) for (subject, device), group in groups.items()]


def word(cell: CellResult | None) -> str:
    """The verdict, in letters that tell a failure, a skip and a pass apart without colour."""
    if cell is None:
        return ""
    if cell.untestable:
        return f"cannot {cell.untestable}"
    if cell.failed:
        return "FAIL unexpected pass" if cell.verdict == "pass" else f"FAIL {cell.verdict}"
    return cell.verdict.value


def in_grid(cell: CellResult | None) -> str:
    return word(cell) + (", rehearsed" if cell and cell.rehearsed else "")


def conclusion(report: Report) -> str:
    failed, ran = [cell for cell in report.cells if cell.failed], sum(cell.ran for cell in report.cells)
    if len(by_variant(report.cells)) == 1 and not any(cell.asked for cell in report.cells):
        if failed:
            return verdict_on_failure(first_failures(report.cells)[0][0])[0]
        if is_sound(report.cells) and not report.incomplete:
            return verdict_on_pass(report.cells)
    if failed:
        links = list(dict.fromkeys(f"{cell.link} in {cell.subject}" for cell in failed if cell.link))
        more = f", and {len(links) - 3} more" if len(links) > 3 else ""
        broken = f" First broken {plural(len(links), 'link')}: {'; '.join(links[:3])}{more}." if links else ""
        return f"{f'{len(failed)} of {ran} cells' if ran > 1 else 'The one cell'} that ran failed.{broken}"
    if report.incomplete:
        return f"Incomplete: {report.incomplete[0]}"
    if unsure := sum(cell.is_inconclusive for cell in report.cells):
        return f"No cell failed, but for {unsure} of {ran} it is not known whether the model is the same."
    known = sum(cell.verdict == "xfail" for cell in report.cells)
    but = f", apart from {known} with a known fault" if known else ""
    skipped = f"; {len(report.cells) - ran} did not run" if ran < len(report.cells) else ""
    return f"{f'All {ran} cells' if ran > 1 else 'The one cell'} that ran passed{but}{skipped}."


def _grid(title: str, cells: list[CellResult]) -> Grid:
    axes = list(dict.fromkeys(axis for cell in cells for axis in cell.asked))
    layouts = sorted({x.layout for x in cells}, key=lambda x: ([None, *Parallel].index(x.parallel), x.ranks))
    # A variant's rows stay together, so that a change from one release to the next is read down a column.
    rows: dict[tuple[str, ...], dict[tuple[str, ...], dict[Layout, CellResult]]] = {}
    for cell in cells:
        names = (cell.name, cell.precision, *(_version(cell, axis) for axis in axes))
        rows.setdefault((cell.variant, cell.target, cell.dtype), {}).setdefault(names, {})[cell.layout] = cell
    columns = [f"{x.parallel} ×{x.ranks}" if x.parallel else "1 rank" for x in layouts]
    lines = [(list(names), [row.get(x) for x in layouts]) for own in rows.values() for names, row in own.items()]
    return Grid(title, ["variant", "precision", *axes], columns, lines)


def _version(cell: CellResult, axis: str) -> str:
    """Converter and runtime are set together or apart, so one form says nothing of the other."""
    is_set_in_another_form = any(x.startswith(f"{axis}.") or axis.startswith(f"{x}.") for x in cell.asked)
    is_used = axis.partition(".")[0] in cell.versions and not is_set_in_another_form
    return cell.asked.get(axis, "base" if is_used else "")
