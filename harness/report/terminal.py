"""The live display, and the closing table."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from harness.compare.logits import times
from harness.core.finding import FaultKind, Link, Verdict
from harness.report import comparison
from harness.report.grid import CPU_ONLY, REHEARSED, grids, in_grid, word
from harness.report.model import CellResult, Report
from harness.report.text import (
    by_variant,
    failure_text,
    first_failures,
    gap_lines,
    is_sound,
    known_fault_text,
    other_failures_text,
    pass_text,
    probe_line,
    scope_line,
)
from harness.report.words import VERDICTS, leading_fault
from harness.support.spelling import counted, duration, one_line

if TYPE_CHECKING:
    from harness.cluster.commands import Activity

_STYLES = {Verdict.PASS: "green", Verdict.SKIP: "yellow", Verdict.XFAIL: "magenta", Verdict.INCONCLUSIVE: "bold yellow"}

Row = Sequence[str | Text]

_QUIET_SECONDS = 5
_HEADER = ("", "precision", "ranks", "device", "verdict", "error", "KL", "changed")
_FLOAT32_LEGEND = (
    "float32: the same file, computed in float32. That rounds far less, so the same fault is a larger multiple there."
)
_ERROR_LEGEND = "error: how far its log-probabilities are off. Rounding in that precision explains up to 1×."
_NO_FIGURES_LEGEND = "A row with no figures: its log-probabilities keep to their limit, and the fault is told above."
_DISTANCE_LEGEND = (
    "KL: its divergence from the reference. changed: how often its likeliest token is another. Both include rounding, "
    "and come from one probe of the text prompts, so another probe's fault may not show in them."
)
_REHEARSED_LEGEND = "rehearsed: the engine's code for several GPUs ran on the CPU."


def say(text: str | Text = "", style: str = "", *, stderr: bool = False) -> None:
    """One line. A newline at its start leaves a blank line, and any other is shown as text."""
    # An indented sentence is wrapped between words. A table's row is not, nor a command, which gets copied.
    wrap = isinstance(text, str) and text.removeprefix("\n").startswith("  ") and text.endswith(".")
    console = Console(stderr=stderr, highlight=False)
    if isinstance(text, str):
        if text.startswith("\n"):
            console.print()
        text = Text(one_line(text.removeprefix("\n")), style)
    if wrap and console.is_terminal:
        indent = len(text.plain) - len(text.plain.lstrip(" "))
        for number, line in enumerate(text[indent:].wrap(console, max(console.width - indent - 2, 20))):
            line.rstrip()
            console.print(Text(" " * (indent + 2 if number else indent)) + line, soft_wrap=True)
    else:
        console.print(text, soft_wrap=True)


def say_lines(lines: Iterable[str], style: str = "") -> None:
    for line in lines:
        say(line, style)


def show_table(header: Row, rows: Iterable[Row]) -> None:
    """Plain columns that never wrap or cut: the last one may be long, and logs have no width."""

    def plain(row: Row) -> list[Text]:
        return [cell if isinstance(cell, Text) else Text(one_line(cell)) for cell in row]

    table = Table(*(Column(title) for title in plain(header)), box=None, header_style="dim", padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*plain(row))
    for line in Console(width=sys.maxsize).render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        say(text)


def verdict_text(cell: CellResult) -> Text:
    return Text(word(cell), "bold red" if cell.failed else _STYLES[cell.verdict])


class Display:
    """A bar on a terminal. In a log, or under mpirun, a line for each step and each verdict."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        columns = (SpinnerColumn(), BarColumn(20), TaskProgressColumn(), TimeElapsedColumn())
        self._bar = Progress(
            *columns,
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
            refresh_per_second=4,
        )
        self._row, self._cells, self._judged = self._bar.add_task("", total=None), 0, 0
        self._steps: dict[str, TaskID] = {}  # a bar for each task that runs
        self._next_line: dict[str, float] = {}  # by task: after how many seconds the log hears of it again

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def expect(self, cells: int) -> None:
        self._cells = cells
        self._count(0)

    def running(self, activities: Sequence["Activity"]) -> None:
        for label in self._steps.keys() - {activity.label for activity in activities}:
            self._bar.remove_task(self._steps.pop(label))
        for activity in activities:
            if activity.label not in self._steps:
                self._steps[activity.label] = self._bar.add_task("", total=1)
            self._bar.update(
                self._steps[activity.label], completed=activity.share, description=one_line(_doing(activity))
            )
        for activity in activities if self._bar.disable else ():
            if activity.seconds >= self._next_line.get(activity.label, 0 if activity.is_slow else _QUIET_SECONDS):
                self._next_line[activity.label] = activity.seconds + min(max(_QUIET_SECONDS, activity.seconds / 2), 60)
                self.note(_doing(activity, in_a_log=True))

    def note(self, text: str) -> None:
        self._console.print(Text(one_line(text)), soft_wrap=True)

    def result(self, cell: CellResult) -> None:
        self._count(1)
        if self._bar.disable and cell.ran:
            self.note(f"{cell.title}: {cell.verdict}")

    def _count(self, more: int) -> None:
        self._judged += more
        text = f"{self._judged} of {counted(self._cells, 'check')} done"
        self._bar.update(self._row, total=self._cells, completed=self._judged, description=text)


