"""Finds a build of llama.cpp, and compiles the binding against it."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.engines.llama_cpp import headers, source_build
from harness.install import compiler
from harness.install.index import CannotInstall, Index
from harness.support.errors import HarnessError
from harness.support.files import stamp
from harness.support.spelling import extra_command

VARIABLE = "HARNESS_LLAMA_CPP"
_PROGRAMS = ("llama-server", "llama-cli", "llama-quantize")
_SCRIPT = "convert_hf_to_gguf.py"
_WHAT_TO_NAME = "Name the folder that it is installed in, or its source tree, built with shared libraries."
# In an installed prefix, a source tree, a prebuilt archive, and llama-cpp-python's site-packages.
_LIBRARIES = ("lib", "lib64", f"lib/{platform.machine()}-linux-gnu", "build/bin", "bin", ".", "llama_cpp/lib")
_BACKENDS = (".", "../bin", "../libexec", "ggml/backends0", "ggml")  # from ggml's libraries
_HEADERS = ("include", "ggml/include")
_FEATURES = {"HAS_GLU": "GGML_GLU_OP_GEGLU", "HAS_KV_UNIFIED": "kv_unified", "HAS_FLASH_ATTN_TYPE": "flash_attn_type"}
_FEATURES |= {"HAS_EXTRA_BUFTS": "use_extra_bufts"}
_VISION_FEATURES = {"HAS_TEXT_LENGTH": "text_len;", "HAS_DECODE_CALLBACK": "mtmd_helper_post_decode_callback"}


@dataclass(frozen=True)
class Build:
    root: Path
    libraries: Path  # libllama's folder
    ggml: Path  # libggml's, which Homebrew has in another keg
    headers: list[Path]
    version: str  # its build number, or llama-cpp-python's release; 0 where it has neither
    origin: str = ""  # where it was found, in words
    passed_over: str = ""  # why the one on PATH was not taken

    @property
    def backends(self) -> Path:
        """The folder of the CPU's kernels, and of any others. With GGML_BACKEND_DL they lie beside the programs."""
        places = [*(self.ggml / place for place in _BACKENDS), self.libraries, self.root / "bin"]
        return next((place.resolve() for place in places if any(place.glob("libggml-cpu*.so"))), self.ggml)

    @property
    def stamp(self) -> str:
        """Changes whenever it is built again. The quantizers and the kernels are in ggml's libraries."""
        folders = dict.fromkeys((self.libraries, self.ggml, self.backends))
        return stamp(
            file for x in folders for name in ("llama", "ggml", "mtmd") for file in sorted(x.glob(f"lib{name}*.so*"))
        )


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
    if not libraries:
        raise HarnessError(f"{root} has no libllama.so." if root.is_dir() else f"There is no folder {root}.")
    # Only a source tree lends its headers to the folder below it. Those of any other build would not fit.
    trees, ggml = [root, root.parent] if (root.parent / "CMakeLists.txt").exists() else [root], _ggml_of(libraries)
    folders = [tree / place for tree in trees + [ggml.parent] * (ggml != libraries) for place in _HEADERS]
    own = [folder for folder in folders if any((folder / name).exists() for name in ("llama.h", "ggml.h"))]
    if any((folder / "llama.h").exists() for folder in own):
        return Build(root, libraries, ggml, own, _number(root))
    if not (number := _number_it_says(libraries)):
        raise HarnessError(f"{root} has no llama.h, and no program that tells its build number.")
    try:
        return Build(root, libraries, ggml, [headers.of_release(number)], number)
    except CannotInstall as error:
        raise HarnessError(
            f"{root} has no llama.h, as prebuilt archives leave their headers out, and {error}. "
            f"Copy that release's include and ggml/include folders into {root}."
        ) from error


