"""Probes of transcribing: with and without timestamps, beams, and language detection."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real

import numpy as np

from harness.probes.client import Misshapen, one_each
from harness.probes.common import Named, Probes, output_of
from harness.probes.end_to_end import WINDOW_FRAMES, end_to_end
from harness.protocol import Request, Search, Unsupported
from harness.trace.golden import Entry
from harness.trace.sketch import Floats
from harness.trace.trace import Output, ProbeRun
from harness.trace.whisper_settings import LATEST_FIRST_TIMESTAMP

BEAMS = 3
BEAM_STEPS = 4
SUM_TOLERANCE = 0.05  # a hundred probabilities, each rounded to bfloat16


class SpeechProbes(Probes):
    needs = ("logits", "transcribe", "detect_language")

    def _own(self, *, production: bool) -> Named:
        for probe in dict.fromkeys(choices.probe for choices in self._golden.choices):
            search = Search(max_new_tokens=self._limit)
            yield probe, self._language if probe == "language" else partial(self._transcribe, probe, search)
        yield "beam", self._beam
        if hasattr(self._client.backend, "front_end"):
            yield "end-to-end", self._end_to_end
        if production:
            yield "production", partial(self._transcribe, "greedy", Search(max_new_tokens=self._limit, production=True))

    def _end_to_end(self) -> ProbeRun:
        is_seeded = "architecture" in self._golden.provenance.fingerprint
        if self._golden.facts.audio_shape[1] != WINDOW_FRAMES or self._ranks > 1 or is_seeded:
            return ProbeRun(skipped="it takes a trained model with windows of 30 s, on one rank", applies=False)
        if self._loaded.defects:
            raise Unsupported("the audit's finding would kill the process, or make nonsense")
        return end_to_end(self._client.backend.front_end(), self._golden, self._loaded.vocabulary, self._client.tick)

    def _transcribe(self, probe: str, search: Search) -> ProbeRun:
        outputs = [
            output_of(entry, generation, search)
            for batch, requests in self._requests(probe)
            for entry, generation in one_each(batch, self._client.backend.transcribe(requests, search))
        ]
        if search.production:
            return ProbeRun(outputs=outputs)
        own = [choices for choices in self._golden.choices if choices.probe == probe]
        entries = [replace(self._golden[x.entry], prompt=x.prompt, target=x.tokens) for x in own]
        return self._with_own_logits(entries, outputs)

    def _rivals(self, entry: Entry, step: int, logits: Floats) -> Floats:
        """The logits that Whisper's rules are sure to allow: words against a word, later times against a time."""
        settings, end, token = self._golden.facts.settings, self._golden.facts.end_ids[0], entry.target[step]
        first_time = self._text[0].prompt[-1] + 1  # the text entries' prompts end in <|notimestamps|>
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

    def _beam(self) -> ProbeRun:
        entry, search = self._text[0], Search(max_new_tokens=BEAM_STEPS, beams=BEAMS)
        found = self._client.backend.transcribe([self._client.request(replace(entry, target=[]))], search)
        return ProbeRun(outputs=[self._scored(output_of(*pair, search)) for pair in one_each([entry], found)])

    def _language(self) -> ProbeRun:
        outputs = []
        for batch, requests in self._requests("language"):
            for entry, shares in one_each(batch, self._client.backend.detect_language(requests)):
                self._check_languages(shares)
                best = max(shares, key=shares.get)
                outputs.append(Output(entry=entry.name, tokens=[int(best)], limit=1, score=math.log(shares[best])))
        return ProbeRun(outputs=outputs)

    def _check_languages(self, shares: object) -> None:
        languages = self._golden.facts.settings["language ids"]
        if not isinstance(shares, Mapping) or not all(isinstance(share, Real) for share in shares.values()):
            raise Misshapen("an answer is not a mapping from language tokens to probabilities")
        if sorted(shares) != languages:
            raise Misshapen(f"an answer has {len(shares)} languages, which are not the model's {len(languages)}")
        if not math.isclose(total := sum(shares.values()), 1, abs_tol=SUM_TOLERANCE):
            raise Misshapen(f"the languages' probabilities add up to {total:.3g}")

    def _requests(self, probe: str) -> Iterator[tuple[list[Entry], list[Request]]]:
        own = [choices for choices in self._golden.choices if choices.probe == probe]
        for batch in self._client.batches([replace(self._golden[x.entry], prompt=x.prompt, target=[]) for x in own]):
            self._client.tick()
            yield batch, [self._client.request(entry) for entry in batch]