def _doing(activity: "Activity", *, in_a_log: bool = False) -> str:
    text, stage = activity.label, activity.stage
    if not activity.doing:
        text += f": {stage or 'starting'}"
    elif stage not in ("", "starting", "importing", activity.doing):
        text += f", {stage}"
    is_long = activity.seconds >= _QUIET_SECONDS
    parts = [f"{duration(activity.seconds)} so far"] if in_a_log and is_long else []
    percent = round(100 * activity.share)
    parts += [f"{percent}% done"] if in_a_log and is_long and 0 < percent < 100 else []
    # A step that has outlasted its estimate has none.
    parts += [f"about {duration(activity.left)} left"] if is_long and activity.left and activity.left >= 1 else []
    return f"{text} ({', '.join(parts)})" if parts else text


def show_report(report: Report, *, verbose: bool = False, folder: Path | None = None) -> None:
    if report.changes is not None:
        say("\nSince the last run", "bold")
        say_lines([f"  {x.kind}: {x.cell}: {x.text}" for x in report.changes] or ["  Nothing changed."])
    in_a_matrix = any(cell.asked for cell in report.cells)
    _show_verdicts(report.cells, passes_too=not in_a_matrix)
    if in_a_matrix:
        _show_grids(report)
    elif rows := comparison.compared(report.cells):
        _show_comparison(rows, report.notes)
    else:
        _show_cases(report.cells)
        for note in report.notes:
            say(f"\n{note}")
    for cell in (cell for cell in report.cells if verbose and cell.probes):
        say(f"\n{cell.title}")
        say_lines(f"  {probe_line(probe)}" for probe in cell.probes)
        say_lines(f"  Harmless: {', '.join(names)} ({reason})." for reason, names in cell.harmless.items())
    if folder:
        say(f"\nReport: {folder / 'report.html'}", "dim")
    show_ending(report)
    for cell, _ in first_failures(report.cells):
        is_named = cell.causes or ((fault := leading_fault(cell)) and fault.kind is FaultKind.FILES)
        if cell.cure and cell.cure.is_tested:
            continue
        if cell.explain and cell.tests is Link.MODEL:
            say_lines([] if cell.causes or cell.ruled_out else [f"Find the cause: {cell.explain}"])
        elif cell.explain and cell.files_only:
            say(f"To run the model too, and get a script that shows it: {cell.explain}")
        elif cell.explain:
            say(f"{'For more, and a script that shows it' if is_named else 'Find the cause'}: {cell.explain}")


def show_block(text: str, style: str) -> None:
    head, _, body = text.partition("\n")
    say(f"\n{head}", f"bold {style}")
    say_lines(body.split("\n"))


def _show_verdicts(cells: Sequence[CellResult], *, passes_too: bool) -> None:
    for cell, others in first_failures(cells):
        show_block(failure_text(cell, with_verdict=False), "red")
        if others:
            say(f"  {other_failures_text(cell, others)}")
    known = [cell for cell in cells if cell.verdict is Verdict.XFAIL]
    for _, alike in itertools.groupby(known, key=lambda cell: (cell.subject, cell.variant, cell.reason)):
        show_block(known_fault_text(next(alike)), "magenta")
    for own in by_variant(cells) if passes_too else ():
        if is_sound(own):
            text, is_the_same = pass_text(own)
            show_block(text, "green" if is_the_same else "yellow")


def _show_cases(cells: Sequence[CellResult]) -> None:
    for subject, grouped in itertools.groupby(cells, key=lambda cell: cell.subject):
        own = list(grouped)
        say(f"\n{subject}", "bold")
        columns = zip(_HEADER, *map(_row, own), strict=True)
        header, *rows = zip(*(column for column in columns if any(column[1:])), strict=True)
        show_table(header, rows)
        _show_notes(own)
    _show_legend(cells)
    if any(cell.dtype == "float32" and set(cell.stored) - {"float32"} for cell in cells):
        say(f"  {_FLOAT32_LEGEND}", "dim")
    if any(cell.shown_error is not None for cell in cells):
        say(f"  {_ERROR_LEGEND}", "dim")
    if any(map(_fails_despite_its_figures, cells)):
        say(f"  {_NO_FIGURES_LEGEND}", "dim")
    if any(cell.kl is not None and not _fails_despite_its_figures(cell) for cell in cells):
        say(f"  {_DISTANCE_LEGEND}", "dim")
    if any(cell.rehearsed for cell in cells):
        say(f"  {_REHEARSED_LEGEND}", "dim")


def _show_legend(cells: Sequence[CellResult]) -> None:
    shown = {cell.verdict for cell in cells}
    say_lines((f"  {verdict}: {meaning}." for verdict, meaning in VERDICTS.items() if verdict in shown), "dim")


