"""Builds `stand_in.c`, which lets the wheel run its tensor parallel on a CPU."""

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from harness import cache
from harness.files import digest
from harness.protocol import Unsupported

SOURCE = Path(__file__).with_name("stand_in.c")
FLAGS = ("-O2", "-shared", "-fPIC", "-fexceptions")  # the wheel's exceptions pass through it
DTYPES = ("float32", "int8", "int8_float32")


def obstacle() -> str:
    """Why this machine cannot have the stand-in library, with the mend."""
    if platform.machine() != "x86_64":
        return "only CTranslate2's x86-64 wheels have tensor parallel: use such a machine"
    if not _library().exists() and not _compiler():
        return "there is no C compiler to build the stand-in library with: install gcc, or set CC"
    return ""


def build() -> Path:
    """The library, compiled at first use. Raises `Unsupported`."""
    if why := obstacle():
        raise Unsupported(why)
    if not cache.has(library := _library()):
        with cache.work_folder() as folder:
            command = [*_compiler(), *FLAGS, "-o", str(folder / library.name), str(SOURCE), "-ldl"]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                said = " ".join(done.stderr.split())[:200]
                raise Unsupported(f"{command[0]} cannot build the stand-in library ({said}): install gcc, or set CC")
            cache.publish(folder / library.name, library)
    return library


def _library() -> Path:
    return cache.entry("stand-ins", f"{digest([SOURCE.read_text(), FLAGS, platform.libc_ver()])}.so")


def _compiler() -> list[str]:
    commands = [shlex.split(os.environ["CC"])] if os.environ.get("CC", "").strip() else [["cc"], ["gcc"], ["clang"]]
    return next((command for command in commands if shutil.which(command[0])), [])
