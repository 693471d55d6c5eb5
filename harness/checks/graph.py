"""What only an engine that runs a graph is asked: its output without optimizations, its range, its stored scales."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from harness.backends.capabilities import OwnHead, StoredScales, UnoptimizedGraph, WatchedOverflow
from harness.backends.client import BackendClient
from harness.checks.logits import batched_entries
from harness.compare.probes import judge_forced, on_every_rank
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import FaultKind, Finding, Probe, Verdict
from harness.core.instance import Instance
from harness.core.trace import ProbeRun
from harness.golden.golden import Golden
from harness.golden.noise import position_errors, rms
from harness.support.spelling import some_of

UNOPTIMIZED = Probe[None]("unoptimized", is_a_feature=True)
OVERFLOW = Probe[None]("overflow")
ACTIVATIONS = Probe[None]("activations")
HARM = 2  # of the error of rounding only what matrix multiplications take and give, which no int8 graph can avoid


class Unoptimized(ModelCheck):
    probes = (UNOPTIMIZED,)
    needs = (BackendClient, UnoptimizedGraph)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        def unoptimized() -> ProbeRun:
            client = instance[BackendClient]
            with instance[UnoptimizedGraph].unoptimized():
                return client.forced(golden.group("random"), client.loaded.modes[0])

        yield UNOPTIMIZED, unoptimized

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        return on_every_rank(evidence, self.probes, judge_forced)


class Overflow(ModelCheck):
    """A CPU computes many float16 operators in float32, and so hides a value that would overflow on a GPU."""

    probes = (OVERFLOW,)
    needs = (BackendClient, WatchedOverflow)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        client, head = instance[BackendClient], instance.find(OwnHead)
        has_only_a_head = golden.facts.task == "encoder" and head and not head.gives_states
        entries = golden.group("head") if has_only_a_head else [*golden.group("text"), *golden.group("random")]

        def overflow() -> ProbeRun:
            with instance[WatchedOverflow].watching_overflow() as overflows:
                run = client.forced(entries, client.loaded.modes[0], alone=True)
            return ProbeRun(wrong=overflows[0]) if overflows else run

        if client.loaded.computed == "float16":
            yield OVERFLOW, overflow

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        for finding in on_every_rank(evidence, self.probes, judge_forced):
            # An overflow that was seen is the cause of any wrong numbers beside it.
            is_seen = finding.verdict is Verdict.DRIFT and finding.used is None
            yield replace(finding, kind=FaultKind.FILES) if is_seen else finding


class Activations(ModelCheck):
    """The scales by which a calibrated graph rounds its activations."""

    probes = (ACTIVATIONS,)
    needs = (BackendClient, StoredScales)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        client, graph = instance[BackendClient], instance[StoredScales]
        forced = partial(client.forced, batched_entries(golden), client.loaded.modes[0], alone=True)
        if graph.rounded_operators():
            yield ACTIVATIONS, partial(_static_activations, graph, forced)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        for finding in on_every_rank(evidence, self.probes, judge_forced):
            yield replace(finding, kind=FaultKind.FILES) if evidence.run(ACTIVATIONS).wrong else finding


def _static_activations(backend: StoredScales, forced: Callable[[], ProbeRun]) -> ProbeRun:
    """Runs the graph with nothing rounded, and then with each kind of operator's activations by themselves."""
    with backend.watching_ranges() as wrong_ranges:
        exact = forced().sketches

    def error(operators: Collection[str]) -> float:
        with backend.rounding_only(operators):
            moved = [position_errors(x.values - exact[name].values) for name, x in forced().sketches.items()]
        return float(np.nan_to_num(rms(np.concatenate(moved)), nan=np.inf))

    matmul, *others = backend.rounded_operators()
    whole, least = (error([matmul, *others]), error([matmul])) if others else (0, 0)
    if whole > (1 if wrong_ranges else HARM) * least:
        alone = sorted(((error([operator]), operator) for operator in others), reverse=True)
        harmful = [f"{operator} ({moved:.2g})" for moved, operator in alone if moved > min(least, whole / HARM)]
        return ProbeRun(
            wrong=f"rounding the activations of {some_of(harmful or others, most=5)} does the harm. The output moves "
            f"by {whole:.2g}, and by {least:.2g} if only the matrix multiplications are quantized. Quantize only those"
            + "".join(f". Also, {fault}" for fault in wrong_ranges[:1])
        )
    return ProbeRun(wrong=some_of(wrong_ranges, "; ")) if wrong_ranges else forced()
