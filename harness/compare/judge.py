"""One verdict for a cell, from the traces of its ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from harness.compare import sharding
from harness.compare.audit import audit
from harness.compare.faults import distinct_faults
from harness.compare.limit import EXACT, Budget, Unmeasured, budget_for
from harness.compare.logits import Quality, compare_logits, expected_sketches, not_finite, quality
from harness.compare.own_logits import compare_with_own_logits
from harness.compare.tokens import compare_beams, compare_choices, compare_greedy, compare_production, unhealthy
from harness.compare.verdict import FaultKind, Finding, SkipCause, Verdict, gravest, skipped
from harness.support.spelling import counted
from harness.trace.golden import FLOAT16_MAX, Golden
from harness.trace.trace import ProbeRun, Trace

# The subtlest real faults known to us (a wrong GELU, an ignored epsilon) move log-probabilities
# by about this much, in nats RMS.
SUBTLE_FAULT = 1e-3


@dataclass(frozen=True, kw_only=True)
class Judgement:
    verdict: Verdict
    reason: str
    where: str = ""
    skip_cause: SkipCause | None = None
    findings: Sequence[Finding] = ()
    quality: Quality | None = None
    hides_below: float | None = None  # nats RMS
    sharp: bool = False  # whether it was held to float32's budget
    notes: Sequence[str] = field(default_factory=tuple)


def judge(
    golden: Golden,
    traces: Sequence[Trace],
    *,
    one_rank: Trace | None = None,
    files: Sequence[Finding] = (),
    max_kl: float | None = None,
    max_changed_tokens: float | None = None,
) -> Judgement:
    """`traces` has one trace a rank; `one_rank` is that of the same variant and dtype, unsharded.

    `files` has what was found of the variant's tokenizer and weights.
    """
    first = traces[0]
    try:
        budget = budget_for(golden, first.loaded)
    except Unmeasured as error:
        return judge_health(golden, traces, str(error), files)

    findings = _findings(golden, traces, lambda name, trace: _probe(name, trace, budget))
    if len(traces) > 1:
        sound = one_rank is not None and judge(golden, [one_rank]).verdict is Verdict.PASS
        if sound:
            findings = [_as_sharding_fault(finding, len(traces)) for finding in findings]
        findings += [sharding.prove_sharded(traces), sharding.compare_ranks(traces, budget)]
        if sound or one_rank is None:
            findings.append(sharding.compare_with_one_rank(first, one_rank, budget))
    findings += files
    batched = first.probes.get("batched", ProbeRun()).sketches
    measured = quality({name: s for name, s in batched.items() if golden[name].group == "text"}, golden)
    if max_kl is not None or max_changed_tokens is not None:
        findings.append(_quality_limits(measured, max_kl, max_changed_tokens))

    if failure := failed(findings):
        judgement = failure
    elif not batched:
        judgement = _skip("the backend gave no log-probabilities to judge", SkipCause.ENGINE, findings)
    elif findings[-1].probe == "quality" and findings[-1].verdict is Verdict.SKIP:
        judgement = _skip(findings[-1].reason, SkipCause.ENGINE, findings)
    else:
        used = max(finding.used or 0 for finding in findings)
        judgement = Judgement(verdict=Verdict.PASS, reason=f"its error is {used:.0%} of the limit", findings=findings)
    sharpest = budget.sharpest()
    sharp = sharpest.multiples == EXACT
    hides_below = sharpest.multiples.rms * sharpest.level([entry.name for entry in golden.entries]).rms
    notes = _notes(golden, first, hides_below)
    return replace(judgement, quality=measured, hides_below=hides_below, sharp=sharp, notes=notes)


def judge_health(golden: Golden, traces: Sequence[Trace], why: str, others: Sequence[Finding] = ()) -> Judgement:
    """Where there is no budget, for the reason given. Faults that need none still fail the cell."""

    def probe(name: str, trace: Trace) -> Finding:
        run = trace.probes[name]
        found = _health(name, run, golden) or unhealthy(name, run.outputs, golden, trace.piece)
        return found or skipped(name, SkipCause.EARLIER_STEP, why)

    findings = [*_findings(golden, traces, probe), *others]
    if len(traces) > 1:
        findings.append(sharding.prove_sharded(traces))
    return failed(findings) or _skip(why, SkipCause.MACHINE, findings)


def failed(findings: Sequence[Finding]) -> Judgement | None:
    """The gravest verdict, and the likeliest cause."""
    if not (faults := distinct_faults(findings)):
        return None
    verdict, cause = gravest(fault.worst for fault in faults).verdict, faults[0].worst
    return Judgement(verdict=verdict, reason=f"{cause.reason} [{cause.probe}]", where=cause.where, findings=findings)


def _skip(reason: str, cause: SkipCause, findings: Sequence[Finding]) -> Judgement:
    return Judgement(verdict=Verdict.SKIP, reason=reason, skip_cause=cause, findings=findings)


def _findings(golden: Golden, traces: Sequence[Trace], probe: Callable[[str, Trace], Finding]) -> list[Finding]:
    """Every rank is held to the golden; each probe's line is its worst rank's."""
    audits = [audit(trace, golden) for trace in traces]
    worst_audit = max(audits, key=lambda findings: sum(finding.verdict.is_fault for finding in findings))
    return worst_audit + [gravest(probe(name, trace) for trace in traces) for name in traces[0].probes]


def _health(name: str, run: ProbeRun, golden: Golden) -> Finding | None:
    if run.raised:
        return Finding(name, Verdict.CRASH, run.raised, kind=FaultKind.EXCEPTION)
    if run.misshapen:
        return Finding(name, Verdict.MISMATCH, run.misshapen, kind=FaultKind.SHAPE)
    if run.wrong:
        return Finding(name, Verdict.MISMATCH, run.wrong, kind=FaultKind.TOKENS)
    if run.transcripts:
        return Finding(name, Verdict.PASS, f"{counted(len(run.transcripts), 'whole recording')}")
    if run.skipped:
        return skipped(name, SkipCause.ENGINE if run.applies else SkipCause.NOT_APPLICABLE, run.skipped)
    if run.sketches:
        return not_finite(name, run.sketches, golden)
    return None if run.outputs else Finding(name, Verdict.MISMATCH, "the probe gave no output", kind=FaultKind.SHAPE)


def _probe(name: str, trace: Trace, budget: Budget) -> Finding:
    run, golden = trace.probes[name], budget.golden
    if finding := _health(name, run, golden):
        return finding
    if run.sketches:
        return compare_logits(name, run.sketches, expected_sketches(golden, run.sketches), budget, trace.piece)
    if name == "beam":
        return compare_beams(name, run.outputs, budget)
    if name == "production":
        return compare_production(name, run.outputs, golden, trace.piece)
    compare = compare_choices if any(choices.probe == name for choices in golden.choices) else compare_greedy
    if (finding := compare(name, run.outputs, budget, trace.piece)).verdict.is_fault:
        return finding
    if (own := compare_with_own_logits(name, run.outputs, trace, budget)).verdict.is_fault:
        return own
    if run.unforced:
        # The outputs are right up to a tie, and nothing is known of the rest.
        return skipped(name, SkipCause.ENGINE, f"{finding.reason}, and cannot be followed past it: {run.unforced}")
    return replace(finding, ratios=own.ratios)


def _as_sharding_fault(finding: Finding, ranks: int) -> Finding:
    stuck = finding.verdict is Verdict.DEGENERATE and finding.kind is FaultKind.TOKENS
    if finding.verdict not in (Verdict.DRIFT, Verdict.MISMATCH) and not stuck:
        return finding
    reason = f"1 rank matches the reference; on {ranks} ranks {finding.reason}"
    return replace(finding, verdict=Verdict.TP_DRIFT, reason=reason)


def _quality_limits(measured: Quality | None, max_kl: float | None, max_changed: float | None) -> Finding:
    if measured is None:
        return skipped("quality", SkipCause.ENGINE, "the case's limits on KL and changed tokens need whole logits")
    if max_kl is not None and measured.kl > max_kl:
        reason = f"mean KL is {measured.kl:.3g}; the case allows {max_kl:g}"
        return Finding("quality", Verdict.DRIFT, reason, kind=FaultKind.QUALITY)
    if max_changed is not None and measured.changed_tokens > max_changed:
        reason = f"{measured.changed_tokens:.1%} of top tokens changed; the case allows {max_changed:.1%}"
        return Finding("quality", Verdict.DRIFT, reason, kind=FaultKind.QUALITY)
    return Finding("quality", Verdict.PASS)


def _notes(golden: Golden, trace: Trace, hides_below: float) -> list[str]:
    facts, notes = golden.facts, [*trace.loaded.notes, *(x for run in trace.probes.values() for x in run.remarks)]
    if facts.overflows_float16 and "float16" in trace.loaded.computed.split("_"):
        notes.append(
            f"The model overflows float16: {facts.largest_activation_at} reaches {facts.largest_activation:,.0f}, "
            f"over {FLOAT16_MAX:,.0f}. Use {trace.loaded.computed.replace('float16', 'bfloat16')}."
        )
    if hides_below > SUBTLE_FAULT:
        unit = "hidden states" if facts.task == "encoder" else "log-probabilities"
        notes.append(f"Its rounding can hide a fault that moves {unit} by up to {hides_below:.2g}.")
    return notes + [f"No probe reaches {limit}." for limit in facts.unreached]
