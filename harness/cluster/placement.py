"""The hosts behind the ranks, and which ranks and GPUs a task gets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.cluster.host import Gpu, RankResources
from harness.cluster.task import Task

COORDINATOR = 100 << 20
_A_RANK = 330 << 20  # its fork servers, one of which has imported torch


@dataclass
class Host:
    name: str
    memory: int
    ranks: list[int] = field(default_factory=list)
    cpus: set[int] = field(default_factory=set)
    gpus: list[Gpu] = field(default_factory=list)
    visible: dict[int, list[Gpu]] = field(default_factory=dict)  # by rank, and under that rank's names

    @property
    def partitioned(self) -> bool:
        """Whether its ranks see different GPUs, as under `srun --gpus-per-task`."""
        return len({tuple(gpu.card for gpu in gpus) for gpus in self.visible.values()}) > 1


@dataclass(frozen=True)
class Place:
    rank: int
    host: Host
    gpus: tuple[Gpu, ...] = ()  # those that the worker sees
    local_rank: int = 0  # which of them is its own
    shared_gpu: bool = False


class Cluster:
    def __init__(self, resources: Sequence[RankResources], max_memory: int | None = None) -> None:
        hosts: dict[str, Host] = {}
        for rank, own in enumerate(resources):
            host = hosts.setdefault(own.host, Host(own.host, own.memory))
            host.ranks.append(rank)
            host.cpus.update(own.cpus)
            host.gpus += [gpu for gpu in own.gpus if gpu.card not in [known.card for known in host.gpus]]
            host.visible[rank] = own.gpus
        self.resources, self.hosts, self.max_memory = resources, list(hosts.values()), max_memory
        # The harness's own processes on one host. What is left is for the workers.
        self.overhead = COORDINATOR + _A_RANK * max(len(host.ranks) for host in self.hosts)
        for host in self.hosts:
            host.memory = max(0, min(host.memory, max_memory or host.memory) - self.overhead)

    @property
    def least_memory(self) -> int:
        return min(host.memory for host in self.hosts)

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for host in self.hosts for gpu in host.gpus]

    @property
    def ranks_with_own_gpu(self) -> int:
        return sum(min(len(host.ranks), len(host.gpus)) for host in self.hosts)

    @property
    def gpus_of_one_launcher(self) -> int:
        """The GPUs of a job that one rank starts: on a host, its workers all see that rank's GPUs."""
        return sum(min(len(host.ranks), len(host.gpus)) for host in self.hosts if not host.partitioned)

    def holds(self, ranks: int, memory: int) -> bool:
        """Whether this many workers of this size fit, spread over the hosts."""
        return sum(min(len(host.ranks), host.memory // max(memory, 1)) for host in self.hosts) >= ranks

    def place(
        self, task: Task[Any], running: Sequence[tuple[Task[Any], Sequence[Place]]], warm: Collection[int]
    ) -> list[Place] | None:
        """A GPU serves one task at a time, so that its memory can be measured. None: not now."""
        taken = [(other, place) for other, places in running for place in places]
        cuda = task.device == "cuda"
        shared = cuda and task.ranks > self.ranks_with_own_gpu
        # Alone, a task runs whatever its size: the planner has refused what cannot fit.
        forced = not running and not self.holds(task.ranks, task.memory)
        places: list[Place] = []
        for host in self.hosts:
            here = [(other, place) for other, place in taken if place.host is host]
            ranks = [rank for rank in host.ranks if all(place.rank != rank for _, place in here)]
            busy = {gpu.card for _, place in here for gpu in place.gpus}
            gpus = [gpu for gpu in host.gpus if gpu.card not in busy]
            room = (host.memory - sum(other.memory for other, _ in here)) // max(task.memory, 1)
            count = min(task.ranks - len(places), len(ranks), task.ranks if forced else max(room, 0))
            if cuda and host.partitioned:
                if not task.own_mpi:
                    places += _on_own_gpus(host, ranks, busy, shared=shared)[:count]
                continue
            if cuda and not gpus:
                continue
            if cuda and not shared:
                count = min(count, len(gpus))
            for index, rank in enumerate(sorted(ranks, key=lambda rank: rank not in warm)[:count]):
                if not cuda:
                    places.append(Place(rank, host))
                elif shared:
                    places.append(Place(rank, host, (gpus[index % len(gpus)],), shared_gpu=True))
                else:
                    places.append(Place(rank, host, tuple(gpus[:count]), index))
        return places if len(places) == task.ranks else None


def _on_own_gpus(host: Host, ranks: Sequence[int], busy: Collection[str], *, shared: bool) -> list[Place]:
    """Each rank gets a free GPU from those that it can see."""
    places, taken = [], set(busy)
    for rank in ranks:
        if gpu := next((gpu for gpu in host.visible[rank] if gpu.card not in taken), None):
            places.append(Place(rank, host, (gpu,), shared_gpu=shared))
            if not shared:
                taken.add(gpu.card)
    return places
