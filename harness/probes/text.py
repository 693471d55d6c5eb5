"""Probes of generating text: greedy output, stopping and beams."""

from collections.abc import Sequence

from harness.probes.batches import batches
from harness.probes.client import Inapplicable, one_each
from harness.probes.common import Named, Probes, output_of
from harness.protocol import Search, Unsupported
from harness.trace.golden import Entry
from harness.trace.trace import Output, ProbeRun

SHORT_LIMIT = 3
FEW_TOKENS = 8
_LITTLE_TEXT = "Only the start of the first prompt's answer was generated. The logits of every prompt were judged."


class TextProbes(Probes):
    needs = ("logits", "generate")

    def _own(self, *, production: bool) -> Named:
        yield "greedy", self._greedy_on_the_prompts
        yield "stopping", self._stopping
        yield "beam", self._beam
        if production:
            search = Search(max_new_tokens=self._limit, production=True)
            yield "production", lambda: ProbeRun(outputs=self._generate(self._text, search))

    @property
    def _has_no_loop(self) -> bool:
        return hasattr(self._client.backend, "has_no_loop")

    def _greedy_on_the_prompts(self) -> ProbeRun:
        search, text = Search(max_new_tokens=self._limit), self._text
        if not (self._saves_time and self._has_no_loop):
            return self._greedy(text, search)
        # The loop is ours, and `prefill` has judged the logits that it chooses from.
        outputs = self._generate(text[:1], Search(max_new_tokens=min(FEW_TOKENS, self._limit)))
        return ProbeRun(outputs=outputs, remarks=[_LITTLE_TEXT])

    def _stopping(self) -> ProbeRun:
        """Tries each kind of stop on one request: the model's own, a short limit, and a token that will come."""
        if why := getattr(self._client.backend, "has_no_loop", ""):
            raise Inapplicable(why)
        shortest = min(self._text, key=lambda entry: len(entry.target))
        longest = max(self._text, key=lambda entry: len(entry.target))
        runs = [
            self._greedy([shortest], Search(max_new_tokens=self._limit)),
            self._greedy([longest], Search(max_new_tokens=min(SHORT_LIMIT, self._limit))),
        ]
        # A quantized model may never say the reference's token. Ranks take that one, as they must all ask alike.
        own = runs[1].outputs[0].tokens if self._ranks == 1 else []
        usable = own and own[-1] < self._golden.facts.tokens
        end_id = own[-1] if usable else longest.target[:SHORT_LIMIT][-1]
        runs.append(self._greedy([longest], Search(max_new_tokens=self._limit, end_id=end_id)))
        return ProbeRun(outputs=[run.outputs[0] for run in runs], unforced=max(run.unforced for run in runs))

    def _greedy(self, entries: Sequence[Entry], search: Search) -> ProbeRun:
        return self._with_own_logits(entries, self._generate(entries, search))

    def _beam(self) -> ProbeRun:
        if not self._golden.beams:
            raise Unsupported("the engine has no beam search" if self._has_no_loop else "the golden has no beams")
        outputs = []
        for beam in self._golden.beams:
            search = Search(max_new_tokens=len(beam.tokens), beams=beam.beams, end_id=beam.end_id)
            outputs += self._generate([self._golden[beam.entry]], search)
        return ProbeRun(outputs=list(map(self._scored, outputs)))

    def _generate(self, entries: Sequence[Entry], search: Search) -> list[Output]:
        outputs = []
        for batch in batches(entries, 1):
            self._client.tick()
            generated = self._client.backend.generate([entry.prompt for entry in batch], search)
            outputs += [output_of(entry, generation, search) for entry, generation in one_each(batch, generated)]
        return outputs
