"""The table of `harness compare`, its plot, and its word diffs."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness.compare.quality import Quality
from harness.report.exhibits import Cost, OutputRow, Score
from harness.report.grid import word
from harness.report.model import CellResult
from harness.report.scores import share_interval

MOST_DIFFS = 200  # a row; outputs.csv has all
_METHOD = (
    "Brackets hold 95% intervals over the prompts.",
    "Speed is that of one request at a time, after a warm-up. Latency is the median.",
)
_ON_TEXT = "KL, top tokens and perplexity are measured on {:,} tokens of the text, and its passages give the interval."
_ON_PROMPTS = "KL, top tokens and perplexity are measured on {:,} tokens of the reference's outputs."
_AGAINST_EXPECTED = "Against the expected texts, the second figure is the difference from the reference's own score."


@dataclass(frozen=True)
class ComparedRow:
    """One precision or artifact."""

    cell: CellResult
    cost: Cost
    failure: CellResult | None  # of its variant, whose float32 cell is the sharper one

    @property
    def name(self) -> str:
        return self.cell.variant_and_dtype + (f" on {self.cell.layout}" if self.cell.ranks > 1 else "")

    @property
    def verdict(self) -> str:
        return word(self.failure or self.cell)


def compared(cells: Sequence[CellResult]) -> list[ComparedRow]:
    def failure(cell: CellResult) -> CellResult | None:
        exact = (cell.subject, cell.variant, "float32", 1)
        own = [x for x in cells if x is cell or (x.subject, x.variant, x.dtype, x.ranks) == exact]
        return next((x for x in own if x.failed), None)

    return [ComparedRow(cell, cell.cost, failure(cell)) for cell in cells if cell.cost]


def method(rows: Sequence[ComparedRow]) -> list[str]:
    has_expected = any(score.of_reference is not None for row in rows for score in row.cost.scores)
    lines = [*_METHOD, _AGAINST_EXPECTED] if has_expected else list(_METHOD)
    if measured := next((row.cell.quality for row in rows if row.cell.quality and row.cell.quality.tokens), None):
        lines.append((_ON_TEXT if measured.on_text else _ON_PROMPTS).format(measured.tokens))
    return lines


def tables(rows: Sequence[ComparedRow]) -> list[tuple[list[str], list[list[str]]]]:
    """Outputs, distributions, and then cost: each fits 80 columns."""
    what = next((row.cell.effect.what for row in rows if row.cell.effect), "outputs")
    measures = list(dict.fromkeys((x.measure, x.against) for row in rows for x in row.cost.scores))
    headings = [f"{measure} vs {against}" for measure, against in measures]
    quality = [
        [row.name, row.verdict, _changed(row.cell), *(_score(row.cost.scores, *measure) for measure in measures)]
        for row in rows
    ]
    distances = [
        [row.name, *_distances(row.cell.quality)] for row in rows if row.cell.quality and row.cell.quality.tokens
    ]
    cost = [[row.name, *_costs(row.cost)] for row in rows]
    return [
        (["", "verdict", f"{what} changed", *headings], quality),
        *([(["", "mean KL", "99th pct.", "same top", "perplexity"], distances)] if distances else []),
        (["", "tokens/s", "latency", "peak memory", "on disk"], cost),
    ]


def plot(rows: Sequence[ComparedRow]) -> list[object]:
    """The name of the measure, and each row's name, speed, score and interval."""
    scored = [(row, row.cost.scores[0]) for row in rows if row.cost.scores and row.cost.tokens_per_second]
    points = [[row.name, row.cost.tokens_per_second, x.value, x.interval or (x.value, x.value)] for row, x in scored]
    return [f"{scored[0][1].measure} against the reference", points] if scored else []


def worst_diffs(cell: CellResult) -> list[tuple[OutputRow, list[tuple[str, str]]]]:
    """Each changed output, as stretches that are "equal", "deleted" or "inserted"."""
    matchers = [(row, _matcher(row)) for row in cell.outputs if row.changed]
    matchers.sort(key=lambda pair: pair[1][0].ratio())
    return [(row, _stretches(*matcher)) for row, matcher in matchers[:MOST_DIFFS]]


def _matcher(row: OutputRow) -> tuple[difflib.SequenceMatcher[str], list[str], list[str]]:
    before, after = (re.findall(r"\s*\S+", f" {text}") for text in (row.reference_output, row.output))
    return difflib.SequenceMatcher(None, before, after, autojunk=False), before, after


def _stretches(matcher: difflib.SequenceMatcher[str], before: list[str], after: list[str]) -> list[tuple[str, str]]:
    stretches = []
    for tag, first, last, start, end in matcher.get_opcodes():
        stretches.append(("equal" if tag == "equal" else "deleted", "".join(before[first:last])))
        if tag != "equal":
            stretches.append(("inserted", "".join(after[start:end])))
    return [(kind, text) for kind, text in stretches if text]


def _changed(cell: CellResult) -> str:
    if not cell.effect:
        return ""
    low, high = share_interval(cell.effect)
    return f"{cell.effect.changed} of {cell.effect.of} [{100 * low:.0f}–{high:.0%}]"


def _score(scores: Sequence[Score], measure: str, against: str) -> str:
    if not (score := next((x for x in scores if (x.measure, x.against) == (measure, against)), None)):
        return ""
    if score.of_reference is not None:
        interval = " [{:+.1f}, {:+.1f}]".format(*score.interval) if score.interval else ""
        return f"{score.value:.1f}, {score.value - score.of_reference:+.1f}{interval}"
    interval = " [{:.1f}, {:.1f}]".format(*score.interval) if score.interval else ""
    return f"{score.value:.6f}" if measure == "worst cosine" else f"{score.value:.1f}{interval}"


def _distances(quality: Quality) -> list[str]:
    interval = " [{:.2g}, {:.2g}]".format(*quality.kl_interval) if quality.kl_interval else ""
    perplexity = f"{quality.perplexity:.5g} ({quality.perplexity / quality.reference_perplexity - 1:+.1%})"
    return [f"{quality.kl:.3g}{interval}", f"{quality.kl_p99:.3g}", f"{1 - quality.changed_tokens:.1%}", perplexity]


def _costs(cost: Cost) -> list[str]:
    sizes = [f"{count / 2**20:,.0f} MiB" if count else "" for count in (cost.peak_bytes, cost.disk_bytes)]
    if cost.tokens_per_second is None or cost.latency is None:
        return ["", "", *sizes]
    return [f"{cost.tokens_per_second:,.1f}", f"{1000 * cost.latency:,.1f} ms", *sizes]
