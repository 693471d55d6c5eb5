"""Beam search on the reference, written out so that no library's ending rules count."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.backends.client import BackendClient
from harness.golden.golden import Beam, Entry
from harness.golden.sketch import TOP_COLUMNS, Floats, log_sum_exp, top_ids

BEAMS = 3
BEAM_STEPS = 4
BEAM_ENTRIES = 2
BEAM_TRIES = 8


def telling_searches(client: BackendClient, entries: Sequence[Entry], max_new_tokens: int) -> list[Beam]:
    """Searches from a few of the entries. It prefers those on which the beams beat the greedy path: on the others, an
    engine with no search at all would pass."""
    searches, steps = list[_BeamSearch](), min(BEAM_STEPS, max_new_tokens)
    waiting = sorted(entries[:BEAM_TRIES], key=lambda entry: (_is_unbeatable(entry, steps), len(entry.prompt)))
    while (lacking := BEAM_ENTRIES - sum(not x.is_greedy() for x in searches)) and waiting:
        if len(searches) >= BEAM_ENTRIES and _is_unbeatable(waiting[0], steps):
            break
        searches += _search(client, waiting[:lacking], steps)
        del waiting[:lacking]
    return [search.result() for search in sorted(searches, key=_BeamSearch.is_greedy)[:BEAM_ENTRIES]]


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
