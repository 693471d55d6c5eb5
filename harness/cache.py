"""Where conversions, seeded models and the goldens of `check` are kept."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from harness.errors import HarnessError


def root() -> Path:
    return Path(os.environ.get("HARNESS_CACHE") or platformdirs.user_cache_dir("model-harness")).resolve()


def entry(kind: str, name: str) -> Path:
    return root() / kind / name


def has(path: Path) -> bool:
    """Also marks the entry as used, which is what pruning goes by."""
    if found := path.exists():
        os.utime(path)
    return found


@contextlib.contextmanager
def work_folder() -> Iterator[Path]:
    """Inside the cache, so that what is made in it is published by a rename."""
    try:
        (root() / "work").mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=root() / "work"))
    except OSError as error:
        raise HarnessError(f"Cannot write to {root()}: {error.strerror}. Set HARNESS_CACHE.") from error
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(made: Path, destination: Path) -> None:
    """Moves a finished folder or file into the cache in one step, so that no run sees half of it."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        made.rename(destination)
    except OSError:
        # Another run may have published the same entry first.
        if not destination.is_dir():
            raise
