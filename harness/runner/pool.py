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
from typing import Self, TypeVar

from harness import cache
from harness.errors import HarnessError
from harness.files import write_json
from harness.job_variables import launched_size
from harness.runner.cluster import Cluster, Place
from harness.runner.diagnosis import diagnose, succeeded
from harness.runner.links import POLL_SECONDS, LaunchedLink, Link, LocalLink, World
from harness.runner.supervisor import Message
from harness.runner.task import Ending, Outcome, Task

T = TypeVar("T")

_IMPORT_SECONDS = 180  # importing is not the model's time, and is slow on a cold or crowded disk
_FULL_DISK = 1 << 20  # bytes free
_GRACE_SECONDS = 1  # for the other ranks to fail by themselves, so that the first can be told


@dataclass
class _Job:
    task: Task
    done: asyncio.Future[Outcome]
    folder: Path
    places: list[Place] = field(default_factory=list)
    stages: dict[int, str] = field(default_factory=dict)
    endings: dict[int, Ending] = field(default_factory=dict)
    started: float = 0
    progressed: float = 0
    failed: float | None = None
    stopping: bool = False
    hung: bool = False


class Pool:
    """Coroutines `await pool.run(task)`, and `pool.wait` drives them from ordinary code."""

    def __init__(self, ranks: int | None = None, world: World | None = None) -> None:
        if world and ranks and ranks > len(world.seats):
            raise HarnessError(f"--ranks is {ranks}, but the MPI job has {len(world.seats)}. Drop --ranks.")
        if not world and launched_size() > 1:
            raise HarnessError("This way in starts MPI itself. Run it without mpirun, and give it --ranks.")
        with contextlib.ExitStack() as stack:
            cache.clear_abandoned_work()
            self._folder = stack.enter_context(cache.work_folder())
            self._link: Link = world or (LaunchedLink(ranks) if ranks and ranks > 1 else LocalLink())
            stack.callback(self._link.close)
            self._cleanup = stack.pop_all()
        self.cluster = Cluster(self._link.seats)
        self.loop = asyncio.new_event_loop()
        self.on_change: Callable[[dict[str, str]], None] = lambda _: None  # label → stage
        self._waiting: list[_Job] = []
        self._running: list[_Job] = []
        self._warm: dict[str, set[int]] = {}
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.cancel()
        self.loop.close()

    @contextlib.asynccontextmanager
    async def run(self, task: Task) -> AsyncIterator[Outcome]:
        """What the workers wrote lasts until the block ends."""
        job = _Job(task, self.loop.create_future(), self._folder / str(next(self._numbers)))
        self._waiting.append(job)
        outcome = await job.done
        try:
            yield outcome
        finally:
            shutil.rmtree(job.folder, ignore_errors=True)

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
        events = self._link.receive()
        for event in events:
            self._note(event)
        now = time.monotonic()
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
        if not any("ending" in event for event in events):
            self._start_what_fits()
        if events:
            self.on_change({job.task.label: job.stages.get(0, "importing") for job in self._running})

    def _note(self, event: Message) -> None:
        folder = Path(event["folder"])
        if not (job := next((job for job in self._running if job.folder == folder.parent), None)):
            return
        job.progressed = time.monotonic()
        if "stage" in event:
            job.stages[int(folder.name)] = event["stage"]
            return
        ending = job.endings[int(folder.name)] = Ending(**event["ending"])
        if not succeeded(ending):
            job.failed = job.failed or job.progressed

    def _finish(self, job: _Job, now: float) -> None:
        self._running.remove(job)
        if not job.done.cancelled():
            endings = [job.endings[rank] for rank in range(job.task.ranks)]
            failure = diagnose(job.task, endings, hung=job.hung)
            # On a full disk, a worker may not even be able to say why it failed.
            if failure and (failure.kind == "disk" or shutil.disk_usage(job.folder).free < _FULL_DISK):
                job.done.set_exception(HarnessError(f"{job.task.label}: {cache.full_disk_advice()}"))
            else:
                job.done.set_result(Outcome(job.folder, endings, failure, now - job.started))

    def _stop(self, job: _Job) -> None:
        if not job.stopping:
            job.stopping = True
            # The first rank last: its supervisor may be this process, and examining a worker takes time.
            for rank, place in sorted(enumerate(job.places), key=lambda pair: -pair[1].rank):
                self._link.send(place.rank, {"do": "stop", "folder": str(job.folder / str(rank)), "examine": job.hung})

    def _start_what_fits(self) -> None:
        starting = []
        for job in list(self._waiting):
            running = [(other.task, other.places) for other in self._running]
            if sum(len(places) for _, places in running) == len(self.cluster.seats):
                break
            task = job.task
            warm = self._warm.setdefault(repr((task.environment, task.preload, task.env)), set())
            if places := self.cluster.place(task, running, warm):
                job.places = places
                warm.update(place.rank for place in places)
                self._waiting.remove(job)
                self._running.append(job)
                starting.append(job)
        for job in starting:
            self._start(job)

    def _start(self, job: _Job) -> None:
        task = job.task
        job.started = job.progressed = time.monotonic()
        for rank in range(task.ranks):
            (job.folder / str(rank)).mkdir(parents=True)
        description = {
            "kind": task.kind,
            "arguments": task.arguments,
            "remote_code": task.remote_code,
            "import_paths": task.import_paths,
            "packages": list(task.environment.versions),
            "places": [self._describe(job, place) for place in job.places],
        }
        write_json(job.folder / "job.json", description)
        for rank, place in enumerate(job.places):
            message = {
                "do": "start",
                "folder": str(job.folder / str(rank)),
                "python": task.environment.python,
                "overlays": task.environment.overlays,
                "env": task.env,
                "preload": task.preload,
                "own_mpi": [place.host.name for place in job.places] if task.own_mpi else [],
                "mpirun": task.own_mpi,
                "memory_limit": task.memory_limit,
                # A cell that only writes to its log is not getting anywhere.
                "counts_io": task.kind != "cell",
            }
            self._link.send(place.rank, message)

    def _describe(self, job: _Job, place: Place) -> dict[str, object]:
        # A task that runs alone is what all others wait for, so it may have their cores.
        alone = self._running == [job]
        sharing = sum(other.host is place.host for other in job.places) if alone else len(place.host.ranks)
        threads = max(1, min(len(place.host.cpus) // sharing, len(self.cluster.seats[place.rank].cpus)))
        env = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in place.gpus), "LOCAL_RANK": str(place.local_rank)}
        if all(other.host is place.host for other in job.places):
            # On one host, the ranks need no listener that the network can reach.
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                env[name] = job.task.env.get(name, os.environ.get(name, "lo"))
        return {
            "env": env,
            "threads": threads,
            "device": job.task.device,
            "shared_gpu": place.shared_gpu,
            "timeout": job.task.timeout,
        }
