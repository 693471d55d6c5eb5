"""This process's host memory. Weights are memory-mapped, so its RSS misleads both ways."""

import contextlib
import ctypes
import gc
import mmap
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_SAMPLE_SECONDS = 0.002


@dataclass
class Peak:
    bytes: int = 0


def anonymous() -> int:
    """Memory that no file backs, and that the kernel therefore cannot take back."""
    resident, file_backed = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - file_backed) * mmap.PAGESIZE


def proportional() -> int:
    """PSS: pages shared between processes count once over all of them."""
    with contextlib.suppress(FileNotFoundError):  # some sandboxes' kernels have no such file
        for line in Path("/proc/self/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss:"):
                return int(line.split()[1]) * 1024
    return anonymous()


def release() -> None:
    """Frees a dropped model: accelerate's hooks make cycles, and malloc keeps what small tensors had."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def anonymous_growth() -> Iterator[Peak]:
    peak, done, start = Peak(), threading.Event(), anonymous()

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            peak.bytes = max(peak.bytes, anonymous() - start)

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()
        peak.bytes = max(peak.bytes, anonymous() - start)
