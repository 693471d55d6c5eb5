"""Finds a build of llama.cpp, and compiles the binding against it."""

import contextlib
import functools
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.engines.llama_cpp import source_build
from harness.install import compiler
from harness.install.index import CannotInstall, Index
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import stamp
from harness.support.spelling import extra_command

VARIABLE = "HARNESS_LLAMA_CPP"
_PROGRAMS = ("llama-server", "llama-cli", "llama-quantize")
_SCRIPT = "convert_hf_to_gguf.py"
_WHAT_TO_NAME = "Name the folder that it is installed in, or its source tree, built with shared libraries."
# In an installed prefix, a source tree, a prebuilt archive, and llama-cpp-python's site-packages.
_LIBRARIES = ("lib", "lib64", f"lib/{platform.machine()}-linux-gnu", "build/bin", "bin", ".", "llama_cpp/lib")
_HEADERS = ("include", "ggml/include")
_FEATURES = {"HAS_GLU": "GGML_GLU_OP_GEGLU", "HAS_KV_UNIFIED": "kv_unified", "HAS_FLASH_ATTN_TYPE": "flash_attn_type"}
_FEATURES |= {"HAS_EXTRA_BUFTS": "use_extra_bufts"}


@dataclass(frozen=True)
class Build:
    root: Path
    libraries: Path
    headers: list[Path]
    version: str  # its build number, or llama-cpp-python's release; 0 where it has neither
    origin: str = ""  # where it was found, in words
    passed_over: str = ""  # why the one on PATH was not taken

    @property
    def stamp(self) -> str:
        """Changes whenever it is built again. The quantizers and the kernels are in ggml's libraries."""
        return stamp(file for name in ("llama", "ggml") for file in sorted(self.libraries.glob(f"lib{name}*.so*")))


def find_build(own: str | None, variable: str | None) -> Build:
    """The variant's own, the variable's, the one on PATH, or the extra's, which is built if need be."""
    if named := own or variable:
        origin = "`build`" if own else VARIABLE
        try:
            return replace(_build_around(Path(named).resolve()), origin=origin)
        except HarnessError as error:
            raise HarnessError(f"{origin} names no llama.cpp that can be called. {error} {_WHAT_TO_NAME}") from error
    on_path, why_not = _on_path()
    if on_path:
        return on_path
    if version := _wheel_version():
        root = Path(str(importlib.metadata.distribution(source_build.WHEEL).locate_file("")))
        build, origin = _build_in(root, _LIBRARIES[-1:]), f"{source_build.WHEEL} {version}"
    else:
        version = source_build.RELEASE
        build, origin = _build_in(source_build.built()), f"the extra, as in {source_build.WHEEL} {version}"
    return replace(build, version=version, origin=origin, passed_over=why_not)


def lacks(own: str | None) -> str:
    """What has to be installed for `find_build` and the binding, with the command."""
    if not (own or os.environ.get(VARIABLE) or _on_path()[0] or _wheel_version()):
        if not source_build.has_extra():
            return f"{_on_path()[1] or 'llama.cpp is not on PATH.'} Run: {extra_command('llama-cpp')}"
        if source_build.lacks_compiler():
            return "Building llama.cpp takes a C++ compiler. Run: apt-get install g++"
    return "" if compiler.command() else "Calling llama.cpp takes a C compiler. Run: apt-get install gcc"


def is_at_hand(own: str | None) -> bool:
    """Whether `find_build` would build nothing."""
    return bool(own or os.environ.get(VARIABLE) or _on_path()[0] or _wheel_version() or source_build.folder().exists())


def _on_path() -> tuple[Build | None, str]:
    """The build that its programs belong to, or else why they cannot be used."""
    if not (program := next(filter(None, map(shutil.which, _PROGRAMS)), None)):
        return None, ""
    try:
        return replace(_build_around(Path(program).resolve().parent), origin="PATH"), ""
    except HarnessError as error:
        return None, f"The llama.cpp on PATH cannot be called. {error}"


def _build_around(folder: Path) -> Build:
    """Takes a build's root, or the folder of its programs or its libraries."""
    has_libraries = (folder / "libllama.so").exists()
    if has_libraries or any((folder / program).exists() for program in _PROGRAMS):
        for root in folder.parents[:2]:
            with contextlib.suppress(HarnessError):
                build = _build_in(root)
                # Another build may be installed in a folder above this one.
                if build.libraries == folder or not has_libraries:
                    return build
    return _build_in(folder.parent if folder.name == "bin" and not has_libraries else folder)


def _wheel_version() -> str:
    return next((found.version for found in importlib.metadata.distributions(name=source_build.WHEEL)), "")


