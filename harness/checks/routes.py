"""Expert routing in a mixture of experts (MoE): an engine's own choices, and its output on those."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from harness.backends.client import BackendClient
from harness.checks.logits import batched_entries
from harness.compare.expectation import Expectation, NoExpectation
from harness.compare.logits import share_of_limit
from harness.compare.probes import judge_forced, on_every_rank, without_an_answer
from harness.compare.routes import AFTER_TIES, for_own_routes
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import Finding, Probe, SkipCause, Verdict, note, skipped
from harness.core.instance import Instance
from harness.core.parallel import Parallel
from harness.core.trace import ProbeRun, Trace
from harness.golden.golden import Golden
from harness.golden.routes import ROUTES, Routes, Routing
from harness.protocol import Loaded, Unsupported
from harness.support.spelling import some_of

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder

OWN_ROUTES = Probe[None]("own-routes", "output on its own expert routing", forces_routes=False)
# Its answer says which of the reference's routers the rank has run.
CHOICES = Probe[list[bool]]("routes", "expert routing", required=False, forces_routes=False)
_NO_ROUTES = "This golden has no expert routing, so a tie between experts can fail a sound cell. Record it again."


class OwnRoutes(ModelCheck):
    """The other probes run on the expected routes. In a rounded precision, users get the engine's own."""

    probes = (OWN_ROUTES,)
    needs = (BackendClient, Routing)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        client = instance[BackendClient]
        if client.loaded.computed != "float32":
            yield OWN_ROUTES, partial(client.forced, batched_entries(golden), client.loaded.modes[0])

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        return on_every_rank(evidence, self.probes, judge_forced)


class ExpertRouting(ModelCheck):
    """Holds the experts that an engine chose, over all earlier probes, to the reference's margins."""

    probes = (CHOICES,)
    needs = (BackendClient,)
    part, needs_its_part = ROUTES, False

    def record(self, reference: "Recorder") -> Routes | None:
        return reference.routing.routes()

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        if routing := instance.find(Routing):
            yield CHOICES, partial(_choices, routing, instance[BackendClient].loaded)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        yield from (_unrouted(evidence) or x for x in on_every_rank(evidence, self.probes, _judge_choices))
        if ROUTES.name in evidence.missing:
            yield note(_NO_ROUTES)
        widened = [x.subject for x in evidence.findings if x.ratios.get(AFTER_TIES) and x.probe is not OWN_ROUTES]
        if widened and isinstance(evidence.expectation, Expectation):
            names = list(evidence.expectation.golden.rows)
            hidden = for_own_routes(evidence.expectation, names).sharpness.hides_below
            yield note(
                f"The engine's routes cannot be read. From a tie between experts on, {some_of(widened)} can hide a "
                f"fault that moves log-probabilities by up to {hidden:.2g} nats."
            )


def _judge_choices(name: str, trace: Trace, expectation: Expectation | NoExpectation) -> Finding:
    run = trace.probes[name]
    if finding := without_an_answer(name, run, expectation.golden):
        return finding
    if run.wrong:
        return Finding(name, Verdict.DRIFT, run.wrong)
    if isinstance(expectation, NoExpectation):
        return skipped(name, SkipCause.EARLIER_STEP, expectation.reason)
    assert expectation.routes
    shares = np.array(run.overturned) / np.maximum(expectation.sharpest.route_ties, np.finfo(np.float32).tiny)
    if (used := float(shares.max())) <= 1:
        return Finding(name, Verdict.PASS, run.turned, used=used)
    reason = (
        "a router chooses other experts than the reference's, where their scores differ by "
        f"{share_of_limit(used)} what rounding explains"
    )
    where = f"First: layer {expectation.routes.layers[(shares > 1).argmax()]}."
    return Finding(name, Verdict.DRIFT, reason, where, used=used)


def _unrouted(evidence: Evidence) -> Finding | None:
    """Each rank runs every router, or else each is run by one stage of a pipeline."""
    if not (ran := [answer for trace in evidence.traces if (answer := trace.probes[CHOICES.name].answer)]):
        return None
    routers = np.any(ran, axis=0) if evidence.parallel is Parallel.PIPELINE else np.all(ran, axis=0)
    reason = f"it routes in {routers.sum()} layers, and the reference in {len(routers)}"
    return None if routers.all() else Finding(CHOICES.name, Verdict.DRIFT, reason)


def _choices(routing: Routing, loaded: Loaded) -> ProbeRun:
    if routing.unlike:
        return ProbeRun(wrong=routing.unlike)
    is_a_stage = len(loaded.layers) < loaded.layer_count  # whose layers may all be dense
    if routing.lost or not (routing.compared.any() or is_a_stage):
        raise Unsupported(routing.lost or "the engine's routers cannot be watched")
    turned = f"{routing.turned:,} of {routing.compared.sum():,} routes differ, each at a tie" if routing.turned else ""
    return ProbeRun(answer=(routing.compared > 0).tolist(), overturned=routing.overturned.tolist(), turned=turned)