@functools.cache
def _ggml_of(libraries: Path) -> Path:
    """Where ggml does not lie beside libllama, the dynamic linker knows where it does."""
    if (libraries / "libggml-base.so").exists() or not (ldd := shutil.which("ldd")):
        return libraries
    linked = subprocess.run([ldd, libraries / "libllama.so"], capture_output=True, text=True).stdout
    found = re.search(r"libggml-base\S* => (/.*) \(", linked)
    return Path(found[1]).resolve().parent if found else libraries


@functools.cache
def _number_it_says(libraries: Path) -> str:
    """A build from a shallow clone calls itself 1."""
    numbers = [file.name.rpartition(".")[2] for file in libraries.glob("libllama.so.0.0.*")]
    for program in (x / name for name in _PROGRAMS[:2] for x in (libraries, libraries.parent / "bin")):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace", timeout=30)
            numbers += re.findall(r"(?:version: |\(build )(\d+)(?=[ ,])", done.stdout + done.stderr)
    return next((number for number in numbers if number.isdigit() and int(number) > 1), "")


@functools.cache
def repacks(backends: Path) -> bool:
    """On x86 that takes AVX2, which some builds lack. Another process asks, as the library brings its own OpenMP."""
    if platform.machine() != "x86_64" or not (library := backends / "libggml-cpu.so").exists():
        return True
    script = "import ctypes, sys; sys.exit(not ctypes.CDLL(sys.argv[1]).ggml_cpu_has_avx2())"
    return not subprocess.run([sys.executable, "-ISc", script, library], capture_output=True).returncode


def _flags(build: Build, headers: Sequence[Path], features: dict[str, str]) -> list[str]:
    """For a library of ours, with a macro for each of the features that these headers have."""
    text = "".join(header.read_text(errors="replace") for header in headers)
    folders = dict.fromkeys([*build.headers, *(header.parent for header in headers)])
    flags = ["-pthread", "-shared", "-fPIC", "-fexceptions", *(f"-I{folder}" for folder in folders)]
    flags += [f"-D{name}" for name, sign in features.items() if sign in text]
    for folder in dict.fromkeys((build.libraries, build.ggml)):
        flags += [f"-L{folder}", "-Xlinker", f"-rpath={folder}"]
    return [*flags, "-lllama", "-lggml", "-lggml-base", "-lm"]


def compile_vision(build: Build) -> Path | None:
    """The binding to libmtmd. It is None for a build that has none that can be called, which still checks text."""
    folders = [place for folder in build.headers for place in (folder, folder.parent / "tools/mtmd")]
    files = [file for folder in folders for name in ("mtmd.h", "mtmd-helper.h") if (file := folder / name).exists()]
    if not (files and (build.libraries / "libmtmd.so").exists() and "cb_eval" in files[0].read_text(errors="replace")):
        return None
    with contextlib.suppress(compiler.CannotCompile):
        flags = [*_flags(build, files, _VISION_FEATURES), "-lmtmd"]
        return compiler.library(Path(__file__).with_name("vision.c"), flags, stamp(files) + build.stamp)
    return None


def compile_binding(build: Build) -> Path:
    files = [file for folder in build.headers for name in ("llama.h", "ggml.h") if (file := folder / name).exists()]
    flags = ["-O3", *_flags(build, files, _FEATURES)]
    source = Path(__file__).with_name("binding.c")
    try:
        return compiler.library(source, flags, stamp([*files, source.with_name("exact.c")]) + build.stamp)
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


def _number(root: Path) -> str:
    if root.parent.name == "llama.cpp" and (keg := re.fullmatch(r"(\d+)(_\d+)?", root.name)):  # Homebrew's
        return keg[1]
    for record in root.glob("conda-meta/llama.cpp-[0-9]*.json"):
        return record.name.split("-")[1]
    for config in (*root.glob("lib*/cmake/llama/llama-config.cmake"), *root.glob("*/llama-config.cmake")):
        if found := re.search(r"LLAMA_BUILD_NUMBER\s+(\d+)", config.read_text(errors="replace")):
            return found[1]
    return "0"
