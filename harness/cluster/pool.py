"""Runs tasks on whichever ranks are free, and notices when one has stalled."""

import asyncio
import contextlib
import itertools
import os
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from harness.cluster.commands import Activity, Ended, Event, Preload, Progressed, Start, Stop, fork_server_key
from harness.cluster.diagnosis import diagnose, succeeded
from harness.cluster.host import tree_memory
from harness.cluster.job_variables import launched_size
from harness.cluster.placement import COORDINATOR, Cluster, Place
from harness.cluster.task import Ending, Outcome, Task
from harness.cluster.transport import POLL_SECONDS, LaunchedTransport, LocalTransport, Transport, World
from harness.core.failures import FailureKind
from harness.core.step import ASSIGNMENT, PROBE, Assignment, Context, write
from harness.install.environment import Environment
from harness.support import cache
from harness.support.errors import HarnessError

T = TypeVar("T")

_IMPORT_SECONDS = 180  # importing is not the model's time, and is slow on a cold or crowded disk
_WEIGHING_SECONDS = 0.1
_FULL_DISK = 1 << 20  # bytes free
_GRACE_SECONDS = 1  # for the other ranks to fail by themselves, so that the first can be told


@dataclass
class _Scheduled:
    task: Task[Any]
    done: asyncio.Future[Outcome[Any]]
    folder: Path
    places: list[Place] = field(default_factory=list)
    stages: dict[int, str] = field(default_factory=dict)
    working: float = 0  # since when its imports are done
    share: float = 0
    ends: float | None = None  # at the pace so far
    endings: dict[int, Ending] = field(default_factory=dict)
    started: float = 0
    progressed: float = 0
    failed: float | None = None
    stopping: bool = False
    hung: bool = False
    outgrown: int = 0  # the run's limit on memory, if that is why it was stopped

    def activity(self, now: float) -> Activity:
        left = self.ends and max(self.ends - now, 0)
        task, stage = self.task, self.stages.get(0, "importing").removeprefix(PROBE)
        return Activity(task.title, stage, now - self.started, self.share, left, task.doing, task.is_slow)


