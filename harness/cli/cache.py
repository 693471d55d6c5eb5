"""`harness cache`."""

import shutil
import time
from pathlib import Path

from harness.report.terminal import say, show_table
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.spelling import size

_DAY = 86_400
_KINDS = {
    "conversions": "converted models",
    "assembled": "references with an adapter merged, or with another tokenizer",
    "heads": "encoders' heads and pooling, with the reference's results",
    "seeded": "seeded models and miniatures",
    "packages": "library versions for the matrix, and the private Open MPI",
    "compiled": "small libraries that engines are driven through",
    "resolutions": "which of them make up an environment",
    "rounded": "the reference's output with an artifact's rounding",
    "shapes": "models' sizes, for planning",
    "tokens": "how tokenizers differ from the reference's",
    "weights": "which artifacts' weights were found sound",
    "digests": "hashes of weights",
    "work": "what killed runs left behind",
    "goldens": "of `check` and of shipped cases; pruned only with --goldens",
}


def show(*, prune: bool, older_than: float, goldens: bool) -> None:
    if older_than < 0:
        raise HarnessError(f"--older-than is {older_than:g}. Give a number of days, or 0 for everything.")
    rows, freed = [], 0
    for kind, meaning in _KINDS.items():
        sizes = {entry: _size(entry) for entry in (cache.root() / kind).glob("*")}
        # The work of a run that may still be going on is never touched.
        cutoff = time.time() - _DAY * (max(older_than, 1) if kind == "work" else older_than)
        if prune and (goldens or kind != "goldens"):
            for entry in [entry for entry in sizes if entry.stat().st_mtime <= cutoff]:
                freed += sizes.pop(entry)
                _remove(entry)
        rows.append((kind, str(len(sizes)), size(sum(sizes.values())), meaning))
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
