"""Builds an engine's small C file into a library, at first use."""

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from harness.support import cache
from harness.support.files import digest


class CannotCompile(Exception):
    """Its message has the compiler's own words."""


def command() -> list[str]:
    """The compiler's command. It is empty where there is none."""
    commands = [shlex.split(os.environ["CC"])] if os.environ.get("CC", "").strip() else [["cc"], ["gcc"], ["clang"]]
    return next((each for each in commands if shutil.which(each[0])), [])


def cached(source: Path, flags: Sequence[str], depends_on: str = "") -> Path:
    return cache.entry(
        cache.Kind.COMPILED, f"{digest([source.read_text(), flags, depends_on, platform.libc_ver()])}.so"
    )


def library(source: Path, flags: Sequence[str], depends_on: str = "") -> Path:
    if not cache.has(path := cached(source, flags, depends_on)):
        if not (compiler := command()):
            raise CannotCompile("there is no C compiler")
        with cache.work_folder() as folder:
            line = [*compiler, "-o", str(folder / path.name), str(source), *flags]
            done = subprocess.run(line, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise CannotCompile(f"{compiler[0]}: {' '.join(done.stderr.split())[:200]}")
            cache.publish(folder / path.name, path)
    return path
