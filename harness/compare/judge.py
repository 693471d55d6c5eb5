"""One verdict for a cell, from the traces of its ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from harness.compare import sharding
from harness.compare.audit import audit
from harness.compare.budget import Budget, Unmeasured, budget_for
from harness.compare.logits import Quality, compare_logits, expected_sketches, quality
from harness.compare.tokens import compare_beams, compare_choices, compare_greedy, compare_production
from harness.compare.verdict import Finding, Verdict, gravest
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
    findings: Sequence[Finding] = ()
    quality: Quality | None = None
    hides_below: float | None = None  # nats RMS
    notes: Sequence[str] = field(default_factory=tuple)


def judge(
    golden: Golden,
    traces: Sequence[Trace],
    *,
    one_rank: Trace | None = None,
    tokenized: Finding | None = None,
    max_kl: float | None = None,
    max_changed_tokens: float | None = None,
) -> Judgement:
    """`traces` has one trace a rank; `one_rank` is that of the same variant and dtype, unsharded."""
    first = traces[0]
    try:
        budget = budget_for(golden, first.loaded)
    except Unmeasured as error:
        return Judgement(verdict=Verdict.SKIP, reason=str(error))

    findings = _findings(traces, budget)
    if len(traces) > 1:
        sound = one_rank is not None and judge(golden, [one_rank]).verdict is Verdict.PASS
        if sound:
            findings = [_as_sharding_fault(finding, len(traces)) for finding in findings]
        findings += [sharding.prove_sharded(traces), sharding.compare_ranks(traces, budget)]
        if sound or one_rank is None:
            findings.append(sharding.compare_with_one_rank(first, one_rank, budget))
    findings += [tokenized] if tokenized else []
    batched = first.probes.get("batched", ProbeRun()).sketches
    measured = quality({name: s for name, s in batched.items() if golden[name].group == "text"}, golden)
    if max_kl is not None or max_changed_tokens is not None:
        findings.append(_quality_limits(measured, max_kl, max_changed_tokens))

    sharpest = budget.exact() if budget.rounded_to else budget
    hides_below = sharpest.multiples.rms * sharpest.level([entry.name for entry in golden.entries]).rms
    faults = [finding for finding in findings if finding.verdict.is_fault]
    # Comparisons between cells repeat what the golden shows, so they lead only where they alone fail.
    leading = [fault for fault in faults if fault.probe != "one-rank"] or faults
    if leading:
        worst = gravest(leading)
        verdict, reason, where = worst.verdict, f"{worst.reason} [{worst.probe}]", worst.where
    elif not batched:
        verdict, reason, where = Verdict.SKIP, "the backend gave no log-probabilities to judge", ""
    elif findings[-1].probe == "quality" and findings[-1].verdict is Verdict.SKIP:
        verdict, reason, where = Verdict.SKIP, findings[-1].reason, ""
    else:
        used = max(finding.used or 0 for finding in findings)
        verdict, reason, where = Verdict.PASS, f"{used:.0%} of the budget", ""
    return Judgement(
        verdict=verdict,
        reason=reason,
        where=where,
        findings=findings,
        quality=measured,
        hides_below=hides_below,
        notes=_notes(golden, first, hides_below),
    )


def _findings(traces: Sequence[Trace], budget: Budget) -> list[Finding]:
    """Every rank is held to the golden; each probe's line is its worst rank's."""
    by_rank = [
        [audit(trace, budget.golden), *(_probe(name, trace, budget) for name in traces[0].probes)] for trace in traces
    ]
    return [gravest(same) for same in zip(*by_rank, strict=True)]


def _probe(name: str, trace: Trace, budget: Budget) -> Finding:
    run, golden = trace.probes[name], budget.golden
    if run.raised:
        return Finding(name, Verdict.CRASH, run.raised)
    if run.misshapen:
        return Finding(name, Verdict.MISMATCH, run.misshapen)
    if run.skipped:
        return Finding(name, Verdict.SKIP, run.skipped)
    if run.sketches:
        return compare_logits(name, run.sketches, expected_sketches(golden, run.sketches), budget, trace.piece)
    if not run.outputs:
        return Finding(name, Verdict.MISMATCH, "the probe gave no output")
    if name == "beam":
        return compare_beams(name, run.outputs, budget)
    if name == "production":
        return compare_production(name, run.outputs, golden, trace.piece)
    if any(choices.probe == name for choices in golden.choices):
        return compare_choices(name, run.outputs, budget, trace.piece)
    return compare_greedy(name, run.outputs, budget, trace.piece)


def _as_sharding_fault(finding: Finding, ranks: int) -> Finding:
    if finding.verdict not in (Verdict.DRIFT, Verdict.MISMATCH):
        return finding
    reason = f"1 rank matches the reference; on {ranks} ranks {finding.reason}"
    return replace(finding, verdict=Verdict.TP_DRIFT, reason=reason)


def _quality_limits(measured: Quality | None, max_kl: float | None, max_changed: float | None) -> Finding:
    if measured is None:
        return Finding("quality", Verdict.SKIP, "the case's limits on KL and changed tokens need whole logits")
    if max_kl is not None and measured.kl > max_kl:
        return Finding("quality", Verdict.DRIFT, f"mean KL is {measured.kl:.3g}; the case allows {max_kl:g}")
    if max_changed is not None and measured.changed_tokens > max_changed:
        reason = f"{measured.changed_tokens:.1%} of top tokens changed; the case allows {max_changed:.1%}"
        return Finding("quality", Verdict.DRIFT, reason)
    return Finding("quality", Verdict.PASS)


def _notes(golden: Golden, trace: Trace, hides_below: float) -> list[str]:
    facts, notes = golden.facts, list(trace.loaded.notes)
    if facts.overflows_float16 and "float16" in trace.loaded.computed.split("_"):
        notes.append(
            f"The model overflows float16: {facts.largest_activation_at} reaches {facts.largest_activation:,.0f}, "
            f"over {FLOAT16_MAX:,.0f}. Use {trace.loaded.computed.replace('float16', 'bfloat16')}."
        )
    if hides_below > SUBTLE_FAULT:
        unit = "in the hidden states" if facts.task == "encoder" else "nats"
        notes.append(f"This precision's noise can hide a fault of up to {hides_below:.2g} {unit}.")
    return notes + [f"No probe reaches {limit}." for limit in facts.unreached]
