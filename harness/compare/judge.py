"""One verdict for a cell, from the traces of its ranks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.compare import sharding
from harness.compare.audit import audit
from harness.compare.expectation import Expectation, NoExpectation
from harness.compare.faults import distinct_faults
from harness.compare.inventory import BY_OUTPUT, Item, not_examined, settled, with_faults_of
from harness.compare.limit import EXACT
from harness.compare.logits import compare_logits, expected_sketches, not_finite
from harness.compare.own_logits import compare_with_own_logits
from harness.compare.quality import Quality, quality_on_prompts, within_limits
from harness.compare.routes import AFTER_TIES, compare_own_routes, for_own_routes, judge_routes
from harness.compare.tokens import compare_beams, compare_choices, compare_greedy, compare_production, unhealthy
from harness.compare.verdict import FaultKind, Finding, Link, SkipCause, Verdict, gravest, skipped
from harness.support.spelling import counted, some_of
from harness.trace.golden import FLOAT16_MAX, Golden
from harness.trace.trace import ProbeRun, Trace

# The subtlest real faults known to us (a wrong GELU, an ignored epsilon) move log-probabilities
# by about this much, in nats RMS.
SUBTLE_FAULT = 1e-3
_BESIDE_SHARP_ONES = ("own-routes", "ranks", "one-rank")
_ANOTHER_LAYOUT = "some tensors are laid out otherwise than the reference's, and give its output"


@dataclass(frozen=True, kw_only=True)
class Judgement:
    verdict: Verdict
    reason: str
    where: str = ""
    skip_cause: SkipCause | None = None
    findings: Sequence[Finding] = ()
    quality: Quality | None = None
    hides_below: float | None = None  # nats RMS
    notes: Sequence[str] = ()
    items: Sequence[Item] = ()


@dataclass(frozen=True)
class OneRank:
    """The cell of the same variant and dtype on one rank, which has been judged already."""

    trace: Trace
    findings: Sequence[Finding]

    @property
    def is_sound(self) -> bool:
        """Whether its output is right. Its files, and a case's demands on quality, are the same on any ranks."""
        faults = [x for x in self.findings if x.verdict.is_fault and x.kind is not FaultKind.QUALITY]
        return _has_numbers(self.trace) and all(x.link in (Link.WEIGHTS, Link.TOKENIZER) for x in faults)


@dataclass(frozen=True)
class Demands:
    """The user's limits on quality, and what was measured for them outside the trace."""

    limits: Mapping[str, float] = field(default_factory=dict)
    of_outputs: Mapping[str, float] = field(default_factory=dict)
    on_text: Quality | str | None = None  # or why the case's text could not be measured


def judge(
    expectation: Expectation | NoExpectation,
    traces: Sequence[Trace],
    *,
    files: Sequence[Finding] = (),
    items: Sequence[Item] = (),
    one_rank: OneRank | None = None,
    exact_cell: Sequence[Finding] | None = None,
    demands: Demands | None = None,
) -> Judgement:
    """`traces` has one trace a rank, and `files` what was found of the artifact's tokenizer and weights.

    `items` has all that the artifact and the reference hold.
    `exact_cell` has the findings of the variant's float32 cell on one rank, where that is another cell.
    """
    golden, first = expectation.golden, traces[0]
    findings = _of_probes(traces, expectation)
    if len(traces) > 1:
        findings = _with_sharding(findings, traces, expectation, one_rank)
    link = Link.GRAPH if expectation.link in (Link.GRAPH, Link.KERNELS) else Link.CONVERSION
    # Only output that is held to float32's limit can show that what looks otherwise is the same model.
    is_exact = isinstance(expectation, Expectation) and expectation.sharpest.multiples == EXACT
    same_model = _is_right(exact_cell) if exact_cell is not None else is_exact and _is_right(findings)
    findings, items = with_files(findings, files, items, link, same_model=same_model)
    if isinstance(expectation, NoExpectation):
        return _with_items(failed(findings) or _skip(expectation.reason, SkipCause.MACHINE, findings), items)

    batched = first.probes.get("own-routes", first.probes.get("batched", ProbeRun())).sketches
    demands, on_prompts = demands or Demands(), {name: s for name, s in batched.items() if golden[name].group == "text"}
    measured = demands.on_text or quality_on_prompts(on_prompts, golden)
    measured, why_not = (None, measured) if isinstance(measured, str) else (measured, "")
    if measured and not math.isfinite(measured.kl):
        findings.append(
            Finding("quality", Verdict.DEGENERATE, "logits are not finite on the text", link=expectation.link)
        )
        measured = None
    elif demands.limits:
        measures = {**(measured.measures if measured else {}), **demands.of_outputs}
        findings.append(replace(within_limits(demands.limits, measures, why_not), link=expectation.link))

    sharpest = expectation.sharpest
    hides_below = sharpest.multiples.rms * sharpest.level([entry.name for entry in golden.entries]).rms
    notes = [*_notes(golden, first, hides_below), *expectation.notes, *_notes_on_ties(findings, expectation)]
    notes += [f"Nothing was measured on the text: {why_not}."] if why_not else []
    concluded = _concluded(findings, first, expectation)
    return _with_items(replace(concluded, quality=measured, hides_below=hides_below, notes=notes), items)


