"""Decoders and encoder-decoders: the reference's greedy output, and its beams."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.probes.batches import batches
from harness.probes.client import BackendClient
from harness.protocol import Search
from harness.reference import architecture
from harness.reference.recording.common import Recording
from harness.reference.recording.served import ServedRecording
from harness.support.errors import HarnessError
from harness.tokenizer import tokenizing
from harness.trace.golden import Beam, Entry, Input
from harness.trace.sketch import TOP_COLUMNS, Floats, log_sum_exp, top_ids
from harness.trace.wording import CHAT, ENDING, LONG_TEXT

BEAMS = 3
BEAM_STEPS = 4
BEAM_ENTRIES = 2
BEAM_TRIES = 8
_SERVED_TOKENS = {CHAT: 16, ENDING: 4, LONG_TEXT: 16}


class TextRecording(Recording):
    def set_up(self) -> None:
        given, target = self._given, self._given.target_language
        if self._config.is_encoder_decoder:
            self.start_id = architecture.start_id(self._declared, self._config)
            forced = getattr(self._declared, "forced_bos_token_id", None)
            self.prefix = [] if forced is None else [forced]
        elif target or given.source_language:
            raise HarnessError("Only translation and speech models take languages. Remove them.")
        if target and given.seeded:
            self.prefix = self._source.draw(target, 1)
        elif target and not tokenizing.names_target_in_source(self.tokenizer, target):
            self.prefix = [tokenizing.language_id(self.tokenizer, target)]
            if tokenizing.starts_from_the_language(self.tokenizer):
                self.start_id = self.prefix.pop()
        self.prompts = self._text(new_tokens=given.max_new_tokens + len(self.prefix))
        if given.for_servers and not (given.seeded or self._config.is_encoder_decoder):
            self.served = ServedRecording(self._path, self.tokenizer, self._source, given.prompts)

    def inputs(self, client: BackendClient) -> list[Input]:
        long, self.unreached = self._source.long(self._given.long_cap, spare=len(self.prefix))
        inputs = _continued(client, self.prompts, self._given.max_new_tokens) + self._source.random() + long
        if not self.served:
            return inputs
        for _, group in itertools.groupby(self.served.to_continue(long), key=lambda item: item.group):
            items = list(group)
            inputs += _continued(client, items, _SERVED_TOKENS[items[0].group])
        return inputs + self.served.first_tokens()

    def width(self, outputs: int, inputs: list[Input]) -> int:
        """Rows past the tokenizer's last token are padding, which engines trim or extend as they like."""
        return min(outputs, max([len(self.vocabulary), *(max(item.target) + 1 for item in inputs)]))

    def search(self, client: BackendClient, entries: list[Entry]) -> None:
        """Prefers prompts on which the beams beat the greedy path: elsewhere no search at all would pass."""
        tried, searches = entries[: min(BEAM_TRIES, len(self.prompts))], list[_BeamSearch]()
        steps = min(BEAM_STEPS, self._given.max_new_tokens)
        waiting = sorted(tried, key=lambda entry: (_is_unbeatable(entry, steps), len(entry.prompt)))
        while (lacking := BEAM_ENTRIES - sum(not x.is_greedy() for x in searches)) and waiting:
            if len(searches) >= BEAM_ENTRIES and _is_unbeatable(waiting[0], steps):
                break
            searches += _search(client, waiting[:lacking], steps)
            del waiting[:lacking]
        self.beams = [search.result() for search in sorted(searches, key=_BeamSearch.is_greedy)[:BEAM_ENTRIES]]


def _continued(client: BackendClient, items: Sequence[Input], tokens: int) -> list[Input]:
    continued = []
    for batch in batches(items, 1):  # generating keeps one position's logits at a time
        client.tick()
        generated = client.backend.generate([item.prompt for item in batch], Search(max_new_tokens=tokens))
        continued += [replace(item, target=list(each.tokens)) for item, each in zip(batch, generated, strict=True)]
    return continued


def search_again(client: BackendClient, beams: Sequence[Beam], entries: Sequence[Entry]) -> list[Beam]:
    """The same searches, on a model with other weights."""
    by_name = {entry.name: entry for entry in entries}
    searches = _search(client, [by_name[beam.entry] for beam in beams], len(beams[0].tokens)) if beams else []
    return [replace(search.result(), end_id=beam.end_id) for search, beam in zip(searches, beams, strict=True)]


def _is_unbeatable(entry: Entry, steps: int) -> bool:
    """Whether each path that leaves the greedy one is at once behind that one's whole score."""
    values = entry.sketch.values[:steps]
    best, second = values[:, TOP_COLUMNS][:, :2].T
    return len(values) == steps and bool((np.cumsum(best) - best + second < best.sum()).all())


def _search(client: BackendClient, entries: Sequence[Entry], steps: int) -> list["_BeamSearch"]:
    searches = [_BeamSearch(entry) for entry in entries]
    for _ in range(steps):
        asked = [replace(x.entry, target=[*tokens, 0]) for x in searches for _, tokens in x.beams]
        rows = iter([logits[-1].astype(np.float64) for _, logits in client.by_group(asked)])
        for search in searches:
            search.step([next(rows) for _ in search.beams])
    return searches


class _BeamSearch:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.beams: list[tuple[float, list[int]]] = [(0.0, [])]
        self._margin, self._best_case = np.inf, np.full(entry.ids.max() + 1, -np.inf)

    def step(self, rows: list[Floats]) -> None:
        """Takes each beam's next logits."""
        known = len(self._best_case)
        self._best_case = np.max([self._best_case, *(row[:known] - row.max() for row in rows)], axis=0)
        candidates = [
            (score + float(row[token]) - log_sum_exp(row), [*tokens, int(token)])
            for (score, tokens), row in zip(self.beams, rows, strict=True)
            for token in top_ids(row[None], len(row))[0, : BEAMS + 1]
        ]
        candidates.sort(reverse=True)
        self.beams = candidates[:BEAMS]
        self._margin = min(self._margin, candidates[BEAMS - 1][0] - candidates[BEAMS][0])

    def is_greedy(self) -> bool:
        return all(a == b for a, b in zip(self.beams[0][1], self.entry.target, strict=False))

    def result(self) -> Beam:
        (score, tokens), end_id = self.beams[0], int(self._best_case.argmin())
        return Beam(entry=self.entry.name, beams=BEAMS, end_id=end_id, tokens=tokens, score=score, margin=self._margin)
