"""Where conversions, seeded models and the goldens of `check` are kept."""

import os
from pathlib import Path

import platformdirs


def root() -> Path:
    return Path(os.environ.get("HARNESS_CACHE") or platformdirs.user_cache_dir("model-harness")).resolve()


def entry(kind: str, name: str) -> Path:
    return root() / kind / name


def has(path: Path) -> bool:
    """Also marks the entry as used, which is what pruning goes by."""
    if found := path.exists():
        os.utime(path)
    return found


def publish(made: Path, destination: Path) -> None:
    """Moves a finished folder into the cache in one step, so that no run sees half of it."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        made.rename(destination)
    except OSError:
        # Another run may have published the same entry first.
        if not destination.is_dir():
            raise
