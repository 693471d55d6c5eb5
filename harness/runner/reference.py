"""A case's reference model: where it is, what it is like, and the jobs that run on it."""

import asyncio
import copy
import os
import re
from collections.abc import Callable, Coroutine
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from harness import registry
from harness.case.case import Case
from harness.case.terms import in_flags
from harness.cluster.pool import Pool
from harness.cluster.task import Task
from harness.reference import seeded_tokens
from harness.runner.environments import WITHOUT_TORCH, base_environment, with_torch
from harness.runner.options import Settings
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import digest, read_json, read_table, write_json
from harness.support.spelling import refusal
from harness.trace.declared import Declared
from harness.weights.schemes import known_scheme
from harness.wire import jobs
from harness.wire.messages import Failure, FailureKind, Job
from harness.wire.shape import Shape

T = TypeVar("T")

ALWAYS_STREAM = "HARNESS_STREAM"  # a variable that has even a small model streamed
_TOKEN_KEY = re.compile("_token_id$|_ids$|suppress_tokens$")


class Unavailable(HarnessError):
    """The hub does not give the model."""


class Reference:
    def __init__(self, case: Case, pool: Pool, settings: Settings, *, miniature: bool) -> None:
        self.case, self.miniature = case, miniature
        self.seeded = miniature or not case.reference.model
        self.revision: str | None = None
        self.fingerprint: dict[str, str] = {}  # lacks what could not be seen from here
        self.pool, self.settings = pool, settings
        self.path: Path | None = None  # once its config and tokenizer are here
        self.assembled = False  # from several sources, so that `path` is all that names it
        self.is_merged = False  # from an adapter and its base
        self._begun: dict[str, asyncio.Future[Any]] = {}

    @property
    def label(self) -> str:
        return f"{self.case.title} (miniature)" if self.miniature else self.case.title

    @property
    def _own_start(self) -> int | None:
        """A start token that the case gives a seeded model, where seeding would have chosen another."""
        typed = self.case.reference.architecture
        return seeded_tokens.own_start(typed) if typed and not self.miniature else None

    @property
    def is_here(self) -> bool:
        """Whether its weights need no download, and no seeding. Locate it first."""
        return self._seeded_path.exists() if self.seeded else "weights" in self.fingerprint

    @property
    def _seeded_path(self) -> Path:
        return cache.result("seeded", self.fingerprint, base_environment().identity)

    @property
    def _recipe(self) -> int:
        return 1 if self.miniature else self.case.reference.recipe

    async def locate(self) -> None:
        """Takes as much of the fingerprint as can be had without downloading weights."""
        if self.seeded:
            recipe = [await self.config(), self.miniature, self.case.reference.seed, self._recipe]
            if self._own_start is not None:
                recipe.append(self._own_start)
            self.fingerprint = {"architecture": digest(recipe)}
        else:
            await self._fetch(weights=False)

    async def config(self) -> dict[str, Any]:
        """The full-size model's."""
        if self.case.reference.architecture and (self.seeded or not self.path):
            return self.case.reference.architecture
        if (
            self.case.local
            and (file := Path(self.case.reference.model or "", "config.json")).is_file()
            and not self.path
        ):
            return read_table(file)  # fetching would hash its weights
        await self._fetch(weights=False)
        assert self.path
        return read_table(self.path / "config.json")

    async def shape(self) -> Shape:
        config = read_json(await self.folder() / "config.json") if self.miniature else await self.config()
        if self.seeded and not self.miniature:
            config = config | {"dtype": "bfloat16" if self._recipe == 2 else "float32", "quantization_config": None}
        folder = self.path or (self.case.reference.model if self.case.local else None)
        code = str(folder) if folder and self.case.reference.trust_remote_code and not self.seeded else None
        return Shape(**await self._described(jobs.Describe(config=config, path=code)))

    async def declared(self, folder: Path) -> Declared:
        """It is empty where transformers is not here to read the folder."""
        task = self.task(jobs.ReadDeclared(path=str(folder)), "describing")
        path = cache.result("declared", self.fingerprint, task.environment.identity)
        if not task.environment.versions.get("transformers") or await self.cached(path, task):
            return Declared()
        return Declared(**read_json(path))

    async def folder(self) -> Path:
        """The model with its weights, downloaded or seeded if need be."""
        if self.seeded:
            return await self.once("seed", self._seed)
        if "weights" not in self.fingerprint or self.case.local:
            await self.once("quantizer", self._check_quantizer)
        if "weights" not in self.fingerprint:
            await self._fetch(weights=True)
        assert self.path
        return self.path

    async def architecture_notes(self) -> list[str]:
        """Values of `[reference.architecture]` that a seeded model does not have. A mistyped key is an error."""
        typed = self.case.reference.architecture
        if not typed or not self.seeded:
            return []
        unread = await self._described(jobs.FindUnreadKeys(config=typed))
        notes = [f"{typed['model_type']} does not read `{key}`, so it changes nothing." for key in unread]
        seeded = read_json(await self.folder() / "config.json")
        for key in () if self.miniature else (key for key in typed if _TOKEN_KEY.search(key)):
            if typed[key] != seeded.get(key):
                instead = f"has {seeded[key]}" if key in seeded else "leaves it out"
                notes.append(f"`{key} = {typed[key]}` cannot be kept: the seeded model {instead}.")
        return [f"{self.case.name}: {note}" for note in notes]

    def task(self, job: Job[T], doing: str) -> Task[T]:
        return Task(
            job=replace(job, remote_code=self.case.reference.trust_remote_code),
            label=f"{self.label}: {doing}",
            environment=base_environment(),
            preload=with_torch(),
            timeout=self.settings.timeout,
        )

    async def streams(self, device: str) -> bool:
        shape, cluster = await self.shape(), self.pool.cluster
        room = min(gpu.memory for gpu in cluster.gpus) if device == "cuda" else cluster.least_memory
        return shape.streams(room) or (shape.streamable and bool(os.environ.get(ALWAYS_STREAM)))

    async def task_on_weights(self, job: Job[T], doing: str, device: str = "cpu") -> Task[T]:
        """The task for a job that loads the model."""
        shape, streamed = await self.shape(), await self.streams(device)
        memory = shape.streaming_bytes if streamed or device == "cuda" else shape.kept_bytes
        return replace(self.task(replace(job, streamed=streamed), doing), device=device, memory=memory)

    def for_case(self, case: Case) -> "Reference":
        """The same model under other inputs. The two share all that either has begun."""
        other = copy.copy(self)
        other.case = case
        return other

    async def cached(self, path: Path, task: Task[Any], file: str = "") -> Failure | None:
        """Runs the task unless `path` exists, and keeps there a file that it wrote, or else its value as JSON."""

        async def run() -> Failure | None:
            async with self.pool.run(task) as outcome:
                if outcome.failure:
                    return outcome.failure
                task.environment.confirm(outcome.versions)
                if file:
                    cache.publish(outcome.folder / "0" / file, path)
                else:
                    value = outcome.values[0]
                    write_json(path, asdict(value) if is_dataclass(value) and not isinstance(value, type) else value)
            return None

        return None if cache.has(path) else await self.once(str(path), run)

    def raise_for(self, failure: Failure | None, verb: str) -> None:
        """Without its reference a case has no cell to give a verdict on, so a failure is an error."""
        if failure and failure.kind is FailureKind.USER:
            raise HarnessError(
                f"{self.case.name}: {in_flags(failure.reason) if self.case.is_from_flags else failure.reason}"
            )
        if failure:
            raise HarnessError(f"{self.case.name}: could not {verb} the reference: {failure.reason}")

    async def _fetch(self, *, weights: bool) -> None:
        reference, model = self.case.reference, self.case.reference.model or ""

        async def fetch() -> None:
            if self.case.local and (owner := registry.owner_of(folder := Path(model))) and not _has_checkpoint(folder):
                raise HarnessError(f"{model} is a {owner.title} folder. The reference is the Hugging Face model.")
            job = jobs.Fetch(
                model=model,
                local=self.case.local,
                revision=self.revision or reference.revision,
                weights=weights,
                digests=str(cache.root() / "digests"),
                assembled=str(cache.result("assembled", base_environment().identity)),
                tokenizer=reference.tokenizer,
            )
            async with self.pool.run(replace(self.task(job, "fetching"), preload=WITHOUT_TORCH)) as outcome:
                if outcome.failure and outcome.failure.kind is FailureKind.UNSUPPORTED:
                    raise Unavailable(refusal(model, outcome.failure.reason))
                self.raise_for(outcome.failure, "fetch")
                found = outcome.values[0]
            self.path, self.assembled, self.is_merged = Path(found.path), found.assembled, found.is_merged
            if not self.seeded:
                self.revision, self.fingerprint = found.revision, found.fingerprint

        await self.once(f"fetch {weights}", fetch)

    async def _check_quantizer(self) -> None:
        """Refuses a quantized checkpoint whose package is not installed, before it is downloaded."""
        await self._fetch(weights=False)
        if scheme := known_scheme(config := await self.config()):
            scheme.check_installed()
        elif quantization := config.get("quantization_config"):
            async with self.pool.run(self.task(jobs.CheckQuantizer(config=quantization), "describing")) as outcome:
                self.raise_for(outcome.failure, "describe")

    async def _described(self, job: Job[Any]) -> Any:
        task = self.task(job, "describing")
        path = cache.result("shapes", job.module, asdict(task.job), task.environment.identity)
        self.raise_for(await self.cached(path, task), "describe")
        return read_json(path)

    async def _seed(self) -> Path:
        await self.locate()
        config, seed = await self.config(), self.case.reference.seed
        job = jobs.Seed(config=config, miniature=self.miniature, seed=seed, recipe=self._recipe, start=self._own_start)
        task = self.task(job, "seeding")
        self.raise_for(await self.cached(self._seeded_path, task, "model"), "seed")
        return self._seeded_path

    async def once(self, key: str, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs `start` for the first caller with this key. Later callers get the same result."""
        if key not in self._begun:
            self._begun[key] = asyncio.ensure_future(start())
        result: T = await self._begun[key]
        return result


def _has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*"))
