"""Images on llama.cpp: libmtmd from Python, through `vision.c`."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from harness.engines.llama_cpp import binding
from harness.engines.llama_cpp.binding import LlamaContext, LlamaModel
from harness.engines.llama_cpp.file import read_gguf
from harness.golden.sketch import Floats
from harness.images.prompts import PATCH, ImagePrompt, Seen, tiles_to_encode
from harness.protocol import Unsupported

_PixelWatcher = ctypes.CFUNCTYPE(None, POINTER(c_float), c_int, c_int, c_int)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "tower_open": (c_void_p, c_char_p, c_void_p, c_int, c_int, c_int, c_void_p, c_void_p, c_void_p),
    "tower_tokenize": (c_int, c_void_p, c_void_p, c_char_p, c_int, c_void_p, c_size_t),
    "tower_encode": (POINTER(c_float), c_void_p, c_void_p, _PixelWatcher, c_int),
    "tower_decode": (c_int, c_void_p, c_void_p, c_void_p, c_void_p, c_int),
    "llama_model_n_embd_inp": (c_int, c_void_p),
    "mtmd_default_marker": (c_char_p,),
    "mtmd_bitmap_init": (c_void_p, c_int, c_int, c_void_p),
    "mtmd_bitmap_free": (None, c_void_p),
    "mtmd_input_chunks_init": (c_void_p,),
    "mtmd_input_chunks_size": (c_size_t, c_void_p),
    "mtmd_input_chunks_get": (c_void_p, c_void_p, c_size_t),
    "mtmd_input_chunks_free": (None, c_void_p),
    "mtmd_input_chunk_get_type": (c_int, c_void_p),
    "mtmd_input_chunk_get_n_tokens": (c_size_t, c_void_p),
    "mtmd_input_chunk_get_tokens_text": (POINTER(ctypes.c_int32), c_void_p, POINTER(c_size_t)),
}
_TEXT = 0  # the type of a chunk
_ROW_END, _ITS_TENSOR = "[IMG_BREAK]", "v.token_embd.img_break"
_NO_LIBRARY = (
    "this build of llama.cpp has no libmtmd with its headers, or one that is too old to show its pixels. "
    "conda-forge's build 8646 has it"
)


@cache
def _library() -> Any:
    if not os.environ.get(binding.VISION_BINDING):
        raise Unsupported(_NO_LIBRARY)
    loaded = ctypes.CDLL(os.environ[binding.VISION_BINDING])
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


class Tower:
    """An mmproj file, loaded beside its text model. A negative `flash_attention` leaves the build's default."""

    def __init__(
        self, path: Path, model: LlamaModel, *, threads: int, on_gpu: bool, flash_attention: int, exact: bool
    ) -> None:
        own, self._file = binding.library(), read_gguf(path)
        exactly = (own.harness_compute_exactly, own.harness_exact(threads)) if exact else (None, None)
        settings = threads, on_gpu, flash_attention, *exactly, own.harness_log
        self._pointer = _library().tower_open(os.fsencode(path), model.pointer, *settings)
        if not self._pointer:
            raise binding.failure(f"load {path.name}")
        self._model, self._width = model, _library().llama_model_n_embd_inp(model.pointer)

    def see(self, prompt: ImagePrompt, context_for: Callable[[int], LlamaContext]) -> Seen:
        """`context_for` gives an empty context for so many tokens."""
        with self._chunks(prompt) as chunks:
            texts = {chunk: _tokens(chunk) for chunk in chunks if _library().mtmd_input_chunk_get_type(chunk) == _TEXT}
            images = [chunk for chunk in chunks if chunk not in texts]
            tiles = [self._encode(chunk, computes=False)[0] for chunk in images]
            own = dict(zip(images, map(self._ids_of, images, tiles), strict=True))
            ids = [token for chunk in chunks for token in (texts | own)[chunk]]
            if not prompt.is_run:
                return Seen(ids=ids, tiles=tiles)
            sources = tiles_to_encode(tiles)
            encoded = {number: self._encode(images[number], computes=True)[1] for number in sorted(set(sources))}
            rows = {chunk: encoded[number] for chunk, number in zip(images, sources, strict=True)}
            logits = self._decode(context_for(len(ids) + len(prompt.target)), chunks, texts, rows, prompt.target)
        return Seen(
            ids=ids,
            tiles=tiles,
            embeddings=[rows[chunk][np.equal(own[chunk], PATCH)] for chunk in images],
            markers={x: row for chunk in images for x, row in zip(own[chunk], rows[chunk], strict=True) if x != PATCH},
            logits=logits,
            approximates_gelu=True,
        )

    @contextlib.contextmanager
    def _chunks(self, prompt: ImagePrompt) -> Iterator[list[int]]:
        """The prompt as libmtmd cuts it up: stretches of text, and tiles."""
        library, images = _library(), list(map(np.ascontiguousarray, prompt.images))
        with contextlib.ExitStack() as stack:
            bitmaps = [library.mtmd_bitmap_init(x.shape[1], x.shape[0], x.ctypes.data) for x in images]
            for bitmap in bitmaps:
                stack.callback(library.mtmd_bitmap_free, bitmap)
            stack.callback(library.mtmd_input_chunks_free, chunks := library.mtmd_input_chunks_init())
            text = library.mtmd_default_marker().join(piece.encode() for piece in prompt.pieces)
            listed = (c_void_p * len(bitmaps))(*bitmaps)
            if library.tower_tokenize(self._pointer, chunks, text, prompt.adds_special_tokens, listed, len(bitmaps)):
                raise binding.failure(f"process {prompt.name}")
            yield [library.mtmd_input_chunks_get(chunks, n) for n in range(library.mtmd_input_chunks_size(chunks))]

    def _encode(self, chunk: int, *, computes: bool) -> tuple[Floats, Floats]:
        """A tile's pixels, and its embeddings. The tower takes the pixels in float16, as the reference then does."""
        seen: list[Floats] = []

        def watch(pointer: Any, width: int, height: int, planes: int) -> None:
            values = np.ctypeslib.as_array(pointer, (planes, height, width))
            seen.append(values.astype(np.float16))
            values[:] = seen[0]

        if not (embeddings := _library().tower_encode(self._pointer, chunk, _PixelWatcher(watch), computes)):
            raise binding.failure("encode an image")
        if not seen or len(seen[0]) != 3:
            raise Unsupported("this build of llama.cpp does not show this model's pixels as one tile at a time")
        count = _library().mtmd_input_chunk_get_n_tokens(chunk) if computes else 0
        return seen[0], np.ctypeslib.as_array(embeddings, (count, self._width)).copy()

    def _ids_of(self, chunk: int, tile: Floats) -> list[int]:
        """Pixtral has a token after each row but the last, whose embedding libmtmd puts among the tile's own."""
        ids = np.full(_library().mtmd_input_chunk_get_n_tokens(chunk), PATCH)
        if _ITS_TENSOR in self._file.tensors:
            side = self._file.metadata["clip.vision.patch_size"] * self._file.metadata.get(
                "clip.vision.spatial_merge_size", 1
            )
            columns = tile.shape[2] // side
            ids[columns :: columns + 1] = self._model.tokenize(_ROW_END, add_special_tokens=False)[-1]
        return list(ids.tolist())

    def _decode(
        self,
        context: LlamaContext,
        chunks: Sequence[int],
        texts: dict[int, list[int]],
        embeddings: dict[int, Floats],
        target: Sequence[int],
    ) -> Floats:
        if chunks[-1] not in texts:
            raise Unsupported("the prompt ends in an image, after which llama.cpp gives no logits")
        position = 0
        for chunk in chunks[:-1]:
            if chunk in texts:
                context.decode([(token, position + n, 0, False) for n, token in enumerate(texts[chunk])])
                position += len(texts[chunk])
                continue
            position = _library().tower_decode(
                self._pointer, context.pointer, chunk, embeddings[chunk].ctypes.data, position
            )
            if position < 0:
                raise binding.failure("decode an image")
        last = texts[chunks[-1]]
        return context.decode([(x, position + n, 0, n >= len(last) - 1) for n, x in enumerate([*last, *target[:-1]])])


def _tokens(chunk: int) -> list[int]:
    tokens = _library().mtmd_input_chunk_get_tokens_text(chunk, count := c_size_t())
    return list(tokens[: count.value])
