"""Runs a command, and measures its time and the peak memory of its whole tree of processes."""

import contextlib
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.cluster.host import tree_memory

_SAMPLE_SECONDS = 0.2  # each sample walks the page tables of the mapped files, which slows a large run a little


@dataclass
class Usage:
    seconds: float = 0
    memory: int = 0  # without mapped files, which the system can drop
    disk: int = 0  # the most that the watched folder held
    status: int = 0


def measure(command: list, folder: Path, log: Path) -> Usage:
    """The command runs in `folder`, and is to write only there."""
    usage, before, started = Usage(), _bytes_in(folder), time.monotonic()
    with log.open("w") as file:
        process = psutil.Popen(list(map(str, command)), cwd=folder, stdout=file, stderr=subprocess.STDOUT)
        while process.poll() is None:
            usage.memory = max(usage.memory, tree_memory(process, above=usage.memory))
            usage.disk = max(usage.disk, _bytes_in(folder) - before)
            time.sleep(_SAMPLE_SECONDS)
    usage.seconds, usage.status = time.monotonic() - started, process.returncode
    usage.disk = max(usage.disk, _bytes_in(folder) - before)
    return usage


def _bytes_in(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return sum(path.lstat().st_size for path in folder.rglob("*"))
    return 0
