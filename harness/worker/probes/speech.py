"""Probes of transcribing: with and without timestamps, beams, and language detection."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from harness.protocol import Request, Search
from harness.trace.golden import Entry
from harness.trace.trace import Output, ProbeRun
from harness.worker.asking import one_each
from harness.worker.probes.common import Named, Probes, output_of

BEAMS = 3
BEAM_STEPS = 4


class SpeechProbes(Probes):
    needs = ("logits", "transcribe", "detect_language")

    def _own(self, *, production: bool) -> Named:
        for probe in dict.fromkeys(choices.probe for choices in self._golden.choices):
            search = Search(max_new_tokens=self._limit)
            yield probe, self._language if probe == "language" else partial(self._transcribe, probe, search)
        yield "beam", self._beam
        if production:
            yield "production", partial(self._transcribe, "greedy", Search(max_new_tokens=self._limit, production=True))

    def _transcribe(self, probe: str, search: Search) -> ProbeRun:
        return ProbeRun(
            outputs=[
                output_of(entry, generation, search)
                for batch, requests in self._requests(probe)
                for entry, generation in one_each(batch, self._asker.backend.transcribe(requests, search))
            ]
        )

    def _beam(self) -> ProbeRun:
        entry, search = self._text[0], Search(max_new_tokens=BEAM_STEPS, beams=BEAMS)
        found = self._asker.backend.transcribe([self._asker.request(replace(entry, target=[]))], search)
        return ProbeRun(outputs=[self._scored(output_of(*pair, search)) for pair in one_each([entry], found)])

    def _language(self) -> ProbeRun:
        outputs = []
        for batch, requests in self._requests("language"):
            for entry, shares in one_each(batch, self._asker.backend.detect_language(requests)):
                best = max(shares, key=shares.get)
                outputs.append(Output(entry=entry.name, tokens=[int(best)], limit=1, score=math.log(shares[best])))
        return ProbeRun(outputs=outputs)

    def _requests(self, probe: str) -> Iterator[tuple[list[Entry], list[Request]]]:
        own = [choices for choices in self._golden.choices if choices.probe == probe]
        for batch in self._asker.batches([replace(self._golden[x.entry], prompt=x.prompt, target=[]) for x in own]):
            self._asker.tick()
            yield batch, [self._asker.request(entry) for entry in batch]
