"""Tries on a failed cell each hypothesis that could apply to it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from harness.compare.verdict import Verdict
from harness.errors import HarnessError
from harness.explain import experiments, folders, patterns
from harness.explain.reproducer import write_reproducer
from harness.explain.shrinking import from_a_length, shrink
from harness.explain.subject import Cause, Subject, Untested
from harness.report.model import CellResult, Report
from harness.report.text import first_failures
from harness.runner.cells import CaseRun
from harness.runner.pool import Pool
from harness.trace.trace import load_trace

Hypothesis = Callable[[Subject], Awaitable[Cause | None]]


@dataclass
class Explanation:
    cell: CellResult
    causes: list[Cause] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    untested: dict[str, str] = field(default_factory=dict)  # and why
    reproducer: Path | None = None


def to_explain(report: Report) -> list[CellResult]:
    """The cell nearest to each broken link. A known fault has a cause too."""
    known = {(cell.subject, cell.variant): cell for cell in reversed(report.cells) if cell.verdict is Verdict.XFAIL}
    return [cell for cell, _ in first_failures(report.cells) if cell.verdict.is_fault] + list(known.values())


async def explain(cell: CellResult, run: CaseRun, pool: Pool) -> Explanation:
    result, folder = Explanation(cell), run.settings.report_dir
    if not cell.trace:
        result.untested["every hypothesis"] = "the worker left no output"
        return result
    variant, reference = run.case.variants[cell.variant], run.prepared.reference
    if variant.converts:
        path = (await reference.conversion(variant, run.environments(variant)[0])).path
    else:
        path = Path(variant.path) if variant.path else await reference.folder()
    subject = Subject(cell, run, pool, await run.prepared.recorded(), load_trace(folder / cell.trace), path)

    async def from_shrinking(subject: Subject) -> Cause | None:
        shrunk = await shrink(subject)
        result.reproducer = await write_reproducer(subject, shrunk, folder / "explain")
        return from_a_length(shrunk)

    hypotheses = [*_hypotheses(subject), ("a fault that starts at a length", from_shrinking)]
    outcomes = await asyncio.gather(*(test(subject) for _, test in hypotheses), return_exceptions=True)
    for (name, _), outcome in zip(hypotheses, outcomes, strict=True):
        if isinstance(outcome, Untested | HarnessError):
            result.untested[name] = str(outcome).rstrip(".")
        elif isinstance(outcome, BaseException):
            raise outcome
        elif outcome:
            result.causes.append(outcome)
        else:
            result.ruled_out.append(name)
    return result


def _hypotheses(subject: Subject) -> Iterator[tuple[str, Hypothesis]]:
    if subject.cell.backend == "ctranslate2":
        yield "non-finite weights", folders.non_finite_weights
    if "float16" in subject.cell.computed.split("_"):
        yield "overflow", experiments.overflow
    if subject.cell.ranks > 1:
        yield "a module that differs from the one-rank run", experiments.module_astray
    yield "logits off by one factor", patterns.one_factor
    yield "an ignored option", experiments.ignored_option
    yield "one part of the vocabulary", patterns.few_slices
    yield "a fault of batching, caching, threads or an earlier request", patterns.one_way_of_serving
    if subject.cell.backend == "ctranslate2" and subject.variant.path:
        yield "a folder that differs from a fresh conversion", folders.unlike_a_fresh_conversion
