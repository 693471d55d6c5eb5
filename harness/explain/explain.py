"""Tries on a failed cell each hypothesis that could apply to it, and then the cures."""

import asyncio
import contextlib
import math
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from harness.case.case import Case
from harness.core.cell import Cell, Scope
from harness.core.finding import FaultKind, Link, Verdict
from harness.explain import experiments, patterns, weights
from harness.explain.cures import try_cures
from harness.explain.explainer import Explainer, Hypothesis, Workaround
from harness.explain.reproducer import write_reproducer
from harness.explain.servers.hypotheses import server_hypotheses
from harness.explain.shrinking import from_a_length, from_the_second_row, shrink
from harness.explain.subject import Cause, Subject, Test, Untested, subject_of
from harness.report.model import Attempt, CellResult, Cure, Report
from harness.report.text import first_failures
from harness.runner.cells import CaseRun
from harness.runner.run import Run
from harness.support.errors import HarnessError

_FROM_THE_TRACE = (patterns.one_factor, patterns.few_slices, patterns.one_way_of_serving)


@dataclass
class Explanation:
    cell: CellResult
    causes: list[Cause] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    untested: dict[str, str] = field(default_factory=dict)  # and why
    workarounds: list[Workaround] = field(default_factory=list)
    reproducer: Path | None = None

    async def test(self, hypotheses: list[tuple[str, Test]]) -> None:
        """A hypothesis without a name gives only a clue, and rules nothing out."""
        outcomes = await asyncio.gather(*(test() for _, test in hypotheses), return_exceptions=True)
        for (name, _), outcome in zip(hypotheses, outcomes, strict=True):
            if isinstance(outcome, Untested | HarnessError):
                self.untested[name] = str(outcome).rstrip(".")
            elif isinstance(outcome, BaseException):
                raise outcome
            elif outcome:
                self.causes.append(outcome)
            elif name:
                self.ruled_out.append(str(name))

    def add_to_its_cell(self) -> None:
        cell, is_found = self.cell, any(not cause.is_a_clue for cause in self.causes)
        cell.causes = [cause.line for cause in self.causes]
        cell.ruled_out = [] if is_found else self.ruled_out
        cell.suggestion = next((cause.advice for cause in self.causes if cause.advice), "")
        cell.by_layer = next((cause.plot for cause in self.causes if cause.plot), None)
        if way := next((way for way in self.workarounds if way.works), None):
            rest = "Beam search stays wrong, and every other probe passes" if way.still_wrong else "Every probe passes"
            after = f"{way.after:.2g}" if math.isfinite(way.after) else "no finite output"
            text = f"{way.change}. On {cell.ranks} ranks the largest error is then {after}. {rest}."
            cell.cure = Cure(attempt=Attempt.WORKAROUND, text=text, is_tested=True)


def to_explain(report: Report) -> list[CellResult]:
    """The cell nearest to each broken link. A known fault has a cause too."""
    known = {(cell.subject, cell.variant): cell for cell in reversed(report.cells) if cell.verdict is Verdict.XFAIL}
    failed = [cell for cell, _ in first_failures(report.cells) if cell.verdict.is_fault]
    return [*failed, *known.values()]


def is_of_images(cell: CellResult) -> bool:
    """The findings on images name their own causes, and every hypothesis here is about text."""
    return {probe.link for probe in cell.probes if probe.verdict.is_fault} == {Link.IMAGES}


async def explain(cell: CellResult, run: CaseRun, *, is_thorough: bool = True) -> Explanation:
    """A search that is not thorough leaves out the shrinking, the reproducer and the workarounds."""
    result = Explanation(cell)
    if Link.WEIGHTS in cell.broken_links:
        files = await run.open(Cell(cell.variant, cell.dtype, scope=Scope.FILES))
        await result.test([("", partial(weights.wrong_weights, await files.driver.with_files_examined(files)))])
    if not run.prepared.drivers[cell.variant].can_be_explained:
        if evidence := run.evidence_of(cell):
            await result.test(list(server_hypotheses(run.run_of(cell)[0], evidence)))
        result.causes = [cause for cause in result.causes if not cause.is_a_clue] or result.causes
        return result
    try:
        if not cell.trace:
            raise Untested("the model gave no output")
        subject = await subject_of(cell, run)
    except Untested as why:
        result.untested["every hypothesis about its output"] = str(why)
        return result
    explainer: Explainer = pkgutil.resolve_name(subject.variant.engine.explainer)(subject)
    hypotheses = [*explainer.first_hypotheses(), *_of_every_engine(explainer)]
    if is_thorough:
        hypotheses += [*explainer.last_hypotheses(), *_by_shrinking(explainer, result)]
    else:
        hypotheses += [("", patterns.one_way_of_serving)]
    await result.test([(name, partial(test, subject)) for name, test in hypotheses])
    if is_thorough and any(probe.verdict.is_fault for probe in cell.probes) and (ways := explainer.workarounds()):
        result.workarounds = [way async for way in ways]
    return result


