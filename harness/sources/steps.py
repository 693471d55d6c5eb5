"""Runs steps in workers. A result is cached by the step's name and arguments, its environment and our own code."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from pathlib import Path
from typing import Any, TypeVar

from harness.cluster.pool import Pool
from harness.cluster.task import Task
from harness.core.failures import StepFailed
from harness.core.step import VALUE, read
from harness.support import cache

T = TypeVar("T")


class Steps:
    """Each method raises `StepFailed` where the worker fails."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._begun: dict[Hashable, asyncio.Future[Any]] = {}

    def entry(self, task: Task[Any]) -> Path:
        """The folder in which the task's result is, or would be."""
        path = cache.step_entry(task.job.name, task.job.key(), task.environment.identity, task.remote_code)
        return path if task.is_lasting else self.pool.folder / path.name

    async def folder(self, task: Task[Any]) -> Path:
        """The folder with the step's files and its value. The step runs only if that is not cached."""

        async def run() -> None:
            async with self.pool.run(task) as outcome:
                if outcome.failure:
                    raise StepFailed(outcome.failure)
                task.environment.confirm(outcome.versions)
                cache.publish(outcome.output(), path)

        if not cache.has(path := self.entry(task)):
            await self.once(path, run)
        return path

    async def run(self, task: Task[T]) -> T:
        value: T = read(await self.folder(task) / VALUE)
        return value

    async def run_uncached(self, task: Task[T]) -> list[T]:
        """Each rank's value, for a step whose result depends on more than its arguments."""
        async with self.pool.run(task) as outcome:
            if outcome.failure:
                raise StepFailed(outcome.failure)
            return outcome.values()

    async def once(self, key: Hashable, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs `start` for the first caller with this key. Later callers get the same result."""
        if key not in self._begun:
            self._begun[key] = asyncio.ensure_future(start())
        result: T = await self._begun[key]
        return result
