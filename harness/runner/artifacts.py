"""What an artifact's own weights make of a golden: the weights link, and what the graph link is to expect."""

import asyncio
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from harness import cache, registry
from harness.case.schema import Variant
from harness.cluster.pool import Pool
from harness.compare.weights import WeightsLink, compare_weights, is_uniform
from harness.errors import HarnessError
from harness.files import digest
from harness.jobs import Rounding, RunRounded
from harness.messages import FailureKind
from harness.protocol import Loaded
from harness.runner.prepare import Prepared
from harness.trace import store
from harness.trace.golden import Beam, Golden
from harness.trace.noise import Noise, fold, measure_noise, stored_only
from harness.trace.sketch import Floats

_THIS_ARTIFACT = "this artifact"


@dataclass(frozen=True)
class Inspection:
    non_finite: dict[str, int] = field(default_factory=dict)
    weights: WeightsLink | None = None
    mixed: bool = False
    readable: bool = False  # whether a golden with weights could judge them


@dataclass(frozen=True)
class Expectation:
    golden: Golden
    rounding: Rounding | None = None  # what gives the reference the artifact's weights, where they are rounded
    notes: tuple[str, ...] = ()
    unmeasured: str = ""  # why the golden's budget is wider than this artifact may have


@dataclass(frozen=True)
class RoundedRun:
    differences: list[Floats]  # from the golden's sketches, by entry
    noise: Noise
    beams: list[Beam]


class Artifacts:
    def __init__(self, prepared: Prepared, pool: Pool) -> None:
        self._prepared, self._reference, self._pool = prepared, prepared.reference, pool

    async def inspect(self, variant: Variant, path: Path, golden: Golden) -> Inspection:
        """Reads the files once for all their cells, in a thread, so that the first cell need not wait."""
        # A user's backend may serve an engine's artifact too.
        if not (variant.path or variant.converts) or not (engine := registry.owner_of(path)):
            return Inspection()

        def read() -> Inspection:
            non_finite, tensors = engine.non_finite(path), engine.stored_tensors(path, variant)
            link = compare_weights(tensors, golden.weights) if tensors and golden.weights and not non_finite else None
            return Inspection(non_finite, link, engine.is_mixed(path), readable=bool(tensors))

        try:
            return await self._reference.once(f"inspect {path}", lambda: asyncio.to_thread(read))
        except HarnessError:
            if engine is variant.engine:
                raise
            return Inspection()  # it only has a file of the same name

    async def expect(self, golden: Golden, variant: Variant, loaded: Loaded, found: Inspection) -> Expectation:
        if not variant.engine.package and (own := await self._own_precisions(golden, variant, loaded)):
            return own
        rounded = [dtype for dtype in loaded.stored if dtype != "float32"]
        if found.weights and (recipe := found.weights.recipe) is not None and rounded:
            return await self._by_recipe(golden, recipe, rounded, loaded, found)
        notes, unmeasured = [], ""
        if found.weights and rounded and loaded.computed == "float32":
            golden = replace(golden, entries=[replace(entry, shifts={}) for entry in golden.entries])
            notes.append("This artifact's rounding cannot be redone on the reference, so its graph has a wide budget.")
        if found.readable and rounded and not golden.weights:
            notes.append(
                "This golden has no record of the weights. Recording it again would check each stored tensor, "
                "and hold the graph to float32's budget."
            )
        if found.mixed and loaded.computed == "float32":
            unmeasured = "only some weights are rounded, and this golden cannot tell which"
        return Expectation(golden, notes=tuple(notes), unmeasured=unmeasured)

    async def run_rounded(self, golden: Golden, rounding: Rounding) -> RoundedRun | None:
        """On first need. None without the reference, or without that precision."""
        name = digest([self._prepared.golden_digest, asdict(rounding)])
        # A backend's own code may change between runs.
        known = (self._pool.folder if rounding.precision else cache.root() / "rounded") / name

        async def measure() -> bool:
            try:
                source, memory = await self._reference.folder(), (await self._reference.shape()).recording_bytes
            except HarnessError:
                return False
            job = RunRounded(path=str(source), golden=str(self._prepared.golden_file.path), rounding=rounding)
            paths = (str(self._reference.case.folder), str(Path.cwd()))
            task = replace(self._reference.task(job, "measuring noise"), memory=memory, import_paths=paths)
            async with self._pool.run(task) as outcome:
                if outcome.failure and outcome.failure.kind is FailureKind.UNSUPPORTED:
                    return False
                self._reference.value_of(outcome, "round")
                cache.publish(outcome.folder / "0" / "rounded.safetensors", known)
            return True

        if not cache.has(known) and not await self._reference.once(str(known), measure):
            return None
        beams, arrays = store.load(known, version=1)
        if not np.isfinite(arrays["differences"]).all():
            return None
        differences = np.split(arrays["differences"], np.cumsum([len(entry.target) for entry in golden.entries])[:-1])
        noise = measure_noise(differences, [entry.group for entry in golden.entries], arrays["overturned"].tolist())
        return RoundedRun(differences, noise, [Beam(**beam) for beam in beams])

    async def _by_recipe(
        self, golden: Golden, recipe: dict[str, str], rounded: list[str], loaded: Loaded, found: Inspection
    ) -> Expectation:
        rounding = Rounding(recipe={name: storage for name, storage in recipe.items() if storage != "float32"})
        if loaded.computed != "float32" or not rounding.recipe:
            return Expectation(golden)
        for dtype in rounded:
            if dtype in golden.rounded_beams and is_uniform(recipe, golden.weights, dtype):
                return Expectation(replace(golden, rounded_as=dtype), rounding)
        if run := await self.run_rounded(golden, rounding):
            return Expectation(_with_rounded_weights(golden, run, rounded), rounding)
        if found.mixed:
            return Expectation(golden, unmeasured="only some weights are rounded, and their noise takes the reference")
        return Expectation(golden, notes=("With the reference here, the graph would be held to float32's budget.",))

    async def _own_precisions(self, golden: Golden, variant: Variant, loaded: Loaded) -> Expectation | None:
        stored = [name for name in loaded.stored if name != "float32" and stored_only(name) not in golden.noise]
        if len(stored) > 1 or (not stored and loaded.computed in golden.noise):
            return None
        rounding = Rounding(backend=variant.backend, precision=stored[0]) if stored else None
        if rounding and (run := await self.run_rounded(golden, rounding)):
            golden = _with_rounded_weights(golden, run, stored)
        computing = Rounding(backend=variant.backend, precision=loaded.computed, inputs_too=True)
        if loaded.computed not in golden.noise and (run := await self.run_rounded(golden, computing)):
            golden = replace(golden, noise=golden.noise | {loaded.computed: run.noise})
        return Expectation(golden, rounding if golden.rounded_as and loaded.computed == "float32" else None)


def _with_rounded_weights(golden: Golden, run: RoundedRun, dtypes: list[str]) -> Golden:
    """The run has the noise of all the artifact's types together, so the first stands for them."""
    noise = {stored_only(dtype): run.noise.scaled(0 if index else 1) for index, dtype in enumerate(dtypes)}
    pairs = zip(golden.entries, run.differences, strict=True)
    return replace(
        golden,
        entries=[replace(entry, shifts={_THIS_ARTIFACT: fold(difference)}) for entry, difference in pairs],
        noise=golden.noise | noise,
        rounded_beams={_THIS_ARTIFACT: run.beams},
        rounded_as=_THIS_ARTIFACT,
    )
