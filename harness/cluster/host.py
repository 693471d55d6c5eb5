"""What a rank's machine has to offer, within its cgroup's limits."""

import contextlib
import os
import socket
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pynvml

from harness.support.linux import cgroups, counter_in, read_or_empty

# A driver reserves some hundreds of MiB. Memory tells of other users even in a container, which hides their processes.
_IDLE_GPU_BYTES = 1 << 30


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES names it
    name: str
    memory: int  # free at the start
    uuid: str = ""  # the same for every rank, whatever each calls the card
    is_in_use: bool = False  # by another process, at the start

    @property
    def card(self) -> str:
        return self.uuid or self.id


@dataclass(frozen=True)
class RankResources:
    """One rank's view of its host."""

    host: str
    cpus: list[int]
    memory: int
    gpus: list[Gpu]


def this_rank() -> RankResources:
    cpus = sorted(os.sched_getaffinity(0))
    return RankResources(socket.gethostname(), cpus[: cpu_quota() or None], available_memory(), find_gpus())


def available_memory() -> int:
    room = [psutil.virtual_memory().available]
    for group in cgroups("memory"):
        for limit_file, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            if (limit := read_or_empty(group / limit_file)).isdigit():
                room.append(int(limit) - counter_in(group / "memory.stat", used))
    return max(0, min(room))


def tree_memory(root: psutil.Process, above: int = 0) -> int:
    """The memory of a process and its descendants that no file backs. It is 0 where that is surely not `above` this.

    Forked processes share pages, and counting those once is slow.
    """
    with contextlib.suppress(psutil.Error, OSError):  # one of them has just ended
        tree = [root, *root.children(recursive=True)]
        if sum(x.rss - x.shared for x in map(psutil.Process.memory_info, tree)) > above:
            return 1024 * sum(counter_in(Path(f"/proc/{x.pid}/smaps_rollup"), "Pss_Anon:") for x in tree)
    return 0


def cpu_quota() -> int:
    """Whole cores that the cgroup allows; 0 where it sets no limit."""
    quotas = []
    for group in cgroups("cpu"):
        fields = " ".join(read_or_empty(group / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        quota, period = (*fields.split(), "", "")[:2]
        if quota.isdigit():
            quotas.append(max(1, int(quota) // int(period)))
    return min(quotas, default=0)


def find_gpus() -> list[Gpu]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "" or not (gpus := _cards()):
        return []
    if visible is None:
        return list(gpus.values())
    chosen = []
    for name in map(str.strip, visible.split(",")):
        known = gpus.get(name) or next((gpu for gpu in gpus.values() if name and gpu.id.startswith(name)), None)
        if not known and not name.startswith("MIG-"):
            break  # CUDA too stops at the first name that it does not know
        # By the user's own name: CUDA may number the GPUs otherwise than the driver does.
        chosen.append(replace(known, id=name) if known else Gpu(name, "MIG instance", 0))
    return chosen


def _cards() -> dict[str, Gpu]:
    """The GPUs, by the driver's own numbers, or None where there is no driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return {}
    cards = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        # A card that this process may not use, or that does not tell its memory, raises.
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            card = cards[str(index)] = Gpu(uuid, pynvml.nvmlDeviceGetName(handle), 0, uuid)
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            cards[str(index)] = replace(card, memory=memory.free, is_in_use=memory.used > _IDLE_GPU_BYTES)
    pynvml.nvmlShutdown()
    return cards
