"""The weak points of pipeline parallel: the hand-over between stages, a layer that is left out, and tied embeddings."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from harness.backends.capabilities import PipelineStage
from harness.backends.client import BackendClient
from harness.backends.parallel import StageSeen
from harness.checks.sharding.proof import named
from harness.compare.probes import without_an_answer
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import FaultKind, Finding, Link, Probe, Verdict, not_examined
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.golden.noise import rms
from harness.golden.sketch import Floats

STAGES = Probe[StageSeen]("stages", "the stages of the pipeline")
_ROWS = 3  # of unequal lengths, so that the batch has padding
_ONE_FACTOR = 0.01  # what is left of the error once a factor is taken out. bfloat16 rounds by 0.004.
_ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}  # the largest relative error of each


class Stages(ModelCheck):
    """A stage has to get exactly what the one before it gave, so this is as sharp in bfloat16 as in float32."""

    probes = (STAGES,)
    link = Link.SHARDING
    needs = (BackendClient, PipelineStage)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        yield STAGES, partial(_watched, instance, golden)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        runs = [trace.probes[STAGES.name] for trace in evidence.traces if STAGES.name in trace.probes]
        if not runs:
            return
        if unanswered := next((run for run in runs if run.answer is None), None):
            yield from filter(None, [without_an_answer(STAGES.name, unanswered, evidence.golden)])
            return
        stages: list[StageSeen] = [run.answer for run in runs]
        if fault := next(_faults(stages, evidence), ""):
            yield Finding(STAGES.name, Verdict.TP_DRIFT, fault, kind=FaultKind.SHARDING)
        elif not all(before.handed_on and after.received for before, after in itertools.pairwise(stages)):
            yield not_examined(STAGES.name, "the hand-over between stages could not be watched", advice="")
        else:
            yield Finding(STAGES.name, Verdict.PASS, "each stage gets exactly what the one before it gave")


def _watched(instance: Instance, golden: Golden) -> StageSeen:
    client = instance[BackendClient]
    with instance[PipelineStage].watching_stage() as seen:
        for mode in client.loaded.modes:
            client.forced(golden.group("random")[:_ROWS], mode)
    return seen


def _faults(stages: Sequence[StageSeen], evidence: Evidence) -> Iterator[str]:
    def stage(rank: int) -> str:
        return f"stage {rank} (rank {rank}, {named('layer', evidence.ranks[rank].layers)})"

    for rank, seen in enumerate(stages):
        for given, got in zip(stages[rank - 1].handed_on if rank else (), seen.received, strict=False):
            if not np.array_equal(given, got, equal_nan=True):
                yield f"{stage(rank)} gets the activations of stage {rank - 1} {_changed(given, got)}"
        if seen.skipped_layers:
            yield f"{stage(rank)} skips {named('layer', seen.skipped_layers)}"
    first, last = stages[0].tied, stages[-1].tied
    # A checkpoint may have an output layer of its own whatever its config says, so this only names a cause.
    is_wrong = any(x.verdict.is_fault and x.probe and x.probe.sees_every_token for x in evidence.findings)
    if is_wrong and first is not None and last is not None and not np.array_equal(first, last):
        yield f"the output layer of {stage(len(stages) - 1)} is not the embeddings of stage 0, to which it is tied"


def _changed(given: Floats, got: Floats) -> str:
    if given.shape != got.shape:
        return f"in the shape {list(got.shape)}, for {list(given.shape)}"
    if not np.isfinite(got).all():
        return "with values that are not finite"
    error, factor = float(rms(got - given)), float((got * given).sum() / np.square(given).sum())
    if abs(factor - 1) > _ONE_FACTOR and rms(got - factor * given) < _ONE_FACTOR * error:
        return f"multiplied by {factor:.3g}"
    for dtype, most in _ROUNDING.items():
        if (np.abs(got - given) <= most * np.maximum(np.abs(given), rms(given))).all():
            return f"rounded, by as much as {dtype} would"
    return f"changed by {error / rms(given):.2g} of their size"
