"""The experts of a model that is split over ranks: each one's place, and routes that load the ranks unevenly.

Prompts reach only some of the experts, and spread over the ranks. So each layer's experts are called directly, on
routes that are chosen here. Their output is linear in the routing weights: what each of the reference's experts gives
for a few fixed vectors predicts it for any route.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from harness.backends.capabilities import SplitExperts
from harness.backends.client import BackendClient
from harness.backends.parallel import ExpertLayer, Experts
from harness.compare.expectation import Expectation
from harness.compare.probes import without_an_answer
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.failures import NotMeasured
from harness.core.finding import (
    WITH_THE_REFERENCE,
    FaultKind,
    Finding,
    Link,
    Probe,
    SkipCause,
    Verdict,
    not_examined,
    skipped,
)
from harness.core.instance import Instance
from harness.core.roundings import Rounding
from harness.core.step import Context, step
from harness.core.trace import ProbeRun
from harness.golden.checksums import layer_of
from harness.golden.golden import Golden, GoldenFiles
from harness.golden.sketch import Floats, Ids
from harness.protocol import Loaded, Unsupported
from harness.support.messages import Phrase

if TYPE_CHECKING:
    from harness.sources.recorded import Files

_VECTORS = 3
_SKETCH = 32  # numbers that stand for one output
_CROWD = 96  # tokens on the same experts, which is past the capacity that an even load would give them
# The largest error of one token, as a share of its output. docs/method/sharding.md has what sound experts reach.
_LIMITS = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
_LEAST_FLOAT16 = 2.0**-14  # below this it has fewer digits
_EXPLAINED = 0.2  # a named fault leaves at most this share of the error


@dataclass(frozen=True)
class Dispatch:
    """One call of one layer's experts. Token i is the fixed vector i modulo their number."""

    layer: ExpertLayer
    when: str
    experts: Ids  # [tokens, experts of a token]
    weights: Floats
    outputs: Floats  # [tokens, sketch]


@dataclass(frozen=True)
class _Expected:
    tables: dict[ExpertLayer, Floats] = field(default_factory=dict)  # [experts, vectors, sketch]
    why_not: Phrase = ""


EXPERTS = Probe[list[Dispatch]]("experts", "each expert, and uneven routes", forces_routes=False)


class ExpertDispatch(ModelCheck):
    probes = (EXPERTS,)
    link = Link.SHARDING
    needs = (BackendClient, SplitExperts)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        yield EXPERTS, partial(_dispatches, instance)

    async def follow_up(self, files: "Files", evidence: Evidence) -> _Expected | None:
        dispatches = [x for trace in evidence.traces for x in trace.probes.get(EXPERTS.name, ProbeRun()).answer or ()]
        if not dispatches or not isinstance(evidence.expectation, Expectation):
            return None
        weights = same.rounding if (same := evidence.expectation.same_weights) else None
        if not weights and not set(evidence.traces[0].loaded.stored) <= {"float32"}:
            return _Expected(why_not="the reference cannot be given these rounded weights")
        job = run_each_expert(files.recorded.of_the_model, list(dict.fromkeys(x.layer for x in dispatches)), weights)
        try:
            return _Expected(await files.recorded.reference.measure(job, "running each expert", files.with_engine))
        except NotMeasured as error:
            return _Expected(why_not=error.reason)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        runs = [trace.probes[EXPERTS.name] for trace in evidence.traces if EXPERTS.name in trace.probes]
        expected, one_rank = evidence.get(_Expected), evidence.one_rank
        has_wrong_weights = any(x.verdict.is_fault and x.link is Link.WEIGHTS for x in evidence.findings)
        if unanswered := next((run for run in runs if run.answer is None), None):
            yield from filter(None, [without_an_answer(EXPERTS.name, unanswered, evidence.golden)])
        elif runs and not any(run.answer for run in runs):
            yield not_examined(EXPERTS.name, "its experts cannot be called on routes of our choice", advice="")
        elif runs and (not expected or has_wrong_weights or (one_rank and not one_rank.is_sound)):
            yield skipped(EXPERTS.name, SkipCause.EARLIER_STEP, "the model is not known to be right on one rank")
        elif expected and expected.why_not:
            yield not_examined(EXPERTS.name, expected.why_not, advice=WITH_THE_REFERENCE)
        elif expected:
            yield judge_dispatches([run.answer for run in runs], expected.tables, evidence.ranks)


@step
def run_each_expert(
    context: Context, files: GoldenFiles, layers: Sequence[ExpertLayer], weights: Rounding | None
) -> dict[ExpertLayer, Floats]:
    """What each of the reference's experts gives for each of the fixed vectors."""
    from harness.reference import rounded
    from harness.reference.experts import ModelExperts, expert_weights
    from harness.reference.model import load_reference

    model, tables = load_reference(context, files.load().facts).model, {}
    if not {layer.name for layer in layers} <= expert_weights(model).keys():
        raise Unsupported("the reference's release of transformers keeps its experts in other modules")
    with rounded.applied(weights, model):
        experts = ModelExperts(model)
        for layer in layers:
            context.progress("")
            each = np.repeat(np.arange(layer.count), _VECTORS)[:, None]
            outputs = _sketched(experts, layer, each, np.ones(each.shape, np.float32))
            tables[layer] = outputs.reshape(layer.count, _VECTORS, _SKETCH)
    return tables


