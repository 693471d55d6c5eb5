"""A case's reference model: where it is, what it is like, and what is made from it."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from harness import cache, seeded_tokens
from harness.case.case import Case
from harness.case.schema import Variant
from harness.compare.audit import compare_tokenized
from harness.compare.verdict import FaultKind, Finding, SkipCause, Verdict, skipped
from harness.errors import HarnessError
from harness.files import digest, read_json, write_json
from harness.runner import needs
from harness.runner.pool import Pool
from harness.runner.settings import Settings
from harness.runner.shape import Shape
from harness.runner.task import LIGHT, Environment, Failure, Outcome, Task, base_environment
from harness.trace.golden import Golden

T = TypeVar("T")

# Part of every seeded model's fingerprint. Stored goldens hold for as long as the weights of
# this recipe stay as they are, so a change to them needs a new recipe beside it.
SEED_RECIPE = 1
_SHAPE_FORMAT = 3
_TOKEN_KEY = re.compile("_token_id$|_ids$|suppress_tokens$")


class Unavailable(HarnessError):
    """The hub does not give the model."""


@dataclass(frozen=True)
class Conversion:
    path: Path
    versions: dict[str, str]
    failure: Failure | None = None


class Reference:
    def __init__(self, case: Case, pool: Pool, settings: Settings, *, miniature: bool) -> None:
        self.case, self.miniature = case, miniature
        self.seeded = miniature or not case.reference.model
        self.revision: str | None = None
        self.fingerprint: dict[str, str] = {}  # lacks what could not be seen from here
        self._pool, self._settings = pool, settings
        self._path: Path | None = None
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
        if self.case.reference.architecture and (self.seeded or not self._path):
            return self.case.reference.architecture
        await self._fetch(weights=False)
        assert self._path
        return dict(read_json(self._path / "config.json"))

    async def shape(self) -> Shape:
        config = read_json(await self.folder() / "config.json") if self.miniature else await self.config()
        known = cache.entry(
            "shapes",
            digest([config, self.case.reference.trust_remote_code, base_environment().versions, _SHAPE_FORMAT]),
        )
        code = str(self._path) if self._path and self.case.reference.trust_remote_code and not self.seeded else None
        if not known.exists():
            async with self._pool.run(self.task("describe", "describing", config=config, path=code)) as outcome:
                write_json(known, self.value_of(outcome, "describe"))
        return Shape(**read_json(known))

    async def folder(self) -> Path:
        """The model with its weights, downloaded or seeded if need be."""
        if self.seeded:
            return await self._once("seed", self._seed)
        if "weights" not in self.fingerprint or self.case.local:
            await self._once("quantizer", self._check_quantizer)
        if "weights" not in self.fingerprint:
            await self._fetch(weights=True)
        assert self._path
        return self._path

    async def conversion(self, variant: Variant, converter: Environment) -> Conversion:
        source, memory = await self.folder(), needs.conversion(await self.shape(), variant).host
        versions = {name: converter.versions.get(name, "") for name in ("ctranslate2", "transformers")}
        options = dict(variant.convert)
        files = {key: self.case.folder / str(options[key]) for key in ("vmap", "activation_scales") if key in options}
        for key, file in files.items():
            if not file.is_file():
                raise HarnessError(f"{self.case.name}: there is no file {file}, which `convert.{key}` names.")
            options[key] = str(file)
        touched = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files.values()]
        layers = [Path(overlay).name for overlay in converter.overlays]
        path = cache.entry(
            "conversions", digest([self.fingerprint, options, touched, versions, converter.python, layers])
        )

        async def convert() -> Conversion:
            if not cache.has(path):
                task = self.task("convert", "converting", path=str(source), options=options)
                async with self._pool.run(replace(task, environment=converter, memory=memory)) as outcome:
                    if outcome.failure:
                        return Conversion(path, versions, outcome.failure)
                    converter.confirm(outcome.versions)
                    cache.publish(outcome.folder / "0" / "model", path)
            return Conversion(path, versions)

        return await self._once(str(path), convert)

    async def tokenized(self, golden: Golden, environment: Environment, own: Path | None = None) -> Finding | None:
        """The prompts through a variant's `own` tokenizer, or under another transformers than the golden's.

        None where there is nothing to learn.
        """
        version, case = environment.versions.get("transformers"), self.case
        recorded = golden.provenance.versions.get("transformers")
        layers = [Path(overlay).name for overlay in environment.overlays if "tokenizers" in Path(overlay).name]
        if self.seeded or golden.facts.task == "speech" or (version == recorded and not layers and not own):
            return None
        if not version or not (path := own or self._path):
            return skipped("tokenizer", SkipCause.MACHINE, "it takes transformers, and the reference's tokenizer")
        asked = {"prompts": case.prompts, "source": case.source_language, "target": case.target_language}
        files = (
            [(str(x), x.stat().st_ctime_ns) for x in sorted(own.iterdir())] if own else self.fingerprint["tokenizer"]
        )
        known = cache.entry("tokens", digest([files, asked, version, environment.python, layers]))
        tokenizer = "the variant's own tokenizer" if own else f"transformers {version}"

        async def tokenize() -> Finding:
            if not cache.has(known):
                task = self.task("tokenize", "tokenizing", path=str(path), **asked)
                async with self._pool.run(replace(task, environment=environment)) as outcome:
                    if outcome.failure:
                        reason = f"with {tokenizer}: {outcome.failure.reason.rstrip('.')}"
                        return Finding("tokenizer", Verdict.CRASH, reason, kind=FaultKind.FILES)
                    environment.confirm(outcome.versions)
                    write_json(known, outcome.values[0])
            return compare_tokenized(golden, read_json(known), tokenizer)

        return await self._once(str(known), tokenize)

    async def make(self, kind: str, doing: str, destination: Path, **arguments: Any) -> None:
        """Runs a job on the reference, and keeps its file `output`."""
        task = replace(self.task(kind, doing, **arguments), memory=needs.recording(await self.shape()))
        async with self._pool.run(task) as outcome:
            self.value_of(outcome, "run")
            cache.publish(outcome.folder / "0" / "output", destination)

    async def architecture_notes(self) -> list[str]:
        """Values of `[reference.architecture]` that a seeded model does not have. A mistyped key is an error."""
        typed = self.case.reference.architecture
        if not typed or not self.seeded:
            return []
        known = cache.entry("shapes", digest(["unread keys", typed, base_environment().versions]))
        if not known.exists():
            async with self._pool.run(self.task("unread_keys", "describing", config=typed)) as outcome:
                write_json(known, self.value_of(outcome, "describe"))
        notes = [f"{typed['model_type']} does not read `{key}`, so it changes nothing." for key in read_json(known)]
        seeded = read_json(await self.folder() / "config.json")
        for key in () if self.miniature else (key for key in typed if _TOKEN_KEY.search(key)):
            if typed[key] != seeded.get(key):
                instead = f"has {seeded[key]}" if key in seeded else "leaves it out"
                notes.append(f"`{key} = {typed[key]}` cannot be kept: the seeded model {instead}.")
        return [f"{self.case.name}: {note}" for note in notes]

    def task(self, kind: str, doing: str, /, **arguments: Any) -> Task:
        return Task(
            kind=kind,
            label=f"{self.label}: {doing}",
            arguments=arguments,
            timeout=self._settings.timeout,
            remote_code=self.case.reference.trust_remote_code,
        )

    def value_of(self, outcome: Outcome, verb: str) -> Any:
        """Without its reference a case has no cell to give a verdict on, so a failure is an error."""
        if not (failure := outcome.failure):
            return outcome.values[0]
        if failure.kind == "user":
            raise HarnessError(f"{self.case.name}: {failure.reason}")
        raise HarnessError(f"{self.case.name}: could not {verb} the reference: {failure.reason}")

    async def _fetch(self, *, weights: bool) -> None:
        reference = self.case.reference

        async def fetch() -> None:
            task = self.task(
                "fetch",
                "fetching",
                model=reference.model,
                local=self.case.local,
                revision=self.revision or reference.revision,
                weights=weights,
                digests=str(cache.root() / "digests"),
            )
            async with self._pool.run(replace(task, preload=LIGHT)) as outcome:
                if outcome.failure and outcome.failure.kind == "unsupported":
                    raise Unavailable(
                        f"{reference.model} is not a folder here, and the hub does not give it. Check the name, "
                        f"the network and HF_TOKEN. ({outcome.failure.reason})"
                    )
                found = self.value_of(outcome, "fetch")
            self._path = Path(found["path"])
            if not self.seeded:
                self.revision, self.fingerprint = found["revision"], found["fingerprint"]

        await self._once(f"fetch {weights}", fetch)

    async def _check_quantizer(self) -> None:
        """Before the download: a quantized checkpoint may need a package that is not installed."""
        await self._fetch(weights=False)
        if quantization := (await self.config()).get("quantization_config"):
            async with self._pool.run(self.task("quantizer", "describing", config=quantization)) as outcome:
                self.value_of(outcome, "describe")

    async def _seed(self) -> Path:
        await self.locate()
        path = cache.entry("seeded", self.fingerprint["architecture"])
        if not cache.has(path):
            config, seed = await self.config(), self.case.reference.seed
            task = self.task(
                "seed", "seeding", config=config, miniature=self.miniature, seed=seed, start=self._own_start
            )
            async with self._pool.run(task) as outcome:
                self.value_of(outcome, "seed")
                cache.publish(outcome.folder / "0" / "model", path)
        return path

    async def _once(self, key: str, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self._begun:
            self._begun[key] = asyncio.ensure_future(start())
        result: T = await self._begun[key]
        return result
