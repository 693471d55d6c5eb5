"""llama.cpp with one GGUF file loaded: in exact settings for float32, and otherwise in the user's."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import gguf
import numpy as np

from harness.engines import stepping
from harness.engines.llama_cpp import binding
from harness.engines.llama_cpp.binding import LlamaContext, LlamaModel
from harness.engines.llama_cpp.file import read_gguf
from harness.engines.llama_cpp.settings import EXACT, read_settings
from harness.probes.batches import MOST_ROWS
from harness.protocol import Generation, Load, Loaded, Request, Search, Unsupported
from harness.trace.sketch import Floats

_ALL_LAYERS = 999
_CONTEXT_STEP = 256


class LlamaCpp:
    def __init__(self, load: Load) -> None:
        self._load, self._file, self._exact = load, read_gguf(Path(load.path)), load.dtype == "float32"
        if load.dtype not in ("float32", self._file.production_dtype):
            raise Unsupported(f"llama.cpp computes this file in {self._file.production_dtype}, and not {load.dtype}")
        settings = read_settings(dict(load.options) | (EXACT if self._exact else {}))
        threads, path = settings.threads or load.threads, self._file.parts[0]
        if widened := self._exact and self._file.stored != ["float32"]:
            # Against any other type of weight, ggml rounds the activations.
            path = Path(f"{load.rendezvous or 'model'}.float32.gguf")
            binding.quantize(self._file.parts[0], path, gguf.LlamaFileType.ALL_F32, threads)
        on_gpu = load.device == "cuda" and not self._exact  # its CUDA kernels use TF32 and half precision
        self._model = LlamaModel(path, gpu_layers=_ALL_LAYERS if on_gpu else 0)
        if widened:
            path.unlink()
        types = [gguf.GGMLQuantizationType[x.upper()] for x in (settings.cache_type_k, settings.cache_type_v)]
        flash = -1 if settings.flash_attention is None else settings.flash_attention
        self._settings = [MOST_ROWS, settings.batch_size or 0, threads, *types, flash, self._exact]
        self._of_thread = threading.local()  # threads may share a model, and not a context
        self._context(1)

    @staticmethod
    def lacks_cuda() -> str:
        return "" if binding.library().llama_supports_gpu_offload() else "this build of llama.cpp finds no GPU"

    def describe(self) -> Loaded:
        model, size = self._model, sum(tensor.size for tensor in self._file.tensors.values())
        notes = []
        if self._exact and self._load.device == "cuda":
            notes.append("In float32, llama.cpp ran on the CPU: its GPU kernels are not exact.")
        return Loaded(
            computed="int8_float32" if self._load.dtype == "int8" else self._load.dtype,
            stored=self._file.stored,
            modes=("forward", "prefill"),
            concurrent=True,
            rank_bytes=size,
            whole_bytes=size,
            vocabulary=self._file.vocabulary,
            # It also stops at tokens that it knows by their spelling, which does no harm.
            end_ids=list(dict.fromkeys([model.end_id, *filter(model.stops_at, self._load.end_ids)])),
            special_ids={"end": model.end_id},
            notes=notes,
        )

    def logits(self, requests: Sequence[Request], mode: str) -> Iterable[Floats]:
        if mode == "prefill":
            return stepping.forced(self._prefill, requests)
        items = [
            (token, position, row, position >= len(request.prompt) - 1)
            for row, request in enumerate(requests)
            for position, token in enumerate([*request.prompt, *request.target[:-1]])
        ]
        ends = itertools.accumulate(len(request.target) for request in requests[:-1])
        return np.split(self._context(len(items)).decode(items), list(ends))

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> Sequence[Generation]:
        return stepping.greedy(self._prefill, prompts, search, self._load.end_ids)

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

    def _context(self, tokens: int) -> LlamaContext:
        """An empty context. It is used again while it is large enough, as a server's is."""
        context: LlamaContext | None = getattr(self._of_thread, "context", None)
        if context and context.tokens >= tokens:
            context.forget()
            return context
        if context:
            del self._of_thread.context
            context.close()
        self._of_thread.context = context = LlamaContext(self._model, tokens + -tokens % _CONTEXT_STEP, self._settings)
        return context