def _build_in(root: Path, places: Sequence[str] = _LIBRARIES) -> Build:
    libraries = next((root / place for place in places if (root / place / "libllama.so").exists()), None)
    # Only a source tree lends its headers to the folder below it. Those of any other build would not fit.
    trees = (root, root.parent) if (root.parent / "CMakeLists.txt").exists() else (root,)
    folders = [tree / place for tree in trees for place in _HEADERS]
    headers = [folder for folder in folders if any((folder / name).exists() for name in ("llama.h", "ggml.h"))]
    if not libraries:
        raise HarnessError(f"{root} has no libllama.so." if root.is_dir() else f"There is no folder {root}.")
    if not any((folder / "llama.h").exists() for folder in headers):
        raise HarnessError(f"{root} has no llama.h, which prebuilt archives leave out.")
    return Build(root, libraries, headers, _number(root))


@functools.cache
def repacks(libraries: Path) -> bool:
    """On x86 that takes AVX2, which some builds lack. Another process asks, as the library brings its own OpenMP."""
    if platform.machine() != "x86_64" or not (library := libraries / "libggml-cpu.so").exists():
        return True
    script = "import ctypes, sys; sys.exit(not ctypes.CDLL(sys.argv[1]).ggml_cpu_has_avx2())"
    return not subprocess.run([sys.executable, "-ISc", script, library], capture_output=True).returncode


def compile_binding(build: Build) -> Path:
    headers = [file for folder in build.headers for name in ("llama.h", "ggml.h") if (file := folder / name).exists()]
    text = "".join(header.read_text(errors="replace") for header in headers)
    flags = ["-O3", "-pthread", "-shared", "-fPIC", "-fexceptions", *(f"-I{folder}" for folder in build.headers)]
    flags += [f"-D{name}" for name, sign in _FEATURES.items() if sign in text]
    flags += [f"-L{build.libraries}", "-Xlinker", f"-rpath={build.libraries}"]
    flags += ["-lllama", "-lggml", "-lggml-base", "-lm"]
    source = Path(__file__).with_name("binding.c")
    try:
        return compiler.library(source, flags, stamp([*headers, source.with_name("exact.c")]) + build.stamp)
    except compiler.CannotCompile as error:
        raise HarnessError(
            f"The binding to llama.cpp in {build.root} cannot be compiled ({error}). It takes gcc or CC, "
            "and build 5649 or later."
        ) from error


def converter_of(build: Build, index: Index) -> Path:
    """The build's own script. Packages that leave it out get the one in llama-cpp-python's source."""
    for script in (build.root / _SCRIPT, build.root / "bin" / _SCRIPT, build.root.parent / _SCRIPT):
        if script.exists():
            return script
    try:
        return source_build.source(index, _wheel_version() or source_build.RELEASE) / _SCRIPT
    except CannotInstall as error:
        raise HarnessError(f"{build.root} has no {_SCRIPT}, and {error}. Name a source tree as the build.") from error


def conda_releases() -> list[str]:
    try:
        found = json.loads(_micromamba("search", "llama.cpp"))["result"]["pkgs"]
    except CannotInstall as error:
        raise HarnessError(f"The builds of llama.cpp cannot be listed: {error}.") from error
    numbers = {x["version"] for x in found if x["version"].isdigit() and x["build"].startswith("cpu")}
    return sorted(numbers, key=int, reverse=True)


def conda_build(version: str) -> Path:
    """conda-forge's, since PyPI has llama.cpp only as source, and that takes many minutes a release to build."""
    path = cache.entry(cache.Kind.PACKAGES, f"llama.cpp-{version}")
    if not cache.has(path):
        with cache.work_folder() as folder:
            _micromamba("create", "--yes", "--prefix", str(folder / "build"), f"llama.cpp={version}=cpu*")
            cache.publish(folder / "build", path)
    return path


def _micromamba(*arguments: str) -> str:
    if not (program := shutil.which("micromamba")):
        raise CannotInstall(
            "releases of llama.cpp come from conda-forge. Install micromamba, or give variants a `build`"
        )
    line = [program, *arguments, "--json", "--override-channels", "--channel=conda-forge"]
    done = subprocess.run(line, capture_output=True, text=True, errors="replace", env=os.environ | {"NO_COLOR": "1"})
    if done.returncode:
        raise CannotInstall(" ".join((done.stderr or done.stdout).split())[:400])
    return done.stdout


def _number(root: Path) -> str:
    for record in root.glob("conda-meta/llama.cpp-[0-9]*.json"):
        return record.name.split("-")[1]
    for config in (*root.glob("lib*/cmake/llama/llama-config.cmake"), *root.glob("*/llama-config.cmake")):
        if found := re.search(r"LLAMA_BUILD_NUMBER\s+(\d+)", config.read_text(errors="replace")):
            return found[1]
    return "0"
