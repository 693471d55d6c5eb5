"""`harness cache`."""

import shutil
import time
from pathlib import Path

from harness.report.terminal import say, show_table
from harness.support import cache
from harness.support.cache import Kind
from harness.support.errors import HarnessError
from harness.support.spelling import size

_DAY = 86_400
_MEANINGS = {
    Kind.ASSEMBLED: "references with an adapter merged, or with another tokenizer",
    Kind.PACKAGES: "library versions for the matrix, and the private Open MPI",
    Kind.COMPILED: "small libraries that engines are driven through",
    Kind.RESOLUTIONS: "which of the packages make up an environment",
    Kind.DIGESTS: "hashes of weights",
    Kind.WORK: "what killed runs left behind",
    Kind.GOLDENS: "of `check` and of shipped cases; pruned only with --goldens",
}
# Where results lay before each step had a folder. HARNESS_CACHE may hold others' files, so no other folder is touched.
_FORMER_FOLDERS = (
    *("checksums", "compared", "conversions", "cut", "declared", "heads"),
    *("passages", "rounded", "seeded", "shapes", "tokens", "weights"),
)


def _folders() -> dict[Path, str]:
    """Each folder of entries, and what it holds."""
    steps = dict.fromkeys(sorted(cache.folder(Kind.STEPS).glob("*/")), "results of that step")
    former = {path: "left by an earlier release" for name in _FORMER_FOLDERS if (path := cache.root() / name).is_dir()}
    return steps | {cache.folder(kind): _MEANINGS[kind] for kind in Kind if kind is not Kind.STEPS} | former


def show(*, prune: bool, older_than: float, goldens: bool) -> None:
    if older_than < 0:
        raise HarnessError(f"--older-than is {older_than:g}. Give a number of days, or 0 for everything.")
    rows, freed = [], 0
    for folder, meaning in _folders().items():
        sizes = {entry: _size(entry) for entry in folder.glob("*")}
        # The work of a run that may still be going on is never touched.
        cutoff = time.time() - _DAY * (max(older_than, 1) if folder == cache.folder(Kind.WORK) else older_than)
        if prune and (goldens or folder != cache.folder(Kind.GOLDENS)):
            for entry in [entry for entry in sizes if entry.stat().st_mtime <= cutoff]:
                freed += sizes.pop(entry)
                _remove(entry)
        rows.append((folder.name, str(len(sizes)), size(sum(sizes.values())), meaning))
    say(str(cache.root()), "bold")
    show_table(("kind", "entries", "size", ""), rows)
    if prune:
        say(f"Freed {size(freed)}.")


def _size(entry: Path) -> int:
    return sum(path.lstat().st_size for path in (entry, *entry.rglob("*")) if not path.is_dir())


def _remove(entry: Path) -> None:
    if entry.is_dir():
        # Out of sight first, so that no run takes a half-deleted entry for a whole one.
        shutil.rmtree(entry.rename(entry.with_name(f".{entry.name}.pruned")))
    else:
        entry.unlink()
