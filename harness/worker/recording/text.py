"""Decoders and encoder-decoders: the reference's greedy output, and its beams."""

from dataclasses import replace

import numpy as np

from harness.errors import HarnessError
from harness.protocol import Request, Search
from harness.trace.golden import Beam, Entry, Input
from harness.trace.sketch import log_sum_exp, top_ids
from harness.worker import architecture, tokenizing
from harness.worker.asking import Asker
from harness.worker.recording.common import Recording

BEAMS = 3
BEAM_STEPS = 4
BEAM_ENTRIES = 2
BEAM_TRIES = 8


class TextRecording(Recording):
    def set_up(self) -> None:
        wanted, target = self._wanted, self._wanted.target_language
        if self._config.is_encoder_decoder:
            self.start_id = architecture.start_id(self._declared, self._config)
            forced = getattr(self._declared, "forced_bos_token_id", None)
            self.prefix = [] if forced is None else [forced]
        elif target or wanted.source_language:
            raise HarnessError("Only translation and speech models take languages. Remove them.")
        if target and wanted.seeded:
            self.prefix = self._source.draw(target, 1)
        elif target and not tokenizing.names_target_in_source(self.tokenizer, target):
            self.prefix = [tokenizing.language_id(self.tokenizer, target)]
            if type(self.tokenizer).__name__.startswith("MBartTokenizer"):
                self.start_id = self.prefix.pop()  # mBART-25 starts from the language itself
        self._prompts = self._text(new_tokens=wanted.max_new_tokens + len(self.prefix))

    def inputs(self, asker: Asker) -> list[Input]:
        text = []
        for batch in asker.batches(self._prompts):
            asker.tick()
            generated = asker.backend.generate(
                [item.prompt for item in batch], Search(max_new_tokens=self._wanted.max_new_tokens)
            )
            text += [replace(item, target=list(each.tokens)) for item, each in zip(batch, generated, strict=True)]
        long, self.unreached = self._source.long(self._wanted.long_cap, spare=len(self.prefix))
        return text + self._source.random() + long

    def width(self, outputs: int, inputs: list[Input]) -> int:
        """Rows past the tokenizer's last token are padding, which engines trim or extend as they like."""
        return min(outputs, max(len(self.vocabulary), *(max(item.target) + 1 for item in inputs)))

    def search(self, asker: Asker, entries: list[Entry]) -> None:
        """Prefers prompts on which the beams beat the greedy path: elsewhere no search at all would pass."""
        telling: list[Beam] = []
        others: list[Beam] = []
        for entry in entries[: min(BEAM_TRIES, len(self._prompts))]:
            if len(telling) < BEAM_ENTRIES:
                beam = self._beam(asker, entry)
                greedy = all(a == b for a, b in zip(beam.tokens, entry.target, strict=False))
                (others if greedy else telling).append(beam)
        self.beams = (telling + others)[:BEAM_ENTRIES]

    def _beam(self, asker: Asker, entry: Entry) -> Beam:
        beams: list[tuple[float, list[int]]] = [(0.0, [])]
        margin, best_case = np.inf, np.full(entry.ids.max() + 1, -np.inf)
        for _ in range(min(BEAM_STEPS, self._wanted.max_new_tokens)):
            asker.tick()
            requests = [Request(entry.prompt, [*tokens, 0]) for _, tokens in beams]
            rows = [logits[-1].astype(np.float64) for logits in asker.backend.logits(requests, "forward")]
            best_case = np.max([best_case, *(row[: len(best_case)] - row.max() for row in rows)], axis=0)
            candidates = [
                (score + float(row[token]) - log_sum_exp(row), [*tokens, int(token)])
                for (score, tokens), row in zip(beams, rows, strict=True)
                for token in top_ids(row[None], len(row))[0, : BEAMS + 1]
            ]
            candidates.sort(reverse=True)
            beams, margin = candidates[:BEAMS], min(margin, candidates[BEAMS - 1][0] - candidates[BEAMS][0])
        (score, tokens), end_id = beams[0], int(best_case.argmin())
        return Beam(entry=entry.name, beams=BEAMS, end_id=end_id, tokens=tokens, score=score, margin=float(margin))
