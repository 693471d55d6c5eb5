"""How many threads are worth starting. Threads that share a core wait for each other at every barrier."""

import os
import time
from pathlib import Path

_SAMPLES = 4
# With a quarter of the time stolen, flan-t5-small decodes twice as fast on one thread as on two.
_TOLERATED_THEFT = 0.1


def usable(planned: int) -> int:
    if planned == 1:
        return 1
    stolen = stolen_share(Path("/proc/stat").read_text())
    cores = _idle_cores() * (1 - stolen if stolen > _TOLERATED_THEFT else 1)
    return max(1, min(planned, int(cores)))


def stolen_share(stat: str) -> float:
    """The share of a virtual machine's busy time since boot that its host gave to other guests."""
    user, nice, system, _, _, _, _, stolen = map(int, stat.split()[1:9])
    return stolen / max(user + nice + system + stolen, 1)


def _idle_cores() -> int:
    """The most of a few looks, since the harness's own processes wake up now and then."""
    running = []
    for _ in range(_SAMPLES):
        running.append(int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]))
        if running[-1] <= 1:
            break
        time.sleep(0.004)
    return (os.cpu_count() or 1) - (min(running) - 1)
