"""Where conversions, seeded models and the goldens of `check` are kept."""

import contextlib
import fcntl
import functools
import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from harness.support.errors import HarnessError
from harness.support.files import digest


def root() -> Path:
    return Path(os.environ.get("HARNESS_CACHE") or platformdirs.user_cache_dir("model-harness")).resolve()


def entry(kind: str, name: str) -> Path:
    return root() / kind / name


def result(kind: str, *depends_on: object) -> Path:
    """The entry for a result that the harness's own code has a part in, which is then part of its key."""
    return entry(kind, digest([own_version(), *depends_on]))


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
        (root() / "work").mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{os.getpid()}@{socket.gethostname()}@", dir=root() / "work"))
    except OSError as error:
        raise HarnessError(f"Cannot write to {root()}: {error.strerror}. Set HARNESS_CACHE.") from error
    with _locked(folder):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def clear_abandoned_work() -> None:
    """What killed runs left on this host. The lock tells of a run in another container, whose pid means nothing."""
    for folder in (root() / "work").glob(f"*@{glob.escape(socket.gethostname())}@*"):
        if not Path("/proc", folder.name.partition("@")[0]).exists():
            with contextlib.suppress(OSError), _locked(folder) as ours:
                if ours:
                    shutil.rmtree(folder)


def full_disk_advice() -> str:
    return (
        f"the disk is full (no space left for {root()}, or for the hub's cache). "
        "Run `harness cache --prune`, or set HARNESS_CACHE and HF_HOME to a larger disk."
    )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            yield not isinstance(error, BlockingIOError)  # some network file systems have no such locks
        else:
            yield True
    finally:
        os.close(descriptor)


def publish(made: Path, destination: Path) -> None:
    """Moves a finished folder or file into the cache in one step, so that no run sees half of it."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        made.rename(destination)
    except OSError:
        # Another run may have published the same entry first.
        if not destination.is_dir():
            raise
