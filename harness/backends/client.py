"""Puts a golden's entries to a backend, and holds the answers to their shapes."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from harness.backends import audio
from harness.backends.batches import batches
from harness.backends.capabilities import ForcedRoutes, declared_by
from harness.core.trace import Output, ProbeRun
from harness.golden.golden import Entry, Facts, Golden, Input
from harness.golden.head import BY_TOKEN, pool
from harness.golden.routes import Routing
from harness.golden.sketch import SLICES, Floats, Sketch, sketch, sketch_states
from harness.images import drawing
from harness.protocol import Generation, Loaded, Request, Search, Unsupported

T = TypeVar("T")
I = TypeVar("I", bound=Input)  # noqa: E741


NO_HEAD = "the artifact gives hidden states, and leaves the head to your code"


class Inapplicable(Unsupported):
    """The probe has no meaning for this artifact, so nothing is missing without it."""


class Misshapen(Exception):
    """An answer has the wrong number of rows, positions or ids."""


def one_each(asked: Sequence[I], answers: Iterable[T]) -> Iterator[tuple[I, T]]:
    if not isinstance(answers, Iterable):
        raise Misshapen(f"the answer to a batch is {type(answers).__name__}, and not one answer a request")
    answers = iter(answers)
    for item in asked:
        if (answer := next(answers, None)) is None:
            raise Misshapen(f"a batch of {len(asked)} requests got fewer answers")
        yield item, answer
    if list(itertools.islice(answers, 1)):
        raise Misshapen(f"a batch of {len(asked)} requests got more answers")


def as_floats(answer: Any) -> Floats:
    try:
        rows = np.asarray(answer)
    except ValueError as error:
        raise Misshapen("an answer's positions differ in width") from error
    if rows.dtype.kind in "OSUb" or rows.ndim == 0:
        raise Misshapen(f"an answer is {type(answer).__name__} of {rows.dtype}, and not an array of numbers")
    return rows


class BackendClient:
    """The capability to force tokens through a model in this process, and to get its whole logits or states."""

    def __init__(
        self, backend: Any, facts: Facts, clips: Mapping[str, audio.Samples], tick: Callable[[], None] = lambda: None
    ) -> None:
        self.backend, self.facts, self.tick = backend, facts, tick
        self._clips = clips
        self.sketching = 0.0  # seconds that were the harness's, not the engine's
        self.pooled: dict[str, Floats] = {}  # an encoder's first answer to each prompt, for its head
        self.heads: dict[str, Floats] = {}  # what the artifact's own head gave
        self.loaded = Loaded(computed="float32")  # what the backend says of itself, once an instance has asked it
        self.has_decode_options = False  # the variant has a `decode` table
        self._dimensions: dict[str, int] = {}  # of the answers in each mode
        self._features = lru_cache(8)(lambda name: audio.log_mel(audio.clip(name, clips), *facts.audio_shape))

    def request(self, item: Input) -> Request:
        features = self._features(item.clip) if item.clip else None
        if item.image:
            features = drawing.normalized(item.image, self._clips, self.facts.image_shape, self.facts.image_scale)
        target = item.target if item.kind == "logits" else ()
        return Request(item.prompt, target, token_types=item.token_types, features=features)

    def batches(self, items: Sequence[I]) -> Iterator[list[I]]:
        return batches(items, self.facts.embedding_width if self.facts.task == "encoder" else self.facts.width)

    def answers(self, batch: Sequence[I], mode: str) -> Iterator[tuple[I, Floats]]:
        """One row a position: logits, or hidden states."""
        self.tick()
        requests = [self.request(item) for item in batch]
        if batch[0].kind == "head":
            yield from ((item, self._of_head(item, x)) for item, x in one_each(batch, self.backend.head(requests)))
            return
        if batch[0].kind == "logits":
            answers = self.backend.logits(requests, mode)
        else:
            answers = self._encode(requests, pooled=batch[0].kind == "pooled")
        for item, answer in one_each(batch, answers):
            yield item, self._checked(as_floats(answer), item, mode)

    def _of_head(self, item: Input, answer: Any) -> Floats:
        values, count = as_floats(answer), self.facts.head_outputs
        shape = [len(item.prompt), count] if self.facts.head in BY_TOKEN else [count]
        if list(values.shape) != shape:
            raise Misshapen(f"its head gives the shape {list(values.shape)}, and the reference's gives {shape}")
        if self.facts.head_normalizes and self.backend.leaves_normalizing:
            values = values / np.linalg.norm(values)
        self.heads[item.name] = values
        # Repeated, so that no slice of the sketch is empty.
        return np.atleast_2d(values)[:, np.arange(max(count, SLICES)) % count]

    def _checked(self, rows: Floats, item: Input, mode: str) -> Floats:
        logits = item.kind == "logits"
        width = self.facts.width if logits else self.facts.embedding_width
        # Scores in place of logits are allowed, but not for some requests only.
        dimensions = self._dimensions.setdefault(mode, 1 if logits and rows.ndim == 1 else 2)
        if rows.ndim != dimensions:
            raise Misshapen(f"an answer has the shape {list(rows.shape)}, and should have {dimensions} dimensions")
        if len(rows) != len(item.target):
            raise Misshapen(f"{len(rows)} positions came back for {len(item.target)} tokens")
        # Engines may pad a vocabulary.
        if rows.ndim > 1 and (rows.shape[1] < width if logits else rows.shape[1] != width):
            raise Misshapen(f"the model has {rows.shape[1]:,} outputs a position, and should have {width:,}")
        return rows

    def sketches(self, batch: Sequence[Entry], mode: str) -> dict[str, Sketch]:
        return {entry.name: self.sketch(entry, rows) for entry, rows in self.answers(batch, mode)}

    def forced(self, entries: Sequence[Entry], mode: str, *, alone: bool = False) -> ProbeRun:
        """The sketches of the entries, teacher-forced in batches, or each alone."""
        sketches: dict[str, Sketch] = {}
        for batch in [[entry] for entry in entries] if alone else self.batches(entries):
            sketches |= self.sketches(batch, mode)
        return ProbeRun(sketches=sketches)

    def sketch(self, entry: Entry, rows: Floats) -> Sketch:
        started = time.perf_counter()
        if entry.kind == "logits":
            taken = sketch(rows, ids=entry.ids, forced=entry.target, width=self.facts.width)
        else:
            taken = sketch_states(rows)
            if entry.group == "text" and entry.name not in self.pooled:
                self.pooled[entry.name] = pool(rows.astype(np.float32))
        self.sketching += time.perf_counter() - started
        return taken

    def by_group(self, items: Sequence[I]) -> Iterator[tuple[I, Floats]]:
        """The answers, a group at a time. Long inputs go alone: some kinds of RoPE depend on a batch's length."""
        for group in dict.fromkeys(item.group for item in items):
            own = [item for item in items if item.group == group]
            for batch in [[item] for item in own] if group.startswith("long") else self.batches(own):
                yield from self.answers(batch, "forward")

    def differences(
        self, entries: Sequence[Entry], share_done: Callable[[float], None] = lambda _: None
    ) -> tuple[list[Floats], list[float]]:
        """For each entry, this backend's sketch less the entry's own, and the largest margin that it overturned."""
        differences: list[Floats] = []
        overturned: list[float] = []
        for entry, rows in self.by_group(entries):
            taken = self.sketch(entry, rows)
            differences.append(taken.values - entry.sketch.values)
            margins = [entry.margin(step, top) for step, top in enumerate(taken.top) if top >= 0]
            overturned.append(max(margins, default=0))
            share_done(len(overturned) / len(entries))
        return differences, overturned

    @contextlib.contextmanager
    def routed_by(self, routing: Routing | None) -> Iterator[None]:
        """For a backend that lets its routers be watched. Any other takes its own routes."""
        if ForcedRoutes not in declared_by(self.backend):
            yield
            return
        self.backend.route_by(routing)
        try:
            yield
        finally:
            self.backend.route_by(None)

    def _encode(self, requests: Sequence[Request], *, pooled: bool) -> Iterator[Floats]:
        encodings = self.backend.encode(requests)
        for encoding in encodings if isinstance(encodings, Iterable) else [encodings]:
            if not hasattr(encoding, "states"):
                raise Misshapen(f"an answer is {type(encoding).__name__}, and not an Encoding")
            if pooled and encoding.pooled is None:
                raise Unsupported("the engine gives no pooled output")
            yield as_floats(encoding.pooled)[None] if pooled else encoding.states


def client_for(backend: Any, golden: Golden, tick: Callable[[], None] = lambda: None) -> BackendClient:
    return BackendClient(backend, golden.facts, golden.clips, tick)


def output_of(entry: Entry, generation: Generation, search: Search) -> Output:
    tokens = np.asarray(getattr(generation, "tokens", None))
    if tokens.ndim != 1 or (tokens.size and (tokens.dtype.kind not in "iu" or tokens.min() < 0)):
        raise Misshapen(f"the output for {entry.name} is not a Generation whose tokens are a list of ids")
    score = None if generation.score is None else float(generation.score)
    limit, end_id = search.max_new_tokens, search.end_id
    return Output(entry=entry.name, tokens=tokens.tolist(), limit=limit, end_id=end_id, score=score)
