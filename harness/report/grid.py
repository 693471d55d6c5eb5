"""The grid of versions × variant, dtype and ranks, and the conclusion. Every form of report shows both."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.report.model import CellResult, Report
from harness.report.text import by_variant, first_failures, is_sound
from harness.report.words import verdict_on_failure, verdict_on_pass
from harness.support.spelling import plural

CPU_ONLY = "A pass on the CPU says nothing about CUDA."
REHEARSED = "A rehearsed cell ran the engine's multi-GPU code on the CPU, without its CUDA kernels and NCCL."


@dataclass(frozen=True)
class Grid:
    title: str
    axes: list[str]
    columns: list[str]
    rows: list[tuple[list[str], list[CellResult | None]]]  # the versions, and a cell for each column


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
        return f"FAIL {cell.verdict}"
    return cell.verdict.value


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
    by_column: dict[str, dict[frozenset[tuple[str, str]], CellResult]] = {}
    rehearsed = {(cell.variant, cell.dtype, cell.ranks) for cell in cells if cell.rehearsed}
    for cell in cells:
        column = f"{cell.name} {cell.precision}" + (f" ×{cell.ranks}" if cell.ranks > 1 else "")
        if (cell.variant, cell.dtype, cell.ranks) in rehearsed:
            column += " rehearsed"
        by_column.setdefault(column, {})[frozenset(cell.asked.items())] = cell
    # A cell that uses only some of the packages stands in every row that has its versions.
    asked = list(dict.fromkeys(frozenset(cell.asked.items()) for cell in cells))
    rows = [row for row in asked if not any(row < other for other in asked)]
    axes = list(dict.fromkeys(axis for cell in cells for axis in cell.asked))

    def fitting(row: frozenset[tuple[str, str]], column: str) -> CellResult | None:
        return by_column[column].get(max((x for x in by_column[column] if x <= row), key=len, default=row))

    def version(row: dict[str, str], axis: str) -> str:
        # Converter and runtime are set together or apart, so one form says nothing of the other.
        otherwise = any(x.startswith(f"{axis}.") or axis.startswith(f"{x}.") for x in row)
        return row.get(axis, "" if otherwise else "base")

    lines = [([version(dict(row), axis) for axis in axes], [fitting(row, x) for x in by_column]) for row in rows]
    return Grid(title, axes, list(by_column), lines)