def _show_comparison(rows: Sequence[comparison.ComparedRow], notes: Sequence[str]) -> None:
    say(f"\n{rows[0].cell.subject}, on {rows[0].cell.device}", "bold")
    for header, body in comparison.tables(rows):
        show_table(header, body)
        say()
    _show_notes([row.cell for row in rows])
    _show_legend([row.failure or row.cell for row in rows])
    say_lines((f"  {line}" for line in [*comparison.method(rows), *notes]), "dim")


def _show_grids(report: Report) -> None:
    for grid in grids(report.cells):
        say(f"\n{grid.title}", "bold")
        rows = [
            [*names, *(Text(in_grid(x), verdict_text(x).style) if x else "" for x in cells)]
            for names, cells in grid.rows
        ]
        show_table([*grid.headings, *grid.columns], rows)
    skipped = [cell for cell in report.cells if not cell.ran]
    reasons = [f"{x.subject}, {x.libraries}: {x.reason}" if x.untestable else f"Skipped: {x.reason}" for x in skipped]
    for (subject, variant), grouped in itertools.groupby(report.cells, key=lambda x: (x.subject, x.variant)):
        texts = {x.title: " ".join(gap_lines([x])) for x in grouped if x.ran}
        if len(set(texts.values())) == 1:
            texts = {f"{subject} · {variant}": next(iter(texts.values()))}
        reasons += [f"{title}: {text}" for title, text in texts.items() if text]
    batched = [probe for cell in report.cells for probe in cell.probes if probe.subject == "batched"]
    scored = any(probe.ratios and "slice" not in probe.ratios for probe in batched)
    say()
    _show_legend(report.cells)
    for line in dict.fromkeys([*reasons, *report.notes]):
        say(line, "dim")
    if any(cell.rehearsed for cell in report.cells):
        say(REHEARSED, "dim")
    if scored:
        say("A release that gives no whole logits is judged by the forced token's score only.", "dim")
    if any(cell.device == "cpu" for cell in report.cells):
        say(CPU_ONLY, "dim")


def show_ending(report: Report) -> None:
    say()
    for reason in report.incomplete:
        say(f"Incomplete: {reason}", "yellow")
    say(report.tally(), ("bold green", "bold red", "bold red", "bold yellow")[report.exit_status])


def _remarks(cell: CellResult, *, has_a_block: bool) -> list[str]:
    """`has_a_block`: its variant's verdict, above the table, has told what was left out."""
    if not cell.ran:
        return [] if has_a_block and not cell.is_impossible else [f"Skipped: {cell.reason.rstrip('.')}."]
    sharded = [f"{x.reason}." for x in cell.probes if x.subject == "sharded" and x.verdict is Verdict.PASS]
    rounded = [dtype for dtype in cell.stored if dtype != "float32"]
    stored = [f"Stored as {', '.join(rounded)}."] if rounded and not cell.file_type else []
    left_out = [] if cell.failed or has_a_block else [*gap_lines([cell]), scope_line([cell])]
    return [*sharded, *stored, *filter(None, [*left_out, *cell.notes])]


def _fails_despite_its_figures(cell: CellResult) -> bool:
    """Its figures would mislead: a penalty changes a server's answers, and none of its likeliest tokens."""
    return cell.is_broken and cell.used is not None and cell.used <= 1


def _row(cell: CellResult) -> Row:
    device = "rehearsed" if cell.rehearsed else cell.device
    figures = (
        "" if cell.shown_error is None else _multiple(cell.shown_error),
        "" if cell.kl is None else f"{cell.kl:.1e}",
        "" if cell.changed_tokens is None else f"{cell.changed_tokens:.0%}",
    )
    return (
        cell.name,
        cell.precision,
        cell.layout.id.replace("-", " "),
        "" if cell.files_only else device,
        verdict_text(cell),
        *(("", "", "") if _fails_despite_its_figures(cell) else figures),
    )


def _multiple(used: float) -> str:
    return f"{used:.2f}×" if used <= 1 else times(used)


def _show_notes(cells: Sequence[CellResult]) -> None:
    holders: dict[str, list[CellResult]] = {}
    for variant in by_variant(cells):
        for cell in variant:
            for note in _remarks(cell, has_a_block=is_sound(variant)):
                holders.setdefault(note, []).append(cell)
    for note, own in holders.items():
        say(f"  {note}" if len(own) == len(cells) else f"  {_named(own, cells)}: {note}", "dim")


def _named(own: Sequence[CellResult], cells: Sequence[CellResult]) -> str:
    """These cells, with the ranks left out where they tell none apart."""
    names = []
    for cell in own:
        alike = [x for x in cells if (x.variant, x.dtype) == (cell.variant, cell.dtype)]
        every_rank = all(any(x is each for each in own) for x in alike)
        names.append(
            cell.variant_and_dtype + ("" if every_rank else f" on {cell.layout}" if cell.ranks > 1 else ", unsplit")
        )
    return ", ".join(dict.fromkeys(names))