def judge_files(files: Sequence[Finding], items: Sequence[Item], why: str) -> Judgement:
    """A verdict on an artifact that was not run, for that reason."""
    findings, items = with_files([], files, items, Link.CONVERSION, same_model=False)
    sound = Judgement(verdict=Verdict.PASS, reason="its files show no fault", findings=findings)
    ran = {finding.probe for finding in findings}
    unrun = [skipped(x, SkipCause.EARLIER_STEP, why) for item in items for x in item.probes if x not in ran]
    return _with_items(failed(findings) or sound, items, unrun)


def with_files(
    findings: list[Finding], files: Sequence[Finding], items: Sequence[Item], link: Link, *, same_model: bool
) -> tuple[list[Finding], list[Item]]:
    findings, items = list(findings), list(items)
    for finding in files:
        if same_model and finding.may_be_a_layout:
            items.append(not_examined("some tensors", f"{finding.reason}; and yet the output is right"))
            finding = Finding("weights", Verdict.PASS, _ANOTHER_LAYOUT, link=Link.WEIGHTS)
        findings.append(finding)
    items, findings = with_faults_of(items, findings, link, output_is_right=same_model)
    return findings, items


def _with_items(judgement: Judgement, items: Sequence[Item], unrun: Sequence[Finding] = ()) -> Judgement:
    return replace(judgement, items=settled(items, [*judgement.findings, *unrun]))


def _is_right(findings: Sequence[Finding]) -> bool:
    ran = any(finding.probe in BY_OUTPUT and finding.verdict is Verdict.PASS for finding in findings)
    return ran and not any(finding.verdict in (Verdict.DRIFT, Verdict.DEGENERATE) for finding in findings)


def failed(findings: Sequence[Finding]) -> Judgement | None:
    """A judgement with the gravest verdict and the likeliest cause, if any finding is a fault."""
    if not (faults := distinct_faults(findings)):
        return None
    verdict, cause = gravest(fault.worst for fault in faults).verdict, faults[0].worst
    return Judgement(verdict=verdict, reason=f"{cause.reason} [{cause.probe}]", where=cause.where, findings=findings)


def _skip(reason: str, cause: SkipCause, findings: Sequence[Finding]) -> Judgement:
    return Judgement(verdict=Verdict.SKIP, reason=reason, skip_cause=cause, findings=findings)


def _concluded(findings: Sequence[Finding], trace: Trace, expectation: Expectation) -> Judgement:
    if (failure := failed(findings)) and failure.verdict is not Verdict.OVER_LIMIT:
        return failure
    if why := expectation.inconclusive:
        findings = [x if x.used is None else skipped(x.probe, SkipCause.EARLIER_STEP, why, x.link) for x in findings]
    if failure:
        return replace(failure, findings=findings)
    if not _has_numbers(trace):
        return _skip("the backend gave no log-probabilities to judge", SkipCause.ENGINE, findings)
    if findings[-1].probe == "quality" and findings[-1].verdict is Verdict.SKIP:
        return _skip(findings[-1].reason, SkipCause.ENGINE, findings)
    if why:
        return _skip(why, SkipCause.MACHINE, findings)
    used = max(finding.used or 0 for finding in findings)
    return Judgement(verdict=Verdict.PASS, reason=f"its error is {used:.0%} of the limit", findings=findings)


def _has_numbers(trace: Trace) -> bool:
    return any(trace.probes.get(probe, ProbeRun()).sketches for probe in BY_OUTPUT)


def _of_probes(traces: Sequence[Trace], expectation: Expectation | NoExpectation) -> list[Finding]:
    """Every rank is held to the golden; each probe's line is its worst rank's."""
    audits = [audit(trace, expectation.golden) for trace in traces]
    worst_audit = max(audits, key=lambda findings: sum(finding.verdict.is_fault for finding in findings))
    probes = [gravest(_probe(name, trace, expectation) for trace in traces) for name in traces[0].probes]
    return worst_audit + [replace(finding, link=expectation.link) for finding in probes]


def _with_sharding(
    findings: list[Finding], traces: Sequence[Trace], expectation: Expectation | NoExpectation, one_rank: OneRank | None
) -> list[Finding]:
    added = [sharding.prove_sharded([trace.loaded for trace in traces])]
    if isinstance(expectation, Expectation):
        # All ranks, and the cell on one, have the same rounded weights, and so the same routes.
        limit = replace(expectation.sharpest, golden=replace(expectation.golden, routes=expectation.routes))
        between = Expectation(limit.between_cells())
        added.append(sharding.compare_ranks(traces, between))
        if one_rank is None or one_rank.is_sound:
            added.append(sharding.compare_with_one_rank(traces[0], one_rank.trace if one_rank else None, between))
        if one_rank and one_rank.is_sound:
            findings = [as_sharding_fault(finding, len(traces)) for finding in findings]
    return findings + [replace(finding, link=Link.SHARDING) for finding in added]


