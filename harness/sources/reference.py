"""A case's reference model: where it is, what it is like, and the steps that run on it."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from harness import registry
from harness.case.case import Case
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.cluster.task import Task
from harness.core.failures import Failure, FailureKind, NotMeasured, StepFailed
from harness.core.finding import SkipCause
from harness.core.parallel import Parallel
from harness.core.roundings import Rounding
from harness.core.shape import Shape
from harness.core.step import VALUE, Job, ReferenceFiles, read
from harness.golden.declared import OTHER_MODALITIES, QUANTIZATION_KEYS
from harness.install.environment import Environment
from harness.reference import seeded_tokens
from harness.reference.checkpoint_files import weight_files
from harness.reference.fetch import Fetch, fetch
from harness.reference.miniature import with_every_part
from harness.reference.step_values import Seeding
from harness.reference.steps import check_quantizer, cut_reference, describe, find_unread_keys, seed
from harness.sources.environments import WITHOUT_TORCH, base_environment, with_torch
from harness.sources.steps import Steps
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import digest, read_json, read_table
from harness.weights.schemes import known_scheme

T = TypeVar("T")

ALWAYS_STREAM = "HARNESS_STREAM"  # a variable that has even a small model streamed

_TOKEN_KEY = re.compile("_token_id$|_ids$|suppress_tokens$")
_NOT_HERE = "it needs the reference's weights, which are not on this machine"


class Unavailable(HarnessError):
    """The hub does not give the model."""


class Reference:
    def __init__(self, case: Case, pool: Pool, settings: Settings, *, miniature: bool) -> None:
        self.case, self.miniature = case, miniature
        kinds = {*settings.parallel, *(kind for variant in case.variants.values() for kind in variant.kinds)}
        self.is_deep = miniature and Parallel.PIPELINE in kinds
        self.seeded = miniature or not case.reference.model
        self.revision: str | None = None
        self.fingerprint: dict[str, str] = {}  # lacks what could not be seen from here
        self.pool, self.settings, self.steps = pool, settings, Steps(pool)
        self.path: Path | None = None  # once its config and tokenizer are here
        self.assembled = False  # from several sources, so that `path` is all that names it
        self.base: str | None = None  # the folder of the model that it is an adapter of
        # Each run on rounded weights that was asked for, as `Recorded.rounded` takes it. `harness record` keeps some.
        self.roundings: list[tuple[Rounding, Environment | None, bool]] = []
        self._seeding: Task[None] | None = None

    @property
    def label(self) -> str:
        return f"{self.case.title} (miniature)" if self.miniature else self.case.title

    @property
    def is_here(self) -> bool:
        """Whether its weights need no download, and no seeding. Locate it first."""
        return self.steps.entry(self._seeding).exists() if self._seeding else "weights" in self.fingerprint

    @property
    def _recipe(self) -> int:
        return 1 if self.miniature else self.case.reference.recipe

    async def locate(self) -> None:
        """Takes as much of the fingerprint as can be had without downloading weights."""
        if not self.seeded:
            await self._fetch(weights=False)
            return
        config, given = await self.config(), self.case.reference
        config = with_every_part(config) if self.miniature else config
        # A start token that the case gives, where seeding would have chosen another.
        start = seeded_tokens.own_start(given.architecture) if given.architecture and not self.miniature else None
        recipe = [config, self.miniature, given.seed, self._recipe, *([] if start is None else [start])]
        recipe += ["deep"] if self.is_deep else []
        self.fingerprint = {"architecture": digest(recipe)}
        seeding = Seeding(
            config=config,
            miniature=self.miniature,
            is_deep=self.is_deep,
            seed=given.seed,
            recipe=self._recipe,
            start=start,
        )
        self._seeding = self.task(seed(seeding), "seeding")

    async def config(self) -> dict[str, Any]:
        """The full-size model's."""
        given = self.case.reference
        if given.architecture and (self.seeded or not self.path):
            return given.architecture
        if self.case.local and (file := Path(given.model or "", "config.json")).is_file() and not self.path:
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
        return await self.run(describe(config, code), "describing")

    async def folder(self) -> Path:
        """The model with its weights, downloaded or seeded if need be."""
        if self.seeded:
            await self.locate()
            assert self._seeding
            return await self.folder_of(self._seeding) / "model"
        if "weights" not in self.fingerprint or self.case.local:
            await self._check_quantizer()
        if "weights" not in self.fingerprint:
            await self._fetch(weights=True)
        assert self.path
        return self.path

    async def small_files(self) -> Path | None:
        """The folder with its config and tokenizer, if that is at hand. Nothing is downloaded for this."""
        if not self.seeded:
            return self.path
        with contextlib.suppress(HarnessError):
            return await self.folder() if base_environment().versions.get("transformers") else None
        return None

    async def architecture_notes(self) -> list[str]:
        """Values of `[reference.architecture]` that a seeded model does not have. A mistyped key is an error."""
        typed = self.case.reference.architecture
        if not typed or not self.seeded:
            return []
        unread = await self.run(find_unread_keys(typed), "describing")
        notes = [f"{typed['model_type']} does not read `{key}`, so it changes nothing." for key in unread]
        seeded = read_json(await self.folder() / "config.json")
        for key in () if self.miniature else (key for key in typed if _TOKEN_KEY.search(key)):
            if typed[key] != seeded.get(key):
                instead = f"has {seeded[key]}" if key in seeded else "leaves it out"
                notes.append(f"`{key} = {typed[key]}` cannot be kept: the seeded model {instead}.")
        return [f"{self.case.name}: {note}" for note in notes]

    def task(
        self, job: Job[T], doing: str, environment: Environment | None = None, *, takes_torch: bool = True
    ) -> Task[T]:
        return Task(
            job=job,
            label=self.label,
            doing=doing,
            remote_code=self.case.reference.trust_remote_code,
            environment=environment or base_environment(),
            preload=with_torch() if takes_torch else WITHOUT_TORCH,
            import_paths=self.case.import_paths,
            timeout=self.settings.timeout,
        )

    async def files(self, device: str = "cpu") -> ReferenceFiles:
        """The model as a worker on that device is to load it."""
        folder, shape, cluster = await self.folder(), await self.shape(), self.pool.cluster
        room = min(gpu.memory for gpu in cluster.gpus) if device == "cuda" else cluster.least_memory
        streamed = shape.streams(room) or bool(shape.streamable and os.getenv(ALWAYS_STREAM))
        is_lazy = device == "cpu" and shape.is_large and shape.task == "decoder" and self._is_plain(folder)
        return ReferenceFiles(str(folder), streamed, loads_lazily=is_lazy)

    def _is_plain(self, folder: Path) -> bool:
        """Whether it is a text model whose tensors transformers' own code takes as they are stored."""
        config, is_mapped = (
            read_json(folder / "config.json"),
            {x.suffix for x in weight_files(folder)} == {".safetensors"},
        )
        may_change_its_weights = config.get("model_type") == "rwkv" or self.case.reference.trust_remote_code
        return (
            is_mapped
            and not may_change_its_weights
            and config.keys().isdisjoint((*QUANTIZATION_KEYS, *OTHER_MODALITIES))
        )

    async def with_weights(self, task: Task[T], device: str = "cpu") -> Task[T]:
        """The task, for a step that loads the model. Its arguments have to identify the model, as a golden does."""
        files, shape = await self.files(device), await self.shape()
        memory = shape.streaming_bytes if files.streamed or device == "cuda" else shape.kept_bytes
        return replace(task, reference=files, device=device, memory=memory)

    async def run(self, job: Job[T], doing: str, *, takes_torch: bool = True) -> T:
        """The value of a step that does not load the model."""
        value: T = read(await self.folder_of(self.task(job, doing, takes_torch=takes_torch)) / VALUE)
        return value

    async def measure(self, job: Job[T], doing: str, environment: Environment | None = None) -> T:
        """The value of a step that loads the model. Raises `NotMeasured`."""
        value: T = read(await self.measured(self.task(job, doing, environment)) / VALUE)
        return value

    async def measured(self, task: Task[Any], device: str = "cpu", *, takes_weights: bool = True) -> Path:
        """The folder of a step that reads the model, which is not fetched for a cached one. Raises `NotMeasured`."""
        if cache.has(path := self.steps.entry(task)):
            return path
        try:
            if takes_weights:
                task = await self.with_weights(task, device)
            elif folder := await self.small_files():
                task = replace(task, reference=ReferenceFiles(str(folder), streamed=False))
            else:
                raise NotMeasured(_NOT_HERE, SkipCause.MACHINE)
        except HarnessError as error:
            raise NotMeasured(_NOT_HERE, SkipCause.MACHINE) from error
        try:
            return await self.steps.folder(task)
        except StepFailed as error:
            if error.failure.kind is FailureKind.UNSUPPORTED or not takes_weights:
                raise NotMeasured(error.failure.reason, SkipCause.ENGINE) from error
            raise self.error(error.failure, task) from error

    def error(self, failure: Failure, task: Task[Any]) -> HarnessError:
        """Without its reference a case has no cell to give a verdict on, so a failure is an error."""
        start = "" if failure.kind is FailureKind.USER else f"{task.doing} failed for the reference: "
        return HarnessError(f"{self.case.name}: {start}{self.case.worded(failure.reason)}")

    async def folder_of(self, task: Task[Any]) -> Path:
        try:
            return await self.steps.folder(task)
        except StepFailed as error:
            raise self.error(error.failure, task) from error

    async def _fetch(self, *, weights: bool) -> None:
        given, model = self.case.reference, self.case.reference.model or ""

        async def run() -> None:
            if self.case.local and (owner := registry.owner_of(folder := Path(model))) and not _has_checkpoint(folder):
                raise HarnessError(f"{model} is a {owner.title} folder. The reference is the Hugging Face model.")
            asked = Fetch(
                model=model,
                local=self.case.local,
                revision=self.revision or given.revision,
                weights=weights,
                digests=str(cache.folder(cache.Kind.DIGESTS)),
                assembled=str(
                    cache.entry(cache.Kind.ASSEMBLED, digest([cache.own_version(), base_environment().identity]))
                ),
                tokenizer=given.tokenizer,
            )
            try:
                (found,) = await self.steps.run_uncached(task := self.task(fetch(asked), "fetching", takes_torch=False))
            except StepFailed as error:
                if error.failure.kind is FailureKind.UNSUPPORTED:
                    raise Unavailable(error.failure.reason) from error
                raise self.error(error.failure, task) from error
            self.path, self.assembled, self.base = Path(found.path), found.assembled, found.base
            if not self.seeded:
                self.revision, self.fingerprint = found.revision, found.fingerprint

        await self.steps.once(("fetch", weights), run)

    async def _check_quantizer(self) -> None:
        """Refuses a quantized checkpoint whose package is not installed, before it is downloaded."""
        await self._fetch(weights=False)
        if scheme := known_scheme(config := await self.config()):
            scheme.check_installed()
        elif quantization := config.get("quantization_config"):
            await self.folder_of(replace(self.task(check_quantizer(quantization), "describing"), is_lasting=False))


class FirstLayers(Reference):
    """The same checkpoint, under a config with fewer layers. The whole one has to be fetched first."""

    def __init__(self, whole: Reference, layers: int) -> None:
        super().__init__(whole.case, whole.pool, whole.settings, miniature=whole.miniature)
        self._whole, self._layers, self.steps, self.path = whole, layers, whole.steps, whole.path
        self.fingerprint, self.base = whole.fingerprint | {"layers": str(layers)}, whole.base

    @property
    def label(self) -> str:
        return f"{super().label} (first {self._layers} layers)"

    async def shape(self) -> Shape:
        return (await self._whole.shape()).cut_down(self._layers)

    async def folder(self) -> Path:
        job = cut_reference((await self._whole.folder()).resolve(), self.fingerprint, self._layers)
        return await self.folder_of(self.task(job, "cutting", takes_torch=False)) / "model"


def _has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*"))