def _of_every_engine(explainer: Explainer) -> Iterator[Hypothesis]:
    subject = explainer.subject
    if "float16" in subject.cell.computed.split("_"):
        yield "overflow", experiments.overflow
    yield "logits off by one factor", patterns.one_factor
    if not subject.sound_on_one_rank:
        yield "an ignored option", experiments.ignored_option
        yield "an input that is changed or ignored", experiments.changed_input
        yield "weights whose rows are in a wrong order", weights.wrong_order
        yield "a module that differs in one forward pass", explainer.first_module
    yield "one part of the vocabulary", patterns.few_slices
    yield "", patterns.only_in_generation


def _by_shrinking(explainer: Explainer, result: Explanation) -> Iterator[Hypothesis]:
    shrinking = asyncio.ensure_future(shrink(explainer.subject))

    async def at_a_length(subject: Subject) -> Cause | None:
        shrunk, folder = await shrinking, subject.run.settings.report_dir / "explain"
        result.reproducer = await write_reproducer(subject, shrunk, await explainer.script(shrunk), folder)
        return from_a_length(shrunk)

    async def in_one_way_of_serving(subject: Subject) -> Cause | None:
        with contextlib.suppress(Untested):
            if cause := from_the_second_row(await shrinking):
                return cause
        return await patterns.one_way_of_serving(subject)

    yield "a fault of batching, caching, threads or an earlier request", in_one_way_of_serving
    yield "a fault that starts at a length", at_a_length


def explain_thoroughly(running: Run, cell: CellResult) -> Explanation:
    """What `explain` does for one cell."""
    run = _run_of(running, cell)
    (result := running.pool.wait(explain(cell, run))).add_to_its_cell()
    try_cures(running, run, cell, is_thorough=True)
    cell.explain = ""
    return result


def run_and_name_causes(running: Run, case: Case) -> Report:
    """What `check` does."""
    if (report := running.run_cases([case])).finished and any(cell.is_broken for cell in report.cells):
        with running.guarded():
            for cell in (cell for cell, _ in first_failures(report.cells) if cell.is_broken and not is_of_images(cell)):
                with contextlib.suppress(HarnessError):
                    _explain_cheaply(running, cell)
        running.publish()
    return report


def _explain_cheaply(running: Run, cell: CellResult) -> None:
    """For a large model, or without the reference, only what takes no run of a model."""
    run, wait = _run_of(running, cell), running.pool.wait
    reference, kinds = run.prepared.reference, {probe.kind for probe in cell.probes if probe.verdict.is_fault}
    is_small = reference.is_here and not wait(reference.shape()).is_large
    if is_small and (kinds & {FaultKind.NUMBERS, FaultKind.SERVER} or Link.WEIGHTS in cell.broken_links):
        wait(explain(cell, run, is_thorough=False)).add_to_its_cell()
    elif cell.trace and FaultKind.NUMBERS in kinds:
        wait(_from_the_trace(cell, run)).add_to_its_cell()
    if reference.path or reference.seeded:
        try_cures(running, run, cell, is_thorough=False, may_run=is_small)


async def _from_the_trace(cell: CellResult, run: CaseRun) -> Explanation:
    result = Explanation(cell)
    with contextlib.suppress(Untested):
        subject = await subject_of(cell, run)
        await result.test([("", partial(test, subject)) for test in _FROM_THE_TRACE])
    return result


def _run_of(running: Run, cell: CellResult) -> CaseRun:
    return next(run for run in running.case_runs if run.case.name == cell.case)
