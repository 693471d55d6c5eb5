"""Asks a backend to generate: greedily, up to each kind of stop, with beams, and with the variant's own options."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from harness.backends.batches import batches
from harness.backends.capabilities import NoDecodingLoop
from harness.backends.client import BackendClient, Inapplicable, one_each, output_of
from harness.checks.decoding.forcing_back import scored, with_own_logits
from harness.checks.decoding.own_logits import compare_with_own_logits
from harness.checks.decoding.tokens import compare_beams, compare_choices, compare_greedy, compare_production, unhealthy
from harness.compare.expectation import Expectation, NoExpectation
from harness.compare.probes import on_every_rank, without_an_answer
from harness.compare.routes import for_own_routes
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.failures import describe_error
from harness.core.finding import RECORD_AGAIN, Finding, Probe, SkipCause, not_examined, skipped
from harness.core.instance import Instance, TextGeneration
from harness.core.trace import Output, ProbeRun, Trace
from harness.golden.golden import BEAMS, Beam, Entry, Golden
from harness.protocol import Search, Unsupported
from harness.reference.beams import telling_searches
from harness.support.errors import HarnessError

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder

GREEDY = Probe[None]("greedy", "greedy decoding", generates=True)
STOPPING = Probe[None]("stopping", generates=True)
BEAM = Probe[None]("beam", "beam search", required=False, generates=True, is_a_feature=True)
PRODUCTION = Probe[None]("production", "your production decoding", generates=True)

SHORT_LIMIT = 3
FEW_TOKENS = 8
_LITTLE_TEXT = "Only the start of the first prompt's answer was generated. The logits of every prompt were judged."


class Decoding(ModelCheck):
    probes = (GREEDY, STOPPING, BEAM, PRODUCTION)
    needs = (BackendClient, TextGeneration)
    part, needs_its_part = BEAMS, False

    def record(self, reference: "Recorder") -> list[Beam]:
        with reference.client.routed_by(reference.routing):
            return telling_searches(reference.client, reference.golden.group("text"), reference.inputs.max_new_tokens)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        yield GREEDY, partial(_greedy_on_the_prompts, instance, golden)
        yield STOPPING, partial(_stopping, instance, golden)
        yield BEAM, partial(_beam, instance, golden)
        if instance[BackendClient].has_decode_options:
            search = Search(max_new_tokens=golden.facts.max_new_tokens, production=True)
            yield production(instance, lambda: ProbeRun(outputs=_generate(instance, golden.group("text"), search)))

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        yield from on_every_rank(evidence, self.probes, judge_generated)
        if BEAMS.name in evidence.missing:
            yield not_examined("beam search", "the golden has no beams", advice=RECORD_AGAIN)


def production(instance: Instance, generate: Callable[[], ProbeRun]) -> Question:
    """The probe of the `decode` table. Options that the engine refuses are a fault of the case, not of the model."""

    def ask() -> ProbeRun:
        try:
            return generate()
        except (TypeError, ValueError) as error:
            if type(error) is not TypeError and (type(error) is not ValueError or instance.runs[GREEDY.name].raised):
                raise
            limit = instance[BackendClient].facts.max_new_tokens
            raise HarnessError(
                f"The engine refuses the `decode` table, with max_new_tokens = {limit}. {describe_error(error)[:160]}"
            ) from error

    return PRODUCTION, ask


def judge_generated(name: str, trace: Trace, expectation: Expectation | NoExpectation) -> Finding:
    run, golden = trace.probes[name], expectation.golden
    if finding := without_an_answer(name, run, golden):
        return finding
    if isinstance(expectation, NoExpectation):
        ill = unhealthy(name, run.outputs, golden, trace.piece)
        return ill or skipped(name, SkipCause.EARLIER_STEP, expectation.reason)
    # Tokens that were forced back took the routes that they were generated on, if the engine can be made to.
    of_own_logits = expectation
    if not run.follows_routes:
        expectation = for_own_routes(expectation, [output.entry for output in run.outputs])
        of_own_logits = of_own_logits if any(each.overturned for each in trace.probes.values()) else expectation
    if name == BEAM.name:
        return compare_beams(name, run.outputs, expectation)
    if name == PRODUCTION.name:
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


def _greedy_on_the_prompts(instance: Instance, golden: Golden) -> ProbeRun:
    text, limit = golden.group("text"), golden.facts.max_new_tokens
    if not (instance.saves_time and instance.find(NoDecodingLoop) is not None):
        return _greedy(instance, text, Search(max_new_tokens=limit))
    # The loop is ours, and `prefill` has judged the logits that it chooses from.
    outputs = _generate(instance, text[:1], Search(max_new_tokens=min(FEW_TOKENS, limit)))
    return ProbeRun(outputs=outputs, remarks=[_LITTLE_TEXT])


def _stopping(instance: Instance, golden: Golden) -> ProbeRun:
    """Tries each kind of stop on one request: the model's own, a short limit, and a token that will come."""
    if instance.find(NoDecodingLoop):
        raise Inapplicable("the engine leaves the decoding loop to its caller")
    text, limit = golden.group("text"), golden.facts.max_new_tokens
    shortest, longest = (pick(text, key=lambda entry: len(entry.target)) for pick in (min, max))
    runs = [
        _greedy(instance, [shortest], Search(max_new_tokens=limit)),
        _greedy(instance, [longest], Search(max_new_tokens=min(SHORT_LIMIT, limit))),
    ]
    # A quantized model may never say the reference's token. Ranks take that one, as they must all ask alike.
    own = runs[1].outputs[0].tokens if instance.context.ranks == 1 else []
    end_id = own[-1] if own and own[-1] < golden.facts.tokens else longest.target[:SHORT_LIMIT][-1]
    runs.append(_greedy(instance, [longest], Search(max_new_tokens=limit, end_id=end_id)))
    return ProbeRun(outputs=[run.outputs[0] for run in runs], unforced=max(run.unforced for run in runs))


def _beam(instance: Instance, golden: Golden) -> ProbeRun:
    if not golden.beams:
        has_no_loop = instance.find(NoDecodingLoop)
        raise Unsupported("the engine has no beam search" if has_no_loop else "the golden has no beams")
    outputs = []
    for beam in golden.beams:
        search = Search(max_new_tokens=len(beam.tokens), beams=beam.beams, end_id=beam.end_id)
        outputs += _generate(instance, [golden[beam.entry]], search)
    return ProbeRun(outputs=[scored(instance[BackendClient], golden[output.entry], output) for output in outputs])


def _greedy(instance: Instance, entries: Sequence[Entry], search: Search) -> ProbeRun:
    return with_own_logits(instance[BackendClient], entries, _generate(instance, entries, search))


def _generate(instance: Instance, entries: Sequence[Entry], search: Search) -> list[Output]:
    outputs = []
    for batch in batches(entries, 1):
        instance.context.progress()
        generated = instance[TextGeneration].generate([entry.prompt for entry in batch], search)
        outputs += [output_of(entry, generation, search) for entry, generation in one_each(batch, generated)]
    return outputs
