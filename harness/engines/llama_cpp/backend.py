"""llama.cpp with one GGUF file loaded: in exact settings for float32, and otherwise in the user's."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np

from harness.backends.batches import MOST_ROWS, chunks
from harness.backends.capabilities import ForcedRoutes, ImageInput, InnerValues, NoDecodingLoop, OwnHead
from harness.backends.client import NO_HEAD, Inapplicable
from harness.engines import stepping
from harness.engines.llama_cpp import binding
from harness.engines.llama_cpp.binding import LlamaContext, LlamaModel
from harness.engines.llama_cpp.file import read_gguf
from harness.engines.llama_cpp.settings import EXACT, LlamaSettings
from harness.engines.llama_cpp.vision import Tower
from harness.golden.routes import Routing
from harness.golden.sketch import Floats
from harness.images.prompts import ImagePrompt, Seen
from harness.protocol import Encoding, Generation, Load, Loaded, Request, Search, Unsupported
from harness.support.dtypes import dtype_name

_ALL_LAYERS = 999
_CONTEXT_STEP = 256
_GELU = "In float32, GELU was computed exactly. llama.cpp approximates it, which the other cell allows for."


class LlamaCpp:
    capabilities: tuple[type, ...] = (NoDecodingLoop, OwnHead, ForcedRoutes, InnerValues)
    gives_states = True
    leaves_normalizing = True  # to its tools, which do it by default

    def __init__(self, load: Load) -> None:
        self._load, self._file, self._exact = load, read_gguf(Path(load.path)), load.dtype == "float32"
        if load.dtype not in ("float32", self._file.production_dtype):
            own, asked = map(dtype_name, (self._file.production_dtype, load.dtype))
            raise Unsupported(f"llama.cpp computes this file in {own}, and not {asked}")
        settings = LlamaSettings(**dict(load.options) | (EXACT if self._exact else {}))
        threads, self._repacks = settings.threads or load.threads, settings.repack
        on_gpu = load.device == "cuda" and not self._exact  # its CUDA kernels use TF32 and half precision
        self._model = LlamaModel(self._file.parts[0], gpu_layers=_ALL_LAYERS if on_gpu else 0, repack=settings.repack)
        types = [gguf.GGMLQuantizationType[x.upper()] for x in (settings.cache_type_k, settings.cache_type_v)]
        flash = -1 if settings.flash_attention is None else settings.flash_attention
        self._settings = [MOST_ROWS, settings.batch_size or 0, threads, *types, flash, self._exact]
        self._settings += [self._file.has_exact_gelu, self._file.has_experts]
        self._routing: Routing | None = None
        self._watched: tuple[int, list[Floats]] | None = None
        self._of_thread = threading.local()  # threads may share a model, and not a context
        if load.mmproj:
            self._of_images = {"threads": threads, "on_gpu": on_gpu, "flash_attention": flash, "exact": self._exact}
            self.capabilities = (*self.capabilities, ImageInput)
            self.see = self._see
        self._context(1, binding.UNPOOLED if load.task == "encoder" else binding.GENERATING)

    @staticmethod
    def lacks_cuda() -> str:
        return "" if binding.library().harness_has_gpu() else "this build of llama.cpp finds no GPU"

    def describe(self) -> Loaded:
        model, size = self._model, sum(tensor.size for tensor in self._file.tensors.values())
        notes = []
        if self._exact and self._load.device == "cuda":
            notes.append("In float32, llama.cpp ran on the CPU: its GPU kernels are not exact.")
        if not self._exact and not self._repacks:
            notes.append("The weights were not repacked, as with --no-repack, so the kernels for that were not run.")
        if self._exact and self._file.has_exact_gelu:
            notes.append(_GELU)
        loaded = Loaded(
            computed=self._load.dtype,
            stored=self._file.stored,
            concurrent=True,
            rank_bytes=size,
            whole_bytes=size,
            vocabulary=self._file.vocabulary,
        )
        if self._load.task == "encoder":
            return replace(loaded, notes=notes)
        return replace(
            loaded,
            modes=("forward", "prefill", "chunked") if self._file.has_a_state else ("forward", "prefill"),
            end_ids=list(dict.fromkeys([model.end_id, *filter(model.stops_at, self._load.end_ids)])),
            special_ids={"end": model.end_id},
            notes=[*notes, stepping.NOTE],
        )

    def route_by(self, routing: Routing | None) -> None:
        self._routing = routing

    @contextlib.contextmanager
    def watching_values(self, width: int) -> Iterator[list[Floats]]:
        self._watched = width, []
        try:
            yield self._watched[1]
        finally:
            self._watched = None

    def logits(self, requests: Sequence[Request], mode: str) -> Iterable[Floats]:
        if mode == "prefill":
            return stepping.forced(self._prefill, requests)
        items = [
            (token, position, row, position >= len(request.prompt) - 1)
            for row, request in enumerate(requests)
            for position, token in enumerate([*request.prompt, *request.target[:-1]])
        ]
        ends = itertools.accumulate(len(request.target) for request in requests[:-1])
        context = self._context(len(items))
        return np.split(_in_chunks(context, items) if mode == "chunked" else context.decode(items), list(ends))

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> Sequence[Generation]:
        return stepping.greedy(self._prefill, prompts, search, self._load.end_ids)

    def _see(self, prompt: ImagePrompt) -> Seen:
        return self._tower.see(prompt, self._context)

    @cached_property
    def _tower(self) -> Tower:
        return Tower(Path(self._load.mmproj), self._model, **self._of_images)  # type: ignore[arg-type]

    def encode(self, requests: Sequence[Request]) -> Iterable[Encoding]:
        ends = itertools.accumulate(len(request.prompt) for request in requests[:-1])
        return [Encoding(states) for states in np.split(self._embed(requests, binding.UNPOOLED), list(ends))]

    def head(self, requests: Sequence[Request]) -> Iterable[Floats]:
        if self._file.has_a_classifier:
            return list(self._embed(requests, binding.RANKING))
        if not self._file.pooling:
            raise Inapplicable(NO_HEAD)
        return list(self._embed(requests, binding.POOLED))

    def _embed(self, requests: Sequence[Request], pooling: int) -> Floats:
        # A classifier is given pairs all the same, and so is run as llama.cpp runs it.
        if any(any(request.token_types) for request in requests) and not self._file.has_a_classifier:
            raise Unsupported("llama.cpp takes no token types")
        items = [
            (token, position, row, pooling == binding.UNPOOLED or position == 0)
            for row, request in enumerate(requests)
            for position, token in enumerate(request.prompt)
        ]
        return self._context(len(items), pooling).decode(items)

    def _prefill(self, prompts: Sequence[Sequence[int]], steps: int) -> tuple[Floats, stepping.Step]:
        context, taken = self._context(sum(len(prompt) + steps for prompt in prompts)), itertools.count()

        def step(tokens: Sequence[int]) -> Floats:
            past = next(taken)
            return context.decode([(token, len(prompts[row]) + past, row, True) for row, token in enumerate(tokens)])

        items = [
            (token, position, row, position == len(prompt) - 1)
            for row, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        return context.decode(items), step

    def _context(self, tokens: int, pooling: int = binding.GENERATING) -> LlamaContext:
        """An empty context. It is used again while it is large enough, as a server's is."""
        if self._watched:  # in one graph, so that each value has all positions
            rows, _, *settings, _ = self._settings
            watched = LlamaContext(
                self._model, tokens + -tokens % _CONTEXT_STEP, [rows, tokens, *settings, True], pooling
            )
            watched.watch_values(*self._watched)
            return watched
        context: LlamaContext | None = getattr(self._of_thread, "context", None)
        if context and context.tokens >= tokens and context.pooling == pooling:
            context.forget()
        else:
            if context:
                del self._of_thread.context
                context.close()
            room = tokens + -tokens % _CONTEXT_STEP
            self._of_thread.context = context = LlamaContext(self._model, room, self._settings, pooling)
        context.routing = self._routing
        return context


def _in_chunks(context: LlamaContext, items: Sequence[tuple[int, int, int, bool]]) -> Floats:
    """Each call has a stretch of every sequence that reaches so far."""
    logits: dict[tuple[int, int, int, bool], Floats] = {}
    for chunk in chunks(max(position for _, position, _, _ in items) + 1):
        own = [item for item in items if chunk.start <= item[1] < chunk.stop]
        logits |= dict(zip((item for item in own if item[3]), context.decode(own), strict=True))
    return np.array([logits[item] for item in items if item[3]])
