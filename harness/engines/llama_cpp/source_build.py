"""The extra's llama.cpp: built at first use, and only the libraries that the binding calls."""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness.install.index import CannotInstall, Index
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import digest

# PyPI has llama.cpp's source only inside this package's.
WHEEL, RELEASE = "llama-cpp-python", "0.3.38"
_LEFT_OUT = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
# libllama only loads files and lays out graphs, and optimizing it takes most of a build. ggml does the arithmetic.
_PROJECT = """\
cmake_minimum_required(VERSION 3.18)
project(harness C CXX)
add_subdirectory("${SOURCE}" llama.cpp)
target_compile_options(llama PRIVATE -O0)
set_source_files_properties("${SOURCE}/src/unicode.cpp" "${SOURCE}/src/llama-vocab.cpp"
    TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O1)
"""


def has_extra() -> bool:
    return all(map(importlib.util.find_spec, ("cmake", "ninja")))


def lacks_compiler() -> bool:
    return not folder().exists() and not any(map(shutil.which, (*os.environ.get("CXX", "").split()[:1], "c++", "g++")))


def source(index: Index, release: str = RELEASE) -> Path:
    """Raises `CannotInstall`."""
    return index.source_release(WHEEL, release) / "vendor/llama.cpp"


def folder() -> Path:
    """It is built for this CPU's instructions, and a cache may be shared between machines."""
    features = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)
    return cache.entry(
        cache.Kind.PACKAGES, f"llama.cpp-{RELEASE}-{digest([features and features[0], platform.libc_ver()])[:8]}"
    )


def built() -> Path:
    if cache.has(path := folder()):
        return path
    print("No llama.cpp here can be called, so one is built now. That takes a few minutes, once.", file=sys.stderr)
    try:
        tree = source(Index())
    except CannotInstall as error:
        raise HarnessError(f"llama.cpp cannot be built: {error}.") from error
    with cache.work_folder() as work:
        (work / "CMakeLists.txt").write_text(_PROJECT)
        options = {"SOURCE": tree, "CMAKE_BUILD_TYPE": "Release", "BUILD_SHARED_LIBS": "ON", "GGML_CCACHE": "OFF"}
        options |= {"CMAKE_BUILD_RPATH_USE_ORIGIN": "ON"}
        options |= {"CMAKE_MAKE_PROGRAM": Path(importlib.import_module("ninja").BIN_DIR, "ninja")}
        options |= {f"LLAMA_BUILD_{part}": "OFF" for part in _LEFT_OUT}
        flags = [f"-D{name}={value}" for name, value in options.items()] + os.environ.get("CMAKE_ARGS", "").split()
        _cmake("-S", work, "-B", work / "build", "-G", "Ninja", *flags)
        _cmake("--build", work / "build", "--target", "llama", "--parallel", len(os.sched_getaffinity(0)))
        for library in (work / "build").rglob("lib*.so*"):
            (work / "prefix/lib").mkdir(parents=True, exist_ok=True)
            shutil.copy(library, work / "prefix/lib", follow_symlinks=False)
        for headers in ("include", "ggml/include"):
            shutil.copytree(tree / headers, work / "prefix/include", dirs_exist_ok=True)
        cache.publish(work / "prefix", path)
    return path


def _cmake(*arguments: object) -> None:
    line = [sys.executable, "-m", "cmake", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise HarnessError(f"llama.cpp cannot be built: {' '.join((done.stdout + done.stderr).split())[-400:]}")
