"""What Linux knows of processes and their control groups."""

import ctypes
import os
import signal
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl  # found now, since that is not safe between a fork and an exec


def die_with_parent(number: int = signal.SIGTERM) -> None:
    _prctl(_PR_SET_PDEATHSIG, int(number))


def oom_kills() -> int:
    """How many processes the kernel has killed for memory in this cgroup, or else on this host."""
    for group in cgroups("memory"):
        for name in ("memory.events", "memory.oom_control"):
            if "oom_kill " in read_or_empty(group / name):
                return counter_in(group / name, "oom_kill")
    return counter_in(Path("/proc/vmstat"), "oom_kill")


def cgroups(controller: str) -> list[Path]:
    """This process's cgroup and its ancestors, innermost first, in either version's layout."""
    groups = []
    for line in read_or_empty(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(path.lstrip("/"))
            groups += [_CGROUPS / controllers / part for part in (inner, *inner.parents)]
    return groups


def counter_in(path: Path, name: str) -> int:
    return next((int(line.split()[1]) for line in read_or_empty(path).splitlines() if line.startswith(f"{name} ")), 0)


def read_or_empty(path: Path) -> str:
    return path.read_text().strip() if os.access(path, os.R_OK) else ""
