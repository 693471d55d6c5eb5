"""A case's reference model: where it is, what it is like, and what is made from it."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from harness import registry
from harness.case.case import Case
from harness.case.schema import Variant
from harness.cluster.pool import Pool
from harness.cluster.task import Environment, Outcome, Task
from harness.reference import seeded_tokens
from harness.runner.environments import WITHOUT_TORCH, base_environment, with_torch
from harness.runner.options import Settings
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import digest, read_json, write_json
from harness.wire import jobs
from harness.wire.messages import Failure, FailureKind, Job
from harness.wire.shape import Shape

T = TypeVar("T")

# Part of every seeded model's fingerprint. Stored goldens hold for as long as the weights of
# this recipe stay as they are, so a change to them needs a new recipe beside it.
SEED_RECIPE = 1
_SHAPE_FORMAT = 3
_TOKEN_KEY = re.compile("_token_id$|_ids$|suppress_tokens$")


class Unavailable(HarnessError):
    """The hub does not give the model."""


@dataclass(frozen=True)
class Artifact:
    """What a backend loads. A conversion has the versions that made it, or why it failed."""

    path: Path
    versions: dict[str, str] = field(default_factory=dict)
    failure: Failure | None = None


class Reference:
    def __init__(self, case: Case, pool: Pool, settings: Settings, *, miniature: bool) -> None:
        self.case, self.miniature = case, miniature
        self.seeded = miniature or not case.reference.model
        self.revision: str | None = None
        self.fingerprint: dict[str, str] = {}  # lacks what could not be seen from here
        self.pool, self._settings = pool, settings
        self.path: Path | None = None  # once its config and tokenizer are here
        self.assembled = False  # from several sources, so that `path` is all that names it
        self._begun: dict[str, asyncio.Future[Any]] = {}

    @property
    def label(self) -> str:
        return f"{self.case.name} (miniature)" if self.miniature else self.case.name

    @property
    def _own_start(self) -> int | None:
        """A start token that the case gives a seeded model, where seeding would have chosen another."""
        typed = self.case.reference.architecture
        return seeded_tokens.own_start(typed) if typed and not self.miniature else None

    async def locate(self) -> None:
        """Takes as much of the fingerprint as can be had without downloading weights."""
        if self.seeded:
            recipe = [await self.config(), self.miniature, self.case.reference.seed, SEED_RECIPE]
            if self._own_start is not None:
                recipe.append(self._own_start)
            self.fingerprint = {"architecture": digest(recipe)}
        else:
            await self._fetch(weights=False)

    async def config(self) -> dict[str, Any]:
        """The full-size model's."""
        if self.case.reference.architecture and (self.seeded or not self.path):
            return self.case.reference.architecture
        await self._fetch(weights=False)
        assert self.path
        return dict(read_json(self.path / "config.json"))

    async def shape(self) -> Shape:
        config = read_json(await self.folder() / "config.json") if self.miniature else await self.config()
        known = cache.entry(
            "shapes",
            digest([config, self.case.reference.trust_remote_code, base_environment().versions, _SHAPE_FORMAT]),
        )
        code = str(self.path) if self.path and self.case.reference.trust_remote_code and not self.seeded else None
        if not known.exists():
            write_json(known, asdict(await self._describe(jobs.Describe(config=config, path=code))))
        return Shape(**read_json(known))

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

    async def conversion(self, variant: Variant, converter: Environment) -> Artifact:
        source, engine = await self.folder(), variant.engine
        memory = engine.conversion_needs(await self.shape(), variant).host
        versions = {name: converter.versions.get(name, "") for name in (engine.package, "transformers")}
        options = dict(variant.convert)
        files = {key: self.case.folder / str(options[key]) for key in engine.file_options if key in options}
        for key, file in files.items():
            if not file.is_file():
                raise HarnessError(f"{self.case.name}: there is no file {file}, which `convert.{key}` names.")
            options[key] = str(file)
        touched = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files.values()]
        layers = [Path(overlay).name for overlay in converter.overlays]
        path = cache.entry(
            "conversions",
            digest([self.fingerprint, options, touched, versions, converter.python, layers, converter.variables]),
        )

        async def convert() -> Artifact:
            if not cache.has(path):
                task = self.task(
                    jobs.Convert(converter=engine.converter, path=str(source), options=options), "converting"
                )
                async with self.pool.run(replace(task, environment=converter, memory=memory)) as outcome:
                    if outcome.failure:
                        return Artifact(path, versions, outcome.failure)
                    converter.confirm(outcome.versions)
                    cache.publish(outcome.folder / "0" / "model", path)
            return Artifact(path, versions)

        return await self.once(str(path), convert)

    async def architecture_notes(self) -> list[str]:
        """Values of `[reference.architecture]` that a seeded model does not have. A mistyped key is an error."""
        typed = self.case.reference.architecture
        if not typed or not self.seeded:
            return []
        known = cache.entry("shapes", digest(["unread keys", typed, base_environment().versions]))
        if not known.exists():
            write_json(known, await self._describe(jobs.FindUnreadKeys(config=typed)))
        notes = [f"{typed['model_type']} does not read `{key}`, so it changes nothing." for key in read_json(known)]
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
            timeout=self._settings.timeout,
        )

    def value_of(self, outcome: Outcome[T], verb: str) -> T:
        """Without its reference a case has no cell to give a verdict on, so a failure is an error."""
        if not (failure := outcome.failure):
            return outcome.values[0]
        if failure.kind is FailureKind.USER:
            raise HarnessError(f"{self.case.name}: {failure.reason}")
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
                assembled=str(cache.root() / "assembled"),
                tokenizer=reference.tokenizer,
            )
            async with self.pool.run(replace(self.task(job, "fetching"), preload=WITHOUT_TORCH)) as outcome:
                if outcome.failure and outcome.failure.kind is FailureKind.UNSUPPORTED:
                    raise Unavailable(
                        f"{reference.model} is not a folder here, and the hub does not give it. Check the name, "
                        f"the network and HF_TOKEN. ({outcome.failure.reason})"
                    )
                found = self.value_of(outcome, "fetch")
            self.path, self.assembled = Path(found.path), found.assembled
            if not self.seeded:
                self.revision, self.fingerprint = found.revision, found.fingerprint

        await self.once(f"fetch {weights}", fetch)

    async def _check_quantizer(self) -> None:
        """Before the download: a quantized checkpoint may need a package that is not installed."""
        await self._fetch(weights=False)
        if quantization := (await self.config()).get("quantization_config"):
            await self._describe(jobs.CheckQuantizer(config=quantization))

    async def _describe(self, job: Job[T]) -> T:
        async with self.pool.run(self.task(job, "describing")) as outcome:
            return self.value_of(outcome, "describe")

    async def _seed(self) -> Path:
        await self.locate()
        path = cache.entry("seeded", self.fingerprint["architecture"])
        if not cache.has(path):
            config, seed = await self.config(), self.case.reference.seed
            task = self.task(
                jobs.Seed(config=config, miniature=self.miniature, seed=seed, start=self._own_start), "seeding"
            )
            async with self.pool.run(task) as outcome:
                self.value_of(outcome, "seed")
                cache.publish(outcome.folder / "0" / "model", path)
        return path

    async def once(self, key: str, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self._begun:
            self._begun[key] = asyncio.ensure_future(start())
        result: T = await self._begun[key]
        return result


def _has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*"))