def _dispatches(instance: Instance) -> list[Dispatch]:
    experts, client = instance[SplitExperts].split_experts, instance[BackendClient]
    held = instance.context.gather("experts", list(client.loaded.experts)) or []
    dispatches = []
    for layer in experts.layers():
        client.tick()
        for when, chosen, weights in _routes(layer, held):
            dispatches.append(Dispatch(layer, when, chosen, weights, _sketched(experts, layer, chosen, weights)))
    return dispatches


def _routes(layer: ExpertLayer, held: Sequence[Sequence[int]]) -> Iterator[tuple[str, Ids, Floats]]:
    def among(experts: Sequence[int], tokens: int, stay: int = 1) -> tuple[Ids, Floats]:
        """The tokens go round these experts, and `stay` tokens in a row take the same."""
        slots = np.arange(tokens)[:, None] // stay + np.arange(min(layer.per_token, len(experts)))
        weights = np.random.default_rng(0).uniform(0.5, 1, slots.shape).astype(np.float32)
        return np.asarray(experts)[slots % len(experts)], weights / weights.sum(axis=1, keepdims=True)

    every = range(layer.count)
    chosen, weights = among(every, layer.count * _VECTORS, stay=_VECTORS)
    yield "", chosen, np.float32(np.arange(weights.shape[1]) == 0) * np.ones_like(weights)
    yield "with the tokens spread over all experts", *among(every, 2 * layer.count + 1)
    yield "with a single token", *among(every[::-1], 1)
    for rank, own in ((rank, own) for rank, own in enumerate(held) if 0 < len(own) < layer.count):
        yield f"with all tokens on rank {rank}, and none on the others", *among(own, _CROWD, stay=_CROWD)


def _sketched(experts: Experts, layer: ExpertLayer, chosen: Ids, weights: Floats) -> Floats:
    random = np.random.default_rng(0)
    vectors = layer.scale * random.standard_normal((_VECTORS, layer.width), np.float32)
    outputs = experts.run(layer, vectors[np.arange(len(chosen)) % _VECTORS], chosen, weights)
    return outputs @ random.standard_normal((outputs.shape[1], _SKETCH), np.float32)


def judge_dispatches(
    by_rank: Sequence[Sequence[Dispatch]], tables: dict[ExpertLayer, Floats], ranks: Sequence[Loaded]
) -> Finding:
    """The first call that is wrong on any rank names the fault."""
    dtype, worst = ranks[0].computed, 0.0
    calls = [(number, call) for own in by_rank for number, call in enumerate(own)]
    for _, call in sorted(calls, key=lambda pair: (layer_of(pair[1].layer.name) or 0, pair[0])):
        tokens = np.arange(len(call.experts))
        table = tables[call.layer][:, tokens % _VECTORS]  # [experts, tokens, sketch]
        terms = call.weights[..., None] * table[call.experts, tokens[:, None]]
        sizes, residues = np.linalg.norm(terms, axis=(1, 2)), call.outputs - terms.sum(axis=1)
        least = _LEAST_FLOAT16 * (call.layer.width * _SKETCH) ** 0.5 if dtype == "float16" else 0
        errors = np.linalg.norm(residues, axis=1) / np.maximum(sizes, max(float(np.median(sizes)), least) or 1)
        errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
        if (worst := max(worst, float(errors.max()))) > _LIMITS[dtype]:
            token = int((errors >= min(worst / 2, 0.5)).argmax())
            fault = _fault(call, token, residues[token], terms[token], table[:, token], ranks)
            fault = fault or f"{_experts_of(call, token, ranks)} is off by {errors[token]:.2g} of its size"
            place = ", ".join(filter(None, [f"in layer {layer_of(call.layer.name)}", call.when]))
            return Finding(EXPERTS.name, Verdict.TP_DRIFT, f"{place}, {fault}", kind=FaultKind.SHARDING)
    reason = f"each expert gives the reference's output to within {worst:.1g} of its size, on even and uneven routes"
    return Finding(EXPERTS.name, Verdict.PASS, reason, ratios={"token": worst})


def _fault(call: Dispatch, token: int, residue: Floats, terms: Floats, table: Floats, ranks: Sequence[Loaded]) -> str:
    """The fault that accounts for one token's error, if one of those that are known does."""
    most = _EXPLAINED * np.linalg.norm(residue)
    for expert, weight, term in zip(call.experts[token].tolist(), call.weights[token], terms, strict=True):
        if np.linalg.norm(residue + term) < most:
            return f"a token that is sent to {_placed(call, expert, ranks)} is dropped"
        left = np.linalg.norm(residue + term - weight * table, axis=1)
        if left.min() < most:
            return f"{_placed(call, expert, ranks)} gives the output of expert {left.argmin()}"
    if np.linalg.norm(residue + terms.sum(axis=0)) < most:
        return f"a token is dropped: {_experts_of(call, token, ranks)} is zero"
    return ""


def _experts_of(call: Dispatch, token: int, ranks: Sequence[Loaded]) -> str:
    experts = call.experts[token][call.weights[token] > 0].tolist()
    return "the output of " + " and ".join(_placed(call, expert, ranks) for expert in experts)


def _placed(call: Dispatch, expert: int, ranks: Sequence[Loaded]) -> str:
    layer = layer_of(call.layer.name)
    holders = (rank for rank, x in enumerate(ranks) if expert in x.experts and (layer in x.layers or not x.layers))
    return f"expert {expert} on " + next((f"rank {rank}" for rank in holders), "no rank")
