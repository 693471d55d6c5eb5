"""llama.cpp from Python, through `binding.c` as it was compiled for one build."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from harness.engines.llama_cpp.routes import RouteWatcher
from harness.golden.routes import Routing
from harness.golden.sketch import Floats
from harness.protocol import Unsupported
from harness.support.errors import HarnessError

# The coordinator finds the build, and tells its workers.
BINDING, BACKENDS, CONVERTER_SCRIPT = "HARNESS_LLAMA_BINDING", "HARNESS_LLAMA_BACKENDS", "HARNESS_LLAMA_CONVERTER"
SERVER_PROGRAM, VISION_BINDING = "HARNESS_LLAMA_SERVER", "HARNESS_LLAMA_VISION"

# What a context gives: logits, an embedding as the file pools it, each token's state, or a classifier's scores.
GENERATING, POOLED, UNPOOLED, RANKING = -2, -1, 0, 4

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "harness_errors": (c_char_p,),
    "harness_start": (None, c_char_p),
    "harness_load": (c_void_p, c_char_p, c_int, c_int, c_int, c_char_p),
    "harness_open": (c_void_p, c_void_p, *[c_int] * 11),
    "harness_close": (None, c_void_p),
    "harness_watch_values": (None, c_void_p, c_void_p),
    "harness_context": (c_void_p, c_void_p),
    "harness_exact": (c_void_p, c_int),
    "harness_forget": (None, c_void_p),
    "harness_decode": (c_int, c_void_p, c_int, c_void_p, c_void_p, c_void_p),
    "harness_most_tokens": (c_int, c_void_p),
    "harness_quantize": (c_int, c_char_p, c_char_p, c_int, c_int),
    "harness_has_gpu": (c_int,),
    "llama_model_free": (None, c_void_p),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_model_n_embd": (c_int, c_void_p),
    "llama_model_n_cls_out": (c_int, c_void_p),
    "llama_vocab_n_tokens": (c_int, c_void_p),
    "llama_vocab_bos": (c_int, c_void_p),
    "llama_vocab_eos": (c_int, c_void_p),
    "llama_vocab_is_eog": (c_bool, c_void_p, c_int),
    "llama_tokenize": (c_int, c_void_p, c_char_p, c_int, c_void_p, c_int, c_bool, c_bool),
    "ggml_quantize_requires_imatrix": (c_bool, c_int),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
}


def has_build() -> bool:
    return BINDING in os.environ


@cache
def library() -> Any:
    if not has_build():
        raise HarnessError('llama.cpp runs only in a variant with `backend = "llama.cpp"`, which finds its build.')
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or an abort first waits a minute for a debugger
    loaded = ctypes.CDLL(os.environ[BINDING])
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    loaded.harness_start(os.fsencode(os.environ[BACKENDS]))
    return loaded


@cache
def dequantizer(kind: str) -> Any:
    """ggml's function for a quantized type, or None."""
    if function := getattr(library(), f"dequantize_row_{kind.lower().replace('_k', '_K')}", None):
        function.restype, function.argtypes = None, (c_void_p, c_void_p, c_int64)
    return function


def failure(what: str) -> Exception:
    said = " ".join(library().harness_errors().decode(errors="replace").split())
    if "unknown model architecture" in said or "invalid ggml type" in said:
        return Unsupported(f"this build of llama.cpp is too old for the file: {said}")
    if "requantizing" in said:
        return Unsupported(f"the quantizer refuses it: {said}")
    if "no tensor type fallback" in said:
        return Unsupported(f"the quantizer refuses it: a tensor's width is not a whole number of blocks ({said})")
    return RuntimeError(f"llama.cpp cannot {what}: {said}")


def quantize(source: Path, destination: Path, file_type: int, threads: int) -> None:
    if library().harness_quantize(os.fsencode(source), os.fsencode(destination), file_type, threads):
        raise failure("quantize the model")


class LlamaModel:
    def __init__(
        self, path: Path, *, vocabulary_only: bool = False, gpu_layers: int = 0, repack: bool = True, read_as: str = ""
    ) -> None:
        """`read_as` is an architecture to take the file for."""
        self.pointer = library().harness_load(os.fsencode(path), vocabulary_only, gpu_layers, repack, read_as.encode())
        if not self.pointer:
            raise failure("load the model")
        self._vocabulary = library().llama_model_get_vocab(self.pointer)
        self.width: int = library().llama_vocab_n_tokens(self._vocabulary)
        self.start_id: int = library().llama_vocab_bos(self._vocabulary)
        self.end_id: int = library().llama_vocab_eos(self._vocabulary)

    def stops_at(self, token: int) -> bool:
        return bool(library().llama_vocab_is_eog(self._vocabulary, token))

    def tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        encoded = text.encode()
        ids = np.empty(3 * len(encoded) + 8, np.int32)  # a space may become three byte tokens
        count = library().llama_tokenize(
            self._vocabulary, encoded, len(encoded), ids.ctypes.data, len(ids), add_special_tokens, True
        )
        return list(ids[: max(count, 0)].tolist())

    def close(self) -> None:
        library().llama_model_free(self.pointer)


class LlamaContext:
    """A cache for `tokens` tokens, shared by the sequences of a batch. `settings` are `harness_open`'s others."""

    def __init__(self, model: LlamaModel, tokens: int, settings: Sequence[int], pooling: int) -> None:
        self.tokens, self.pooling = tokens, pooling
        width_of = library().llama_model_n_cls_out if pooling == RANKING else library().llama_model_n_embd
        self._width = model.width if pooling == GENERATING else width_of(model.pointer)
        self._pointer = library().harness_open(model.pointer, tokens, *settings, pooling)
        if not self._pointer:
            raise failure("make a context")
        self.routing: Routing | None = None
        self._watcher = RouteWatcher(library().harness_most_tokens(self._pointer))

    def decode(self, items: Sequence[tuple[int, int, int, bool]]) -> Floats:
        """Takes each token with its position, its sequence, and whether its output is wanted. Gives those."""
        table = np.array(items, np.int32)
        logits = np.empty((int(table[:, 3].sum()), self._width), np.float32)
        watcher = self.routing and self._watcher.for_batch(table, self.routing)
        if status := library().harness_decode(
            self._pointer, len(table), table.ctypes.data, logits.ctypes.data, watcher
        ):
            raise failure(f"decode (status {status})")
        return logits

    def watch_values(self, width: int, values: list[Floats]) -> None:
        """Each node of this width is added to the list as it is computed."""

        def keep(pointer: Any, columns: int, rows: int) -> None:
            if columns == width:
                values.append(np.ctypeslib.as_array(pointer, (rows, columns)).copy())

        self._value_watcher = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_float), c_int, c_int)(keep)
        library().harness_watch_values(self._pointer, self._value_watcher)

    @property
    def pointer(self) -> int:
        """llama.cpp's own context."""
        return int(library().harness_context(self._pointer))

    def forget(self) -> None:
        library().harness_forget(self._pointer)

    def close(self) -> None:
        library().harness_close(self._pointer)
