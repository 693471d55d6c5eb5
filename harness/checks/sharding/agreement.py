"""Whether the ranks of a cell agree with each other, and with the cell on one rank."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.backends.client import BackendClient
from harness.compare.expectation import Expectation
from harness.compare.logits import compare_logits
from harness.compare.routes import compare_own_routes
from harness.core.check import Evidence, ModelCheck
from harness.core.finding import FaultKind, Finding, Link, Probe, SkipCause, Verdict, gravest, skipped
from harness.core.trace import Trace
from harness.golden.routes import ROUTES

RANKS = Probe[None]("ranks", "agreement between ranks")
ONE_RANK = Probe[None]("one-rank", "agreement with one rank", required=False, is_secondary=True)
_PLAINLY_OVER = 3  # times the limit, which is the reference's: a wrong model may have more noise
NO_ONE_RANK = "the run on one rank gave nothing to compare with"


class RanksAgree(ModelCheck):
    """Each rank's logits are held to the first rank's, and those to the cell on one rank."""

    probes = (RANKS, ONE_RANK)
    link = Link.SHARDING
    needs = (BackendClient,)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        traces, expectation, one_rank = evidence.traces, evidence.expectation, evidence.one_rank
        if len(traces) == 1 or not isinstance(expectation, Expectation):
            return
        # All ranks, and the cell on one, have the same rounded weights, and so the same routes.
        limit = replace(expectation.sharpest, golden=expectation.golden.with_part(ROUTES, expectation.routes))
        between = Expectation(limit.between_cells())
        yield compare_ranks(traces, between)
        if one_rank is None or one_rank.is_sound:
            yield compare_with_one_rank(traces[0], one_rank.trace if one_rank else None, between)
        else:
            yield from as_a_second_fault(compare_with_one_rank(traces[0], one_rank.trace, between))


def as_a_second_fault(against_one_rank: Finding) -> Iterator[Finding]:
    """A model that is wrong on one rank has to be wrong in the same way on several."""
    if against_one_rank.verdict in (Verdict.DRIFT, Verdict.TP_DRIFT) and (against_one_rank.used or 0) > _PLAINLY_OVER:
        yield replace(against_one_rank, verdict=Verdict.TP_DRIFT, kind=FaultKind.SHARDING)


def compare_ranks(traces: Sequence[Trace], between_cells: Expectation) -> Finding:
    first = traces[0]
    findings = []
    for rank, trace in enumerate(traces[1:], 1):
        findings.append(_compare("ranks", trace, first, between_cells, f"rank {rank} disagrees with rank 0"))
        for name, run in trace.probes.items():
            # Ranks that pick different tokens feed different inputs to the same collective.
            if [out.tokens for out in run.outputs] != [out.tokens for out in first.probes[name].outputs]:
                reason = f"rank {rank} generates other tokens than rank 0 ({name})"
                findings.append(Finding("ranks", Verdict.TP_DRIFT, reason))
    return gravest(findings)


def compare_with_one_rank(trace: Trace, one_rank: Trace | None, between_cells: Expectation) -> Finding:
    if one_rank is None:
        return skipped("one-rank", SkipCause.EARLIER_STEP, NO_ONE_RANK)
    if one_rank.loaded.computed != trace.loaded.computed:
        return skipped("one-rank", SkipCause.MACHINE, f"the run on one rank computed in {one_rank.loaded.computed}")
    return _compare("one-rank", trace, one_rank, between_cells, "against the run on one rank")


def _compare(probe: str, actual: Trace, expected: Trace, between_cells: Expectation, subject: str) -> Finding:
    findings = [
        (compare_logits if run.follows_routes else compare_own_routes)(
            probe, run.sketches, other.sketches, between_cells, actual.piece
        )
        for name, run in actual.probes.items()
        if run.sketches and (other := expected.probes.get(name)) and other.sketches
    ]
    if not findings:
        return skipped(probe, SkipCause.EARLIER_STEP, "no probe gave logits on both sides")
    worst = gravest(findings)
    if worst.verdict is Verdict.DRIFT:
        return replace(worst, verdict=Verdict.TP_DRIFT, reason=f"{subject}: {worst.reason}")
    # Any other fault is one against the golden, which the probe's own line has.
    return Finding(probe, Verdict.PASS, ratios=worst.ratios, used=worst.used) if worst.used is not None else worst
