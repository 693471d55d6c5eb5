"""How many threads are worth starting. Threads that share a core wait for each other at every barrier."""

import os
import time
from pathlib import Path

_SAMPLES = 4


def usable(planned: int) -> int:
    return planned if planned == 1 else max(1, min(planned, _idle_cores()))


def _idle_cores() -> int:
    """The most of a few looks, since the harness's own processes wake up now and then."""
    running = []
    for _ in range(_SAMPLES):
        running.append(int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]))
        if running[-1] <= 1:
            break
        time.sleep(0.004)
    return (os.cpu_count() or 1) - (min(running) - 1)
