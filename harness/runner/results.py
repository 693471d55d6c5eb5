"""Turns what was found of a cell into the fields of its result."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.cluster.task import Outcome
from harness.compare.audit import audit
from harness.compare.coverage import required_probes
from harness.compare.judge import Judgement, failed
from harness.compare.verdict import FaultKind, Finding, Verdict
from harness.engine import Engine
from harness.report.evidence import evidence_of, texts_of
from harness.report.model import CellResult, ProbeResult, RankResult
from harness.runner.outputs import Seen
from harness.runner.remarks import staging_note
from harness.trace.golden import Golden
from harness.trace.summary import trace_of
from harness.trace.trace import Trace
from harness.wire.jobs import Measured


def judged_fields(
    golden: Golden, traces: list[Trace], judgement: Judgement, outcome: Outcome[Measured], seen: Seen
) -> dict[str, Any]:
    loaded, first = traces[0].loaded, outcome.values[0]
    required = required_probes(golden.facts.task, loaded)
    ranks = [
        RankResult(
            **{name: value for name, value in vars(measured).items() if name in RankResult.model_fields},
            weight_bytes=max(trace.loaded.rank_bytes, 0),
            split_layers=len(trace.loaded.split_layers),
            curve=ending.curve,
            log=ending.log,
        )
        for measured, trace, ending in zip(outcome.values, traces, outcome.endings, strict=True)
    ]
    notes = [*judgement.notes, *seen.notes, *staging_note(ranks, loaded.whole_bytes)]
    if first.lacks_cuda:
        notes.append(f"The backend cannot use this machine's GPU, so it ran on the CPU: {first.lacks_cuda}.")
    return {
        "where": judgement.where,
        "skip_cause": judgement.skip_cause,
        "device": first.device,
        "stored": list(loaded.stored),
        "computed": loaded.computed,
        "probes": [ProbeResult(**asdict(x), required=x.probe in required) for x in judgement.findings],
        "kl": judgement.quality and judgement.quality.kl,
        "changed_tokens": judgement.quality and judgement.quality.changed_tokens,
        "hides_below": judgement.hides_below,
        "whole_bytes": loaded.whole_bytes,
        "by_rank": ranks,
        "notes": notes,
        "evidence": evidence_of(golden, traces[0], judgement.findings),
        "texts": texts_of(golden, traces[0]),
        "outputs": seen.outputs,
        "effect": seen.effect,
        "worst_cosine": seen.worst_cosine,
    }


def with_audit(
    result: CellResult, engine: Engine, path: Path, non_finite: dict[str, int], golden: Golden
) -> CellResult:
    """An artifact that kills its engine can still be read, and what is wrong with it is the likelier cause."""
    if result.verdict is not Verdict.CRASH or not (contents := engine.contents(path)):
        return result
    died = Finding("worker", Verdict.CRASH, result.reason, kind=FaultKind.EXCEPTION)
    findings = [*audit(trace_of(contents, {}, non_finite, golden), golden), died]
    if not findings[0].verdict.is_fault or not (judgement := failed(findings)):
        return result
    probes = [ProbeResult(**asdict(finding)) for finding in findings]
    return result.model_copy(update={"probes": probes, "reason": judgement.reason, "where": judgement.where})
