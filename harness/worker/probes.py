"""The ways in which a loaded model is exercised. A fault can live in any one of them alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from harness.protocol import Backend, Loaded, Request, Search, Unsupported
from harness.trace.golden import Entry, Golden
from harness.trace.sketch import Floats, Sketch, log_sum_exp, sketch
from harness.trace.trace import Output, ProbeRun
from harness.worker.batches import batches

POOLED_POSITIONS = 64
SHORT_LIMIT = 3
THREADS = 4


class Misshapen(Exception):
    """An answer has the wrong number of rows, positions or ids."""


class Probes:
    def __init__(self, backend: Backend, loaded: Loaded, golden: Golden, tick: Callable[[], None]) -> None:
        self._backend, self._loaded, self._golden, self._tick = backend, loaded, golden, tick
        self._text, self._random = golden.group("text"), golden.group("random")
        self._mode = loaded.modes[0]

    def in_order(self, *, production: bool) -> Iterator[tuple[str, Callable[[], ProbeRun]]]:
        text, random, modes = self._text, self._random, self._loaded.modes
        enough = sum(len(entry.target) for entry in text) >= POOLED_POSITIONS
        yield "batched", partial(self._forced, text if enough else text + random, self._mode)
        yield "random", partial(self._forced, random, self._mode)
        yield "single", partial(self._forced, text[:1] + random, self._mode, alone=True)
        for mode in modes[1:]:
            yield mode, partial(self._forced, random, mode)
        yield "greedy", self._greedy
        yield "stopping", self._stopping
        yield "beam", self._beam
        if production:
            yield "production", self._production
        yield "concurrent", self._concurrent
        # Where a prompt can be prefilled, feeding a long one token by token only takes time.
        long_modes = [mode for mode in modes if mode != "cached" or "prefill" not in modes]
        for mode in long_modes:
            name = "long" if mode == long_modes[0] else f"long-{mode}"
            yield name, partial(self._forced, self._golden.group("long"), mode, alone=True)
        yield "repeated", partial(self._forced, random, self._mode)

    def _forced(self, entries: Sequence[Entry], mode: str, *, alone: bool = False) -> ProbeRun:
        sketches: dict[str, Sketch] = {}
        for batch in [[entry] for entry in entries] if alone else batches(entries, self._golden.facts.width):
            sketches |= self._sketches(batch, mode)
        return ProbeRun(sketches=sketches)

    def _concurrent(self) -> ProbeRun:
        if not self._loaded.concurrent:
            raise Unsupported("the backend takes one request at a time")
        with ThreadPoolExecutor(THREADS) as pool:
            parts = pool.map(lambda entry: self._sketches([entry], self._mode), self._random)
            return ProbeRun(sketches={name: taken for part in parts for name, taken in part.items()})

    def _greedy(self) -> ProbeRun:
        return ProbeRun(outputs=self._generate(self._text, Search(max_new_tokens=self._limit)))

    def _production(self) -> ProbeRun:
        return ProbeRun(outputs=self._generate(self._text, Search(max_new_tokens=self._limit, production=True)))

    def _stopping(self) -> ProbeRun:
        """Alone, at each kind of stop: the model's own, a short limit, and a token that will come."""
        shortest = min(self._text, key=lambda entry: len(entry.target))
        longest = max(self._text, key=lambda entry: len(entry.target))
        end_id = longest.target[:SHORT_LIMIT][-1]
        return ProbeRun(
            outputs=self._generate([shortest], Search(max_new_tokens=self._limit))
            + self._generate([longest], Search(max_new_tokens=min(SHORT_LIMIT, self._limit)))
            + self._generate([longest], Search(max_new_tokens=self._limit, end_id=end_id))
        )

    def _beam(self) -> ProbeRun:
        outputs = []
        for beam in self._golden.beams:
            entry = self._golden[beam.entry]
            search = Search(max_new_tokens=len(beam.tokens), beams=beam.beams, end_id=beam.end_id)
            (output,) = self._generate([entry], search)
            forced = self._score(Request(entry.prompt, output.tokens)) if output.tokens else math.nan
            outputs.append(Output(**vars(output) | {"forced_score": forced}))
        return ProbeRun(outputs=outputs)

    @property
    def _limit(self) -> int:
        return self._golden.facts.max_new_tokens

    def _score(self, request: Request) -> float:
        (logits,) = self._logits([request], self._mode)
        if logits.ndim == 1:
            return float(logits.sum())
        with np.errstate(all="ignore"):
            pairs = zip(logits.astype(np.float64), request.target, strict=True)
            return sum(float(row[token]) - log_sum_exp(row) for row, token in pairs)

    def _sketches(self, batch: Sequence[Entry], mode: str) -> dict[str, Sketch]:
        answers = self._logits([Request(entry.prompt, entry.target) for entry in batch], mode)
        return {
            entry.name: sketch(logits, ids=entry.ids, forced=entry.target, width=self._golden.facts.width)
            for logits, entry in zip(answers, batch, strict=True)
        }

    def _logits(self, requests: Sequence[Request], mode: str) -> Iterator[Floats]:
        self._tick()
        width, answers = self._golden.facts.width, iter(self._backend.logits(requests, mode))
        for request in requests:
            if (answer := next(answers, None)) is None:
                raise Misshapen(f"a batch of {len(requests)} requests got fewer answers")
            logits = np.asarray(answer)
            if len(logits) != len(request.target):
                raise Misshapen(f"{len(logits)} positions came back for {len(request.target)} tokens")
            if logits.ndim > 1 and logits.shape[1] < width:
                raise Misshapen(f"the model has {logits.shape[1]:,} outputs for a vocabulary of {width:,}")
            yield logits

    def _generate(self, entries: Sequence[Entry], search: Search) -> list[Output]:
        outputs = []
        for batch in batches(entries, 1):
            self._tick()
            generated = self._backend.generate([entry.prompt for entry in batch], search)
            if len(generated) != len(batch):
                raise Misshapen(f"a batch of {len(batch)} prompts got {len(generated)} outputs")
            outputs += [
                Output(
                    entry=entry.name,
                    tokens=[int(token) for token in generation.tokens],
                    limit=search.max_new_tokens,
                    end_id=search.end_id,
                    score=None if generation.score is None else float(generation.score),
                )
                for entry, generation in zip(batch, generated, strict=True)
            ]
        return outputs
