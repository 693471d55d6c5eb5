"""One page that holds everything, its plotting library included, and so works offline."""

import importlib.util
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from harness.compare.logits import share_of_limit
from harness.report import comparison
from harness.report.chain import chain_of, weights_map
from harness.report.grid import CPU_ONLY, conclusion, grids, in_grid, word
from harness.report.model import CellResult, Report
from harness.report.text import by_variant, fault_lines, first_failures, gap_lines, known_fault_lines, scope_line
from harness.report.words import verdict_on_failure
from harness.support.spelling import printable, sentence


def as_html(report: Report) -> str:
    numbers = {id(cell): number for number, cell in enumerate(report.cells)}
    of_variant = {(own[0].subject, own[0].variant): own for own in by_variant(report.cells)}
    return _template().render(
        report=report,
        conclusion=conclusion(report),
        grids=grids(report.cells),
        in_grid=in_grid,
        opened={numbers[id(cell)] for cell, _ in first_failures(report.cells)[:3]},
        cpu_only=CPU_ONLY if any(cell.device == "cpu" for cell in report.cells) else "",
        number=lambda cell: numbers[id(cell)],
        word=word,
        verdict_on_failure=verdict_on_failure,
        chain_of=lambda cell: chain_of(cell, of_variant[cell.subject, cell.variant]),
        weights_map=weights_map,
        comparison=comparison,
        compared=comparison.compared(report.cells),
        fault_lines=fault_lines,
        known_fault_lines=known_fault_lines,
        gap_lines=gap_lines,
        scope_line=scope_line,
        sentence=sentence,
        state=_state,
        share=share_of_limit,
        mebibytes=lambda count: f"{count / 2**20:,.0f} MiB" if count else "",
        plotly=Markup(_plotly()),
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("report.html")


def _state(cell: CellResult) -> str:
    return "fail" if cell.failed else cell.verdict.value


def _plotly() -> str:
    """Read from the package and not imported: the browser draws a plot only when its cell is opened."""
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
