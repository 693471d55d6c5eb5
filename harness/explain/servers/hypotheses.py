"""A cause on a server is named only if the reference with that fault gives the server's numbers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from harness import registry
from harness.checks.serving.asking import on_target
from harness.checks.serving.heard import CLEARLY_LESS, FIRST_TOKENS, LONG, NUMBERS, PROMPTS, TEMPLATE, Heard
from harness.checks.serving.numbers import against_golden, judge_listings
from harness.checks.serving.texts import chats_for
from harness.compare.expectation import NoExpectation
from harness.core.check import Evidence
from harness.core.failures import StepFailed
from harness.core.finding import Verdict
from harness.core.step import ReferenceFiles
from harness.explain.observations import ServerFault, Tried
from harness.explain.servers.fitting import error_against, with_sketches
from harness.explain.servers.steps import plant_in_the_reference
from harness.explain.subject import CLEAR_GAIN, Cause, Test, Untested
from harness.instances.server.answers import Positions
from harness.instances.server.expectations import in_a_served_precision
from harness.runner.cell_run import CellRun
from harness.weights.inspection import Inspection

_MOST_ENTRIES = 4
# A cache's rounding is chaotic, so a simulation follows it only in part. Independent noise would give 1.4.
_FOLLOWS_A_CACHE = 0.8
_ADVICE = {
    ServerFault.BOS: ("start", "Let only one of the chat template and the tokenizer add the BOS token."),
    ServerFault.ADAPTER: ("adapter", "Load the adapter, and name it in your requests."),
    ServerFault.ROPE: ("rope", "Give it the reference's RoPE settings."),
    ServerFault.EPSILON: ("epsilon", "Give it the reference's epsilon, in its flags or in its model's files."),
    ServerFault.CACHE: ("cache-type", "Start it with an unquantized KV cache."),
}


def server_hypotheses(run: CellRun, evidence: Evidence) -> Iterator[tuple[str, Test]]:
    heard = Heard(evidence)
    if miscounted := _miscounted(heard):
        yield ServerFault.BOS, partial(_planted, run, heard, ServerFault.BOS, miscounted)
    if not heard.expectation and run.recorded.reference.base:  # its file's weights are wrong
        prompts = dict(list(heard.positions(PROMPTS).items())[:_MOST_ENTRIES])
        yield ServerFault.ADAPTER, partial(_planted, run, heard, ServerFault.ADAPTER, prompts)
    if not (positions := _wrong_positions(heard)):
        return
    faults = [ServerFault.ROPE, ServerFault.EPSILON, ServerFault.CACHE]
    faults += [] if miscounted else [ServerFault.BOS]
    faults += [ServerFault.ADAPTER] if run.recorded.reference.base else []
    yield from ((fault, partial(_planted, run, heard, fault, positions)) for fault in faults)
    yield "", partial(_on_one_token, heard, positions)


def _miscounted(heard: Heard) -> Positions:
    """The answers to prompts that have one token too many or too few, where the server shows no ids."""
    chats = zip(chats_for(heard.texts, heard.said), heard.evidence.answer(TEMPLATE) or (), strict=False)
    answers = {
        x.entry: y.answer for x, y in chats if x.entry and y.answer and not x.another_day and y.rendered.ids is None
    }
    positions = {
        name: on_target(heard.golden[name], answer, heard.texts)
        for name, answer in (answers | heard.greedy).items()
        if answer.prompt_tokens and abs(answer.prompt_tokens - len(heard.golden[name].prompt)) == 1
    }
    return dict([(name, steps) for name, steps in positions.items() if steps][: 2 * _MOST_ENTRIES])


def _wrong_positions(heard: Heard) -> Positions:
    """Those of the entries that are furthest off. A long one is taken only where no other probe has failed."""
    wrong = [x.probe for x in heard.evidence.findings if x.verdict is Verdict.DRIFT]
    short = [probe for probe in NUMBERS if probe in wrong and probe is not LONG]
    probes = short or (
        [LONG] if LONG in wrong else list(NUMBERS[:1]) if any(x and x.name == "signature" for x in wrong) else []
    )
    positions = {name: steps for probe in probes for name, steps in heard.positions(probe).items() if steps}
    worst = sorted(positions, key=lambda name: -error_against({name: positions[name]}, heard.golden))
    return {name: positions[name] for name in worst[: 1 if probes == [LONG] else _MOST_ENTRIES]}


async def _planted(run: CellRun, heard: Heard, fault: ServerFault, positions: Positions) -> Cause | None:
    expectation = heard.expectation or await in_a_served_precision(run.recorded, heard.said.precision)
    if isinstance(expectation, NoExpectation):
        raise Untested(str(expectation.reason))
    if not (tried := await _best(run, fault, positions)):
        raise Untested("the reference cannot have that fault")
    golden = with_sketches(heard.golden, tried.sketches)
    before, after = (error_against(positions, each) for each in (heard.golden, golden))
    fits = judge_listings("", against_golden(positions, golden), list(positions), expectation).verdict is Verdict.PASS
    if (fits and CLEAR_GAIN * after < before) or (fault is ServerFault.CACHE and after < _FOLLOWS_A_CACHE * before):
        key, advice = _ADVICE[fault]
        text = f"The server {tried.fault}."
        return Cause(
            text,
            before,
            after,
            "against the reference with that fault",
            heard.said.advice.get(key, advice),
        )
    if fits:
        raise Untested("the server's rounding is too coarse to tell")
    if fault is ServerFault.CACHE and _lies_in_attention(heard, positions):
        raise Untested("no cache that can be simulated here gives its numbers, and another kind may")
    return None


async def _best(run: CellRun, fault: ServerFault, positions: Positions) -> Tried | None:
    reference, inspection = run.recorded.reference, run.observation(Inspection)
    weights = inspection.read_back if inspection.may_be_read_back and fault is not ServerFault.ADAPTER else None
    job = plant_in_the_reference(run.recorded.files, positions, weights, fault, registry.CACHE_TYPES)
    task = await reference.with_weights(reference.task(job, "explaining", run.with_engine))
    if fault is ServerFault.ADAPTER and task.reference:
        task = replace(task, reference=ReferenceFiles(str(reference.base), task.reference.streamed))
    try:
        (tried,) = await reference.steps.run_uncached(task)
    except StepFailed as error:
        raise Untested(str(error)) from error
    return tried


async def _on_one_token(heard: Heard, positions: Positions) -> Cause | None:
    """With one token, attention has nothing to choose from. Other weights err there as much as anywhere."""
    if not (first := heard.errors(FIRST_TOKENS)):
        return None
    error = sorted(first)[len(first) // 2]
    if _lies_in_attention(heard, positions):
        text = f"A prompt of one token is off by only {error:.2g} nats, which points to attention or to its cache."
    else:
        text = f"A prompt of one token is off by {error:.2g} nats too, which points to the weights or to cached values."
    return Cause(text, None, None, "", is_a_clue=True)


def _lies_in_attention(heard: Heard, positions: Positions) -> bool:
    first = sorted(heard.errors(FIRST_TOKENS))
    return bool(first) and CLEARLY_LESS * first[len(first) // 2] < error_against(positions, heard.golden)
