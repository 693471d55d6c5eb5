"""Builds `stand_in.c`, which lets the wheel run its tensor parallel on a CPU."""

import platform
from pathlib import Path

from harness.install import compiler
from harness.protocol import Unsupported

SOURCE = Path(__file__).with_name("stand_in.c")
FLAGS = ("-O2", "-shared", "-fPIC", "-fexceptions")  # the wheel's exceptions pass through it
_LINKED = (*FLAGS, "-ldl")
DTYPES = ("float32", "int8", "int8_float32")


def obstacle() -> str:
    """Why this machine cannot have the stand-in library, with the mend."""
    if platform.machine() != "x86_64":
        return "only CTranslate2's x86-64 wheels have tensor parallel: use such a machine"
    if not compiler.cached(SOURCE, _LINKED).exists() and not compiler.command():
        return "there is no C compiler to build the stand-in library with: install gcc, or set CC"
    return ""


def build() -> Path:
    """The library, compiled at first use. Raises `Unsupported`."""
    if why := obstacle():
        raise Unsupported(why)
    try:
        return compiler.library(SOURCE, _LINKED)
    except compiler.CannotCompile as error:
        raise Unsupported(f"cannot build the stand-in library ({error}): install gcc, or set CC") from error
