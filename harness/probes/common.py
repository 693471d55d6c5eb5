"""The teacher-forced probes, which every task has."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import numpy as np

from harness.probes.activations import static_activations
from harness.probes.client import BackendClient, Misshapen
from harness.protocol import Generation, Loaded, Search, Unsupported
from harness.trace.golden import Entry, Golden
from harness.trace.sketch import Floats, Sketch, log_sum_exp
from harness.trace.trace import Output, ProbeRun

POOLED_POSITIONS = 64
THREADS = 4
LAST_STEPS = 16  # where a long input is to fill a window while decoding, these are the steps that pass it

Named = Iterator[tuple[str, Callable[[], ProbeRun]]]


class Probes:
    needs: tuple[str, ...]  # of a backend, beside `describe`

    def __init__(
        self, client: BackendClient, loaded: Loaded, golden: Golden, ranks: int, *, saves_time: bool = False
    ) -> None:
        self._ranks, self._saves_time = ranks, saves_time
        self._client, self._loaded, self._golden = client, loaded, golden
        self._text, self._random = golden.group("text"), golden.group("random")
        self._mode, self._limit = loaded.modes[0], golden.facts.max_new_tokens

    def in_order(self, *, production: bool) -> Named:
        text, random, modes = self._text, self._random, self._loaded.modes
        enough = sum(len(entry.target) for entry in text) >= POOLED_POSITIONS
        yield "batched", partial(self._forced, text if enough else text + random, self._mode)
        yield "random", partial(self._forced, random, self._mode)
        alone = random[:1] + random[-2:] if self._saves_time else text[:1] + random
        yield "single", partial(self._forced, alone, self._mode, alone=True)
        for mode in modes[1:]:
            yield mode, partial(self._forced, random, mode)
        if hasattr(self._client.backend, "unoptimized"):
            yield "unoptimized", self._unoptimized
        if hasattr(self._client.backend, "watching_overflow") and self._loaded.computed == "float16":
            yield "overflow", self._overflow
        if getattr(self._client.backend, "rounded_operators", list)():
            yield (
                "activations",
                partial(
                    static_activations,
                    self._client.backend,
                    partial(self._forced, text if enough else text + random, self._mode, alone=True),
                ),
            )
        yield from self._own(production=production)
        yield "concurrent", self._concurrent
        # Where a prompt can be prefilled, feeding a long one token by token only takes time.
        long_modes = [mode for mode in modes if mode != "cached" or "prefill" not in modes]
        long = cache(partial(self._forced, self._golden.group("long"), long_modes[0], alone=True))
        yield "long", long
        for mode in long_modes[1:]:
            if self._saves_time and (self._golden.facts.task, long_modes[0], mode) == ("decoder", "forward", "prefill"):
                yield f"long-{mode}", partial(self._decoding_the_ends, long)
            else:
                yield f"long-{mode}", partial(self._forced, self._golden.group("long"), mode, alone=True)
        yield "repeated", partial(self._forced, random, self._mode)

    def _own(self, *, production: bool) -> Named:
        raise NotImplementedError

    def _forced(self, entries: Sequence[Entry], mode: str, *, alone: bool = False) -> ProbeRun:
        sketches: dict[str, Sketch] = {}
        for batch in [[entry] for entry in entries] if alone else self._client.batches(entries):
            sketches |= self._client.sketches(batch, mode)
        return ProbeRun(sketches=sketches)

    def _decoding_the_ends(self, in_one_pass: Callable[[], ProbeRun]) -> ProbeRun:
        """Prefills all but the last steps of each long input. The positions before those are the one pass's."""
        sketches, cut = {}, -LAST_STEPS
        for entry in self._golden.group("long"):
            prompt, before = entry.prompt + entry.target[:cut], in_one_pass().sketches[entry.name]
            end = replace(entry, prompt=prompt, target=entry.target[cut:], ids=entry.ids[cut:])
            (last,) = self._client.sketches([end], "prefill").values()
            sketches[entry.name] = Sketch(
                np.vstack([before.values[:cut], last.values]), np.r_[before.top[:cut], last.top]
            )
        return ProbeRun(sketches=sketches)

    def _unoptimized(self) -> ProbeRun:
        with self._client.backend.unoptimized():
            return self._forced(self._random, self._mode)

    def _overflow(self) -> ProbeRun:
        with self._client.backend.watching_overflow() as overflows:
            run = self._forced(self._ordinary(), self._mode, alone=True)
        return ProbeRun(wrong=overflows[0]) if overflows else run

    def _ordinary(self) -> list[Entry]:
        return [*self._text, *self._random]

    def _concurrent(self) -> ProbeRun:
        if not self._loaded.concurrent and self._ranks > 1:
            return ProbeRun(skipped="all ranks must get their requests in the same order", applies=False)
        if not self._loaded.concurrent:
            raise Unsupported("the backend takes one request at a time")
        with ThreadPoolExecutor(THREADS) as pool:
            entries = self._random[-2:] if self._saves_time else self._random
            parts = pool.map(lambda entry: self._client.sketches([entry], self._mode), entries)
            return ProbeRun(sketches={name: taken for part in parts for name, taken in part.items()})

    def _with_own_logits(self, entries: Sequence[Entry], outputs: Sequence[Output]) -> ProbeRun:
        """Forces outputs back through the engine, in the batches and by the code path that generated them.

        Each entry has the prompt that was used and the reference's tokens. A batch that has those needs no check.
        """
        mode = next(mode for mode in ("prefill", "cached", "forward") if mode in self._loaded.modes)
        by_name, checked = {output.entry: output for output in outputs}, []
        for batch in self._client.batches(entries):
            own = [by_name[entry.name] for entry in batch]
            if all(x.tokens == entry.target[: len(x.tokens)] for entry, x in zip(batch, own, strict=True)):
                checked += own
                continue
            forced = [
                replace(entry, target=self._forcible(x) or entry.target) for entry, x in zip(batch, own, strict=True)
            ]
            try:
                answers = list(self._client.answers(forced, mode))
            except Unsupported as error:
                return ProbeRun(outputs=list(outputs), unforced=str(error))
            if answers[0][1].ndim == 1:
                return ProbeRun(outputs=list(outputs), unforced="the engine gives no whole logits")
            for output, (entry, logits) in zip(own, answers, strict=True):
                checked.append(replace(output, behind=self._behind(entry, logits) if output.tokens else []))
        return ProbeRun(outputs=checked)

    def _forcible(self, output: Output) -> list[int]:
        """The tokens up to the limit or the model's end token. What goes past either is a fault of stopping."""
        ends = [step + 1 for step, token in enumerate(output.tokens) if token in self._golden.facts.end_ids]
        return output.tokens[: min([output.limit, *ends])]

    def _behind(self, entry: Entry, logits: Floats) -> list[float]:
        if max(entry.target) >= logits.shape[1]:
            raise Misshapen(f"token {max(entry.target):,} was generated, and the logits have {logits.shape[1]:,}")
        rows = logits[:, : self._golden.facts.width]
        with np.errstate(all="ignore"):
            best = [self._rivals(entry, step, row).max(initial=-np.inf) for step, row in enumerate(rows)]
            return [float(x) for x in np.maximum(best - logits[range(len(rows)), entry.target], 0)]

    def _rivals(self, entry: Entry, step: int, logits: Floats) -> Floats:
        """The logits of the tokens that could have been chosen at this step."""
        return logits

    def _scored(self, output: Output) -> Output:
        """Adds the score that the same engine gives the same tokens, teacher-forced."""
        if not output.tokens:
            return replace(output, forced_score=math.nan)
        ((_, logits),) = self._client.answers([replace(self._golden[output.entry], target=output.tokens)], self._mode)
        if logits.ndim == 1:
            return replace(output, forced_score=float(logits.sum()))
        with np.errstate(all="ignore"):
            pairs = zip(logits.astype(np.float64), output.tokens, strict=True)
            return replace(output, forced_score=sum(float(row[token]) - log_sum_exp(row) for row, token in pairs))


def output_of(entry: Entry, generation: Generation, search: Search) -> Output:
    tokens = np.asarray(getattr(generation, "tokens", None))
    if tokens.ndim != 1 or (tokens.size and (tokens.dtype.kind not in "iu" or tokens.min() < 0)):
        raise Misshapen(f"the output for {entry.name} is not a Generation whose tokens are a list of ids")
    score = None if generation.score is None else float(generation.score)
    limit, end_id = search.max_new_tokens, search.end_id
    return Output(entry=entry.name, tokens=tokens.tolist(), limit=limit, end_id=end_id, score=score)
