"""The headers of a release of llama.cpp, which its prebuilt archives leave out."""

import functools
import os
import urllib.request
from pathlib import Path

from harness.engines.llama_cpp import conda
from harness.install.index import CannotInstall
from harness.support import cache

VARIABLE = "HARNESS_LLAMA_CPP_SOURCES"  # for a mirror
_SOURCES = "https://raw.githubusercontent.com/ggml-org/llama.cpp"
_OF_GGML = ("ggml.h", "ggml-alloc.h", "ggml-backend.h", "ggml-cpu.h", "ggml-opt.h", "gguf.h")
_SECONDS = 20


def of_release(number: str) -> Path:
    """Takes them from the release's source, or else from conda-forge's build of it. Raises `CannotInstall`."""
    if isinstance(found := _found(number, os.environ.get(VARIABLE, _SOURCES)), str):
        raise CannotInstall(found)
    return found


@functools.cache
def _found(number: str, sources: str) -> Path | str:
    """Their folder, or why there is none. A failure is remembered too, as a run asks many times."""
    if cache.has(path := cache.entry(cache.Kind.PACKAGES, f"llama.cpp-{number}-headers")):
        return path
    try:
        with cache.work_folder() as work:
            (work / "include").mkdir()
            for name in ("include/llama.h", *(f"ggml/include/{name}" for name in _OF_GGML)):
                with urllib.request.urlopen(f"{sources}/b{number}/{name}", timeout=_SECONDS) as response:
                    (work / "include" / Path(name).name).write_bytes(response.read())
            cache.publish(work / "include", path)
        return path
    except OSError as error:
        why = f"those of build {number} cannot be downloaded from {sources} ({error})"
    try:
        return conda.build(number) / "include"
    except CannotInstall:
        return why
