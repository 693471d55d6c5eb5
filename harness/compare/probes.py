"""Judges the runs of a backend's probes, on each of a cell's ranks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from harness.compare.expectation import Expectation, NoExpectation
from harness.compare.logits import compare_logits, expected_sketches, not_finite
from harness.compare.routes import compare_own_routes
from harness.core.check import Evidence
from harness.core.finding import FaultKind, Finding, Probe, SkipCause, Verdict, gravest, skipped
from harness.core.trace import ProbeRun, Trace
from harness.golden.golden import Golden

Judge = Callable[[str, Trace, Expectation | NoExpectation], Finding]  # takes a probe's name


def on_every_rank(evidence: Evidence, probes: Sequence[Probe[Any]], judge: Judge) -> Iterator[Finding]:
    """For each of these probes that was asked, the finding of its worst rank."""
    names = {probe.name for probe in probes}
    for name in (name for name in evidence.traces[0].probes if name in names):
        yield gravest(judge(name, trace, evidence.expectation) for trace in evidence.traces)


def without_an_answer(name: str, run: ProbeRun, golden: Golden) -> Finding | None:
    """The finding for a probe that raised, was skipped, or gave nothing that a limit could be applied to."""
    if run.raised:
        return Finding(name, Verdict.CRASH, run.raised, kind=FaultKind.EXCEPTION)
    if run.misshapen:
        return Finding(name, Verdict.MISMATCH, run.misshapen, kind=FaultKind.SHAPE)
    if run.skipped:
        return skipped(name, SkipCause.ENGINE if run.applies else SkipCause.NOT_APPLICABLE, run.skipped)
    if run.sketches:
        return not_finite(name, run.sketches, golden)
    if run.outputs or run.overturned or run.transcripts or run.wrong:
        return None
    return Finding(name, Verdict.MISMATCH, "the probe gave no output", kind=FaultKind.SHAPE)


def judge_forced(name: str, trace: Trace, expectation: Expectation | NoExpectation) -> Finding:
    """Holds a probe's teacher-forced logits or hidden states to their limit."""
    run, golden = trace.probes[name], expectation.golden
    if finding := without_an_answer(name, run, golden):
        return finding
    if run.wrong:
        return Finding(name, Verdict.DRIFT, run.wrong)
    if isinstance(expectation, NoExpectation):
        return skipped(name, SkipCause.EARLIER_STEP, expectation.reason)
    compare = compare_logits if run.follows_routes else compare_own_routes
    return compare(name, run.sketches, expected_sketches(golden, run.sketches), expectation, trace.piece)
