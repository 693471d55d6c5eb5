"""Tries on a failed cell each hypothesis that could apply to it."""

import asyncio
import contextlib
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from harness.case.case import Case
from harness.core.finding import FaultKind, Link, Verdict
from harness.explain import experiments, patterns
from harness.explain.explainer import Explainer, Hypothesis, Workaround
from harness.explain.reproducer import write_reproducer
from harness.explain.shrinking import from_a_length, from_the_second_row, shrink
from harness.explain.subject import Cause, Subject, Untested, subject_of
from harness.report.model import CellResult, Report
from harness.report.text import first_failures
from harness.report.words import leading_fault
from harness.runner.cells import CaseRun
from harness.runner.run import Run
from harness.support.errors import HarnessError


@dataclass
class Explanation:
    cell: CellResult
    causes: list[Cause] = field(default_factory=list)
    named: list[str] = field(default_factory=list)  # causes that its checks have found already
    ruled_out: list[str] = field(default_factory=list)
    untested: dict[str, str] = field(default_factory=dict)  # and why
    workarounds: list[Workaround] = field(default_factory=list)
    reproducer: Path | None = None


def to_explain(report: Report) -> list[CellResult]:
    """The cell nearest to each broken link. A known fault has a cause too."""
    known = {(cell.subject, cell.variant): cell for cell in reversed(report.cells) if cell.verdict is Verdict.XFAIL}
    return [cell for cell, _ in first_failures(report.cells) if cell.verdict.is_fault] + list(known.values())


async def explain(cell: CellResult, run: CaseRun) -> Explanation:
    result, folder = Explanation(cell), run.settings.report_dir
    if not run.prepared.drivers[cell.variant].can_be_explained:  # its checks have tried all that its answers tell apart
        result.named = list(dict.fromkeys(str(x.reason) for x in cell.probes if x.verdict.is_fault))
        return result
    if not cell.trace:
        result.untested["every hypothesis"] = "the worker left no output"
        return result
    try:
        subject = await subject_of(cell, run)
    except Untested as why:
        result.untested["every hypothesis about its output"] = str(why)
        return result

    explainer: Explainer = pkgutil.resolve_name(subject.variant.engine.explainer)(subject)
    shrinking = asyncio.ensure_future(shrink(subject))

    async def at_a_length(subject: Subject) -> Cause | None:
        shrunk = await shrinking
        result.reproducer = await write_reproducer(subject, shrunk, await explainer.script(shrunk), folder / "explain")
        return from_a_length(shrunk)

    async def in_one_way_of_serving(subject: Subject) -> Cause | None:
        with contextlib.suppress(Untested):
            if cause := from_the_second_row(await shrinking):
                return cause
        return await patterns.one_way_of_serving(subject)

    hypotheses = [
        *explainer.first_hypotheses(),
        *_of_every_engine(subject),
        *explainer.last_hypotheses(),
        ("a fault of batching, caching, threads or an earlier request", in_one_way_of_serving),
        ("a fault that starts at a length", at_a_length),
    ]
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
    if any(probe.verdict.is_fault for probe in cell.probes) and (ways := explainer.workarounds()):
        result.workarounds = [way async for way in ways]
    return result


async def name_cheap_causes(running: Run) -> None:
    """Adds the causes that a trace settles, and for a small model at hand, an option that is ignored."""
    for cell, _ in first_failures(running.report.cells):
        if not cell.trace or not (fault := leading_fault(cell)) or fault.kind is not FaultKind.NUMBERS:
            continue
        (run,) = (each for each in running.case_runs if each.case.name == cell.case)
        tests = [patterns.one_factor, patterns.few_slices, patterns.one_way_of_serving]
        if run.prepared.reference.is_here and not (run.prepared.shape and run.prepared.shape.is_large):
            tests += [experiments.ignored_option] if cell.suspects != [Link.SHARDING] else []
        for test in tests:
            with contextlib.suppress(Untested, HarnessError):
                is_needless = cell.causes and test is experiments.ignored_option
                if not is_needless and (cause := await test(await subject_of(cell, run))):
                    cell.causes.append(cause.line)


def _of_every_engine(subject: Subject) -> Iterator[Hypothesis]:
    if "float16" in subject.cell.computed.split("_"):
        yield "overflow", experiments.overflow
    yield "logits off by one factor", patterns.one_factor
    if not subject.sound_on_one_rank:
        yield "an ignored option", experiments.ignored_option
    yield "one part of the vocabulary", patterns.few_slices


def run_and_name_causes(running: Run, case: Case) -> Report:
    """What `check` does."""
    if (report := running.run_cases([case])).finished and any(cell.is_broken for cell in report.cells):
        with running.guarded():
            running.pool.wait(name_cheap_causes(running))
        running.publish()
    return report
