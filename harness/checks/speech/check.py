"""Asks Whisper to transcribe, with and without timestamps and with beams, and to detect the language."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real

import numpy as np

from harness.backends.capabilities import SpeechFrontEnd
from harness.backends.client import BackendClient, Inapplicable, Misshapen, one_each, output_of
from harness.checks.decoding.check import BEAM, GREEDY, PRODUCTION, judge_generated, production
from harness.checks.decoding.forcing_back import scored, with_own_logits
from harness.checks.speech.end_to_end import WINDOW_FRAMES, end_to_end
from harness.compare.expectation import Expectation, NoExpectation
from harness.compare.probes import on_every_rank, without_an_answer
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import FaultKind, Finding, Probe, Verdict
from harness.core.instance import Instance
from harness.core.trace import Output, ProbeRun, Trace
from harness.golden.golden import Entry, Golden
from harness.golden.sketch import Floats
from harness.golden.whisper_settings import LATEST_FIRST_TIMESTAMP
from harness.protocol import Request, Search, SpeechBackend, Unsupported
from harness.support.spelling import counted

LANGUAGE = Probe[None]("language", generates=True, is_a_feature=True)
TIMESTAMPS = Probe[None]("timestamps", generates=True, is_a_feature=True)
END_TO_END = Probe[None]("end-to-end", "whole recordings, end-to-end", required=False, is_a_feature=True)

BEAMS = 3
BEAM_STEPS = 4
SUM_TOLERANCE = 0.05  # a hundred probabilities, each rounded to bfloat16


class Speech(ModelCheck):
    probes = (LANGUAGE, TIMESTAMPS, GREEDY, BEAM, END_TO_END, PRODUCTION)
    needs = (BackendClient, SpeechBackend)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        search = Search(max_new_tokens=golden.facts.max_new_tokens)
        if any(choices.probe == LANGUAGE.name for choices in golden.choices):
            yield LANGUAGE, partial(_language, instance, golden)
        for probe in (TIMESTAMPS, GREEDY):
            yield probe, partial(_transcribe, instance, golden, probe, search)
        yield BEAM, partial(_beam, instance, golden)
        if instance.find(SpeechFrontEnd):
            yield END_TO_END, partial(_end_to_end, instance, golden)
        if instance[BackendClient].has_decode_options:
            yield production(instance, partial(_transcribe, instance, golden, GREEDY, replace(search, production=True)))

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        return on_every_rank(evidence, self.probes, _judge)


def _judge(name: str, trace: Trace, expectation: Expectation | NoExpectation) -> Finding:
    if name != END_TO_END.name:
        return judge_generated(name, trace, expectation)
    if (run := trace.probes[name]).wrong:
        return Finding(name, Verdict.MISMATCH, run.wrong, kind=FaultKind.TOKENS)
    sound = Finding(name, Verdict.PASS, counted(len(run.transcripts), "whole recording"))
    return without_an_answer(name, run, expectation.golden) or sound


def _end_to_end(instance: Instance, golden: Golden) -> ProbeRun:
    client = instance[BackendClient]
    if golden.facts.audio_shape[1] != WINDOW_FRAMES or instance.context.ranks > 1 or golden.is_seeded:
        raise Inapplicable("it takes a trained model with windows of 30 s, on one rank")
    if client.loaded.defects:
        raise Unsupported("the audit's finding would kill the process, or make nonsense")
    return end_to_end(instance[SpeechFrontEnd].front_end(), golden, client.loaded.vocabulary, client.tick)


def _transcribe(instance: Instance, golden: Golden, probe: Probe[None], search: Search) -> ProbeRun:
    outputs = [
        output_of(entry, generation, search)
        for batch, requests in _requests(instance[BackendClient], golden, probe)
        for entry, generation in one_each(batch, instance[SpeechBackend].transcribe(requests, search))
    ]
    if search.production:
        return ProbeRun(outputs=outputs)
    own = [choices for choices in golden.choices if choices.probe == probe.name]
    entries = [replace(golden[x.entry], prompt=x.prompt, target=x.tokens) for x in own]
    return with_own_logits(instance[BackendClient], entries, outputs, partial(_rivals, golden))


def _rivals(golden: Golden, entry: Entry, step: int, logits: Floats) -> Floats:
    """The logits that Whisper's rules are sure to allow: words against a word, later times against a time."""
    settings, end, token = golden.facts.settings, golden.facts.end_ids[0], entry.target[step]
    first_time = golden.group("text")[0].prompt[-1] + 1  # the text entries' prompts end in <|notimestamps|>
    if token >= first_time and entry.prompt[-1] != first_time - 1:
        earlier = [x for x in entry.target[:step] if x >= first_time]
        return logits[earlier[-1] + 1 :] if earlier else logits[first_time:][:LATEST_FIRST_TIMESTAMP]
    if token == end and step and entry.target[step - 1] >= first_time:
        return logits[:0]  # after a lone timestamp no word may come
    allowed = logits[: end + 1].copy()
    allowed[settings["suppressed tokens"]] = -np.inf
    if step == 0:
        allowed[[x for x in settings["tokens suppressed at the start"] if x <= end]] = -np.inf
    return allowed


def _beam(instance: Instance, golden: Golden) -> ProbeRun:
    client, entry = instance[BackendClient], golden.group("text")[0]
    search = Search(max_new_tokens=BEAM_STEPS, beams=BEAMS)
    found = instance[SpeechBackend].transcribe([client.request(replace(entry, target=[]))], search)
    return ProbeRun(outputs=[scored(client, entry, output_of(*pair, search)) for pair in one_each([entry], found)])


def _language(instance: Instance, golden: Golden) -> ProbeRun:
    outputs = []
    for batch, requests in _requests(instance[BackendClient], golden, LANGUAGE):
        for entry, shares in one_each(batch, instance[SpeechBackend].detect_language(requests)):
            _check_languages(shares, golden.facts.settings["language ids"])
            best = max(shares, key=shares.__getitem__)
            outputs.append(Output(entry=entry.name, tokens=[int(best)], limit=1, score=math.log(shares[best])))
    return ProbeRun(outputs=outputs)


def _check_languages(shares: object, languages: list[int]) -> None:
    if not isinstance(shares, Mapping) or not all(isinstance(share, Real) for share in shares.values()):
        raise Misshapen("an answer is not a mapping from language tokens to probabilities")
    if sorted(shares) != languages:
        raise Misshapen(f"an answer has {len(shares)} languages, which are not the model's {len(languages)}")
    if not math.isclose(total := sum(shares.values()), 1, abs_tol=SUM_TOLERANCE):
        raise Misshapen(f"the languages' probabilities add up to {total:.3g}")


def _requests(client: BackendClient, golden: Golden, probe: Probe[None]) -> Iterator[tuple[list[Entry], list[Request]]]:
    own = [choices for choices in golden.choices if choices.probe == probe.name]
    for batch in client.batches([replace(golden[x.entry], prompt=x.prompt, target=[]) for x in own]):
        client.tick()
        yield batch, [client.request(entry) for entry in batch]
