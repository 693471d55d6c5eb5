"""Where conversions, seeded models and the goldens of `check` are kept."""

import contextlib
import functools
import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path

import filelock
import platformdirs

from harness.support.errors import HarnessError
from harness.support.files import digest

_LOCK = ".lock"


def root() -> Path:
    return Path(os.environ.get("HARNESS_CACHE") or platformdirs.user_cache_dir("model-harness")).resolve()


class Kind(StrEnum):
    """The cache's folders. Each step has one of its own, inside `STEPS`."""

    STEPS = "steps"
    ASSEMBLED = "assembled"
    PACKAGES = "packages"
    COMPILED = "compiled"
    RESOLUTIONS = "resolutions"
    DIGESTS = "digests"
    WORK = "work"
    GOLDENS = "goldens"


def folder(kind: Kind) -> Path:
    return root() / kind


def entry(kind: Kind, name: str) -> Path:
    return folder(kind) / name


def step_entry(step: str, *depends_on: object) -> Path:
    """The entry for a step's result. The harness's own code is part of its key, so an upgrade measures again."""
    return entry(Kind.STEPS, step) / digest([own_version(), *depends_on])


@functools.cache
def own_version() -> str:
    """A digest of the package's code. The version number would not do: it stays the same from commit to commit."""
    package = Path(__file__).parents[1]
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.c")])
    return digest([path.read_text(encoding="utf-8") for path in sources])


def has(path: Path) -> bool:
    """Whether the entry exists. Asking marks it as used, which is what pruning goes by."""
    if found := path.exists():
        os.utime(path)
    return found


@contextlib.contextmanager
def work_folder() -> Iterator[Path]:
    """A scratch folder inside the cache, so that what is made in it is published by a rename."""
    try:
        folder(Kind.WORK).mkdir(parents=True, exist_ok=True)
        path = Path(tempfile.mkdtemp(prefix=f"{os.getpid()}@{socket.gethostname()}@", dir=folder(Kind.WORK)))
    except OSError as error:
        raise HarnessError(f"Cannot write to {root()}: {error.strerror}. Set HARNESS_CACHE.") from error
    try:
        with filelock.FileLock(path / _LOCK):
            yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def clear_abandoned_work() -> None:
    """Deletes what killed runs left on this host. A run in another container holds its lock, and has no pid here."""
    for path in folder(Kind.WORK).glob(f"*@{glob.escape(socket.gethostname())}@*"):
        if not Path("/proc", path.name.partition("@")[0]).exists():
            with contextlib.suppress(OSError), filelock.FileLock(path / _LOCK, blocking=False):
                shutil.rmtree(path)


def full_disk_advice() -> str:
    return (
        f"the disk is full (no space left for {root()}, or for the hub's cache). "
        "Run `harness cache --prune`, or set HARNESS_CACHE and HF_HOME to a larger disk."
    )


def publish(made: Path, destination: Path) -> None:
    """Moves a finished folder or file into the cache in one step, so that no run sees half of it."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        made.rename(destination)
    except OSError:
        # Another run may have published the same entry first.
        if not destination.is_dir():
            raise