class Pool:
    """Coroutines `await pool.run(task)`, and `pool.wait` drives them from ordinary code."""

    def __init__(self, ranks: int | None = None, world: World | None = None, max_memory: int | None = None) -> None:
        if world and ranks and ranks > len(world.resources):
            raise HarnessError(f"--ranks is {ranks}, but the MPI job has {len(world.resources)}. Drop --ranks.")
        if not world and launched_size() > 1:
            raise HarnessError("This way in starts MPI itself. Run it without mpirun, and give it --ranks.")
        # In the user's MPI job, this host's other ranks are children of the launcher.
        self._root, self._weighed = psutil.Process(os.getppid() if world else None), 0.0
        # What a calling program, such as a notebook or pytest, held before the run is no part of it.
        self._callers = max(0, tree_memory(self._root) - COORDINATOR) if max_memory and not world else 0
        with contextlib.ExitStack() as stack:
            cache.clear_abandoned_work()
            self.folder = stack.enter_context(cache.work_folder())
            self._transport: Transport = world or (
                LaunchedTransport(ranks) if ranks and ranks > 1 else LocalTransport()
            )
            stack.callback(self._transport.close)
            self._cleanup = stack.pop_all()
        self.cluster = Cluster(self._transport.resources, max_memory)
        self.loop = asyncio.new_event_loop()
        self.on_change: Callable[[list[Activity]], None] = lambda _: None
        self._shown = 0.0
        self._waiting: list[_Scheduled] = []
        self._running: list[_Scheduled] = []
        self._warm: dict[str, set[int]] = {}
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.cancel()
        self.loop.close()

    @contextlib.asynccontextmanager
    async def run(self, task: Task[T]) -> AsyncIterator[Outcome[T]]:
        """What the workers wrote lasts until the block ends."""
        job = _Scheduled(task, self.loop.create_future(), self.folder / str(next(self._numbers)))
        self._waiting.append(job)
        outcome = await job.done
        try:
            yield outcome
        finally:
            shutil.rmtree(job.folder, ignore_errors=True)

    def preload(self, environment: Environment, modules: tuple[str, ...]) -> None:
        """Has the first rank import what a later task will need, while it serves the earlier ones."""
        if not (warm := self._warm.setdefault(fork_server_key(environment, {}, modules), set())):
            warm.add(0)
            self._transport.send(0, Preload(folder=self.folder, environment=environment, env={}, preload=modules))

    def wait(self, awaitable: Awaitable[T]) -> T:
        future = asyncio.ensure_future(awaitable, loop=self.loop)
        while not future.done():
            self.loop.run_until_complete(asyncio.wait([future], timeout=POLL_SECONDS))
            self._step()
        return future.result()

    def cancel(self) -> None:
        """Drops every coroutine and ends its workers. The pool can be used again."""
        self._waiting.clear()
        for job in self._running:
            self._stop(job)
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            # A Ctrl-C that landed inside a coroutine is raised again by each one that awaited it.
            with contextlib.suppress(KeyboardInterrupt):
                self.loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))

    def _step(self) -> None:
        events = self._transport.receive()
        for event in events:
            self._note(event)
        now = time.monotonic()
        self._hold_memory(now)
        for job in list(self._running):
            started = len(job.stages) == job.task.ranks
            if len(job.endings) == job.task.ranks:
                self._finish(job, now)
            elif job.failed is not None:
                if now > job.failed + _GRACE_SECONDS:
                    self._stop(job)
            elif now > job.progressed + max(job.task.timeout, 0 if started else _IMPORT_SECONDS):
                job.hung = True
                self._stop(job)
        # A task that has just ended may be about to ask for more, and threads are shared by that.
        if not any(isinstance(event, Ended) for event in events):
            self._start_what_fits()
        if events or now > self._shown + 1:
            self._shown = now
            self.on_change([job.activity(now) for job in self._running])

    def _hold_memory(self, now: float) -> None:
        limit = self.cluster.max_memory
        if not limit or not self._running or now < self._weighed + _WEIGHING_SECONDS:
            return
        self._weighed = now
        most = limit + self._callers
        if not any(job.stopping for job in self._running) and tree_memory(self._root, above=most) > most:
            job = max(self._running, key=lambda each: each.task.memory * each.task.ranks)
            job.outgrown = limit
            self._stop(job)

    def _note(self, event: Event) -> None:
        folder = event.folder
        if not (job := next((job for job in self._running if job.folder == folder.parent), None)):
            return
        job.progressed = time.monotonic()
        if isinstance(event, Progressed):
            job.stages[int(folder.name)] = event.stage
            job.working = job.working or job.progressed
            if event.share > job.share:
                job.share, job.ends = event.share, job.working + (job.progressed - job.working) / event.share
            return
        ending = job.endings[int(folder.name)] = event.ending
        if not succeeded(ending):
            job.failed = job.failed or job.progressed

    def _finish(self, job: _Scheduled, now: float) -> None:
        self._running.remove(job)
        if not job.done.cancelled():
            endings = [job.endings[rank] for rank in range(job.task.ranks)]
            failure = diagnose(job.task, endings, hung=job.hung, outgrown=job.outgrown)
            # On a full disk, a worker may not even be able to say why it failed.
            if failure and (failure.kind is FailureKind.DISK or shutil.disk_usage(job.folder).free < _FULL_DISK):
                job.done.set_exception(HarnessError(f"{job.task.title}: {cache.full_disk_advice()}"))
            else:
                job.done.set_result(Outcome(job.folder, endings, failure, now - job.started))

    def _stop(self, job: _Scheduled) -> None:
        if not job.stopping:
            job.stopping = True
            # The first rank last: its supervisor may be this process, and examining a worker takes time.
            for rank, place in sorted(enumerate(job.places), key=lambda pair: -pair[1].rank):
                self._transport.send(place.rank, Stop(job.folder / str(rank), examine=job.hung))

    def _start_what_fits(self) -> None:
        starting = []
        for job in list(self._waiting):
            running = [(other.task, other.places) for other in self._running]
            if sum(len(places) for _, places in running) == len(self.cluster.resources):
                break
            task = job.task
            warm = self._warm.setdefault(fork_server_key(task.environment, task.env, task.preload), set())
            if places := self.cluster.place(task, running, warm):
                job.places = places
                warm.update(place.rank for place in places)
                self._waiting.remove(job)
                self._running.append(job)
                starting.append(job)
        for job in starting:
            self._start(job)

    def _start(self, job: _Scheduled) -> None:
        task = job.task
        job.started = job.progressed = time.monotonic()
        for rank in range(task.ranks):
            (folder := job.folder / str(rank)).mkdir(parents=True)
            context, packages = self._context(job, rank), tuple(task.environment.versions)
            assignment = Assignment(
                task.job, context, task.import_paths, packages, task.remote_code, task.keeps_threads
            )
            write(folder / ASSIGNMENT, assignment)
        for rank, place in enumerate(job.places):
            start = Start(
                folder=job.folder / str(rank),
                environment=task.environment,
                env=task.env,
                preload=task.preload,
                own_mpi=task.own_mpi,
                hosts=[place.host.name for place in job.places],
                memory_limit=task.memory_limit,
                counts_io=task.counts_io,
            )
            self._transport.send(place.rank, start)

    def _context(self, job: _Scheduled, rank: int) -> Context:
        place = job.places[rank]
        # A task that runs alone is what all others wait for, so it may have their cores.
        alone = self._running == [job]
        sharing = sum(other.host is place.host for other in job.places) if alone else len(place.host.ranks)
        threads = max(1, min(len(place.host.cpus) // sharing, len(self.cluster.resources[place.rank].cpus)))
        env = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in place.gpus), "LOCAL_RANK": str(place.local_rank)}
        if all(other.host is place.host for other in job.places):
            # On one host, the ranks need no listener that the network can reach.
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                env[name] = job.task.env.get(name, os.environ.get(name, "lo"))
        return Context(
            folder=job.folder / str(rank),
            rank=rank,
            ranks=job.task.ranks,
            threads=threads,
            device=job.task.device,
            shared_gpu=place.shared_gpu,
            timeout=job.task.timeout,
            env=job.task.environment.variables | env,
            reference=job.task.reference,
        )