def _health(name: str, run: ProbeRun, golden: Golden) -> Finding | None:
    if run.raised:
        return Finding(name, Verdict.CRASH, run.raised, kind=FaultKind.EXCEPTION)
    if run.misshapen:
        return Finding(name, Verdict.MISMATCH, run.misshapen, kind=FaultKind.SHAPE)
    if run.wrong and name == "activations":
        return Finding(name, Verdict.DRIFT, run.wrong, kind=FaultKind.FILES)
    if run.wrong and name in ("overflow", "routes"):
        return Finding(name, Verdict.DRIFT, run.wrong)
    if run.wrong:
        return Finding(name, Verdict.MISMATCH, run.wrong, kind=FaultKind.TOKENS)
    if run.transcripts:
        return Finding(name, Verdict.PASS, f"{counted(len(run.transcripts), 'whole recording')}")
    if run.skipped:
        return skipped(name, SkipCause.ENGINE if run.applies else SkipCause.NOT_APPLICABLE, run.skipped)
    if run.sketches:
        return not_finite(name, run.sketches, golden)
    if run.outputs or run.overturned:
        return None
    return Finding(name, Verdict.MISMATCH, "the probe gave no output", kind=FaultKind.SHAPE)


def _probe(name: str, trace: Trace, expectation: Expectation | NoExpectation) -> Finding:
    run, golden = trace.probes[name], expectation.golden
    if finding := _health(name, run, golden):
        return finding
    if isinstance(expectation, NoExpectation):
        ill = unhealthy(name, run.outputs, golden, trace.piece)
        return ill or skipped(name, SkipCause.EARLIER_STEP, expectation.reason)
    if run.overturned:
        return judge_routes(name, run, expectation)
    if run.sketches:
        judged = compare_logits if run.follows_routes else compare_own_routes
        return judged(name, run.sketches, expected_sketches(golden, run.sketches), expectation, trace.piece)
    # Tokens that were forced back took the routes that they were generated on, if the engine can be made to.
    of_own_logits = expectation
    if not run.follows_routes:
        expectation = for_own_routes(expectation, [output.entry for output in run.outputs])
        of_own_logits = of_own_logits if trace.probes.get("routes", ProbeRun()).overturned else expectation
    if name == "beam":
        return compare_beams(name, run.outputs, expectation)
    if name == "production":
        return compare_production(name, run.outputs, golden, trace.piece)
    compare = compare_choices if any(choices.probe == name for choices in golden.choices) else compare_greedy
    if (finding := compare(name, run.outputs, expectation.limit, trace.piece)).verdict.is_fault:
        return finding
    if (own := compare_with_own_logits(name, run.outputs, trace, of_own_logits)).verdict.is_fault:
        return own
    if run.unforced:
        # The outputs are right up to a tie, and nothing is known of the rest.
        return skipped(name, SkipCause.ENGINE, f"{finding.reason}, and cannot be followed past it: {run.unforced}")
    return replace(finding, ratios=own.ratios)


def as_sharding_fault(finding: Finding, ranks: int) -> Finding:
    stuck = finding.verdict is Verdict.DEGENERATE and finding.kind is FaultKind.TOKENS
    if finding.verdict not in (Verdict.DRIFT, Verdict.MISMATCH) and not stuck:
        return finding
    reason = f"1 rank matches the reference; on {ranks} ranks {finding.reason}"
    return replace(finding, verdict=Verdict.TP_DRIFT, reason=reason, link=Link.SHARDING)


def _notes(golden: Golden, trace: Trace, hides_below: float) -> list[str]:
    facts, notes = golden.facts, [*trace.loaded.notes, *(x for run in trace.probes.values() for x in run.remarks)]
    if facts.overflows_float16 and "float16" in trace.loaded.computed.split("_"):
        notes.append(
            f"The model overflows float16: {facts.largest_activation_at} reaches {facts.largest_activation:,.0f}, "
            f"over {FLOAT16_MAX:,.0f}. Use {trace.loaded.computed.replace('float16', 'bfloat16')}."
        )
    if golden.lacks_routes:
        notes.append("This golden has no routes, so a tie between experts can fail a sound cell. Record it again.")
    if hides_below > SUBTLE_FAULT:
        what, unit = ("hidden states", "") if facts.task == "encoder" else ("log-probabilities", " nats")
        notes.append(f"Its rounding can hide a fault that moves {what} by up to {hides_below:.2g}{unit}.")
    return notes


def _notes_on_ties(findings: Sequence[Finding], expectation: Expectation) -> list[str]:
    if not (probes := [x.probe for x in findings if x.ratios.get(AFTER_TIES) and x.probe not in _BESIDE_SHARP_ONES]):
        return []
    names = [entry.name for entry in expectation.golden.entries]
    limit = for_own_routes(expectation, names).sharpest
    return [
        f"The engine's routes cannot be read. From a tie between experts on, {some_of(probes)} can hide a fault that "
        f"moves log-probabilities by up to {limit.multiples.rms * limit.level(names).rms:.2g} nats."
    ]
