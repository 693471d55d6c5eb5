"""What an artifact's own weights make of a golden: the weights link, and what the graph link is to expect."""

import asyncio
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness import registry
from harness.case.schema import Variant
from harness.cluster.task import Environment
from harness.compare.closeness import compare_closeness
from harness.compare.limit import noises_of
from harness.compare.verdict import Finding, Verdict
from harness.engine import Engine
from harness.protocol import Loaded
from harness.runner.prepare import Prepared
from harness.runner.rounded import RoundedRun, RoundedRuns
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import digest, read_json, stamp, write_json
from harness.trace.golden import Golden
from harness.trace.noise import (
    BUILT_IN_NOISES,
    OWN_KERNELS,
    OWN_WEIGHTS,
    WITHOUT_OVERFLOW,
    fold,
    measure_noise,
    stored_only,
)
from harness.weights.judge import WeightsLink, compare_weights, is_uniform
from harness.wire.jobs import Rounding

_THIS_ARTIFACT = "this artifact"


@dataclass(frozen=True)
class Inspection:
    non_finite: dict[str, int] = field(default_factory=dict)
    weights: WeightsLink | None = None
    mixed: bool = False
    readable: bool = False  # whether a golden with weights could judge them
    own: Rounding | None = None  # gives the reference the artifact's weights, where only the artifact has them
    unread: str = ""  # why those could not be set beside the reference's


@dataclass(frozen=True)
class Expectation:
    golden: Golden
    rounding: Rounding | None = None  # what gives the reference the artifact's weights, where they are rounded
    notes: tuple[str, ...] = ()
    unmeasured: str = ""  # why the golden's budget is wider than this artifact may have
    unjudged: str = ""  # why its numbers have nothing to be held to at all


class Artifacts:
    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self._reference, self.rounded = prepared, prepared.reference, RoundedRuns(prepared)

    async def inspect(self, variant: Variant, path: Path, golden: Golden, runtime: Environment) -> Inspection:
        """Reads the files once for all their cells, in a thread, so that other cells are supervised meanwhile."""
        # A user's backend may serve an engine's artifact too.
        if not (variant.path or variant.converts) or not (engine := registry.owner_of(path)):
            return Inspection()
        if engine.weight_reader:
            if engine is variant.engine or (not variant.engine.package and _is_rounded(engine, path)):
                return await self._own_weights(engine, path, golden, runtime)
            return Inspection()

        def read() -> Inspection:
            # A sound artifact is not read again while its files are untouched.
            known = cache.entry(
                "weights", digest([stamp(engine.files(path)), self._prepared.golden_digest, variant.convert])
            )
            if cache.has(known):
                reason, recipe, mixed = read_json(known)
                return Inspection(
                    {}, WeightsLink(Finding("weights", Verdict.PASS, reason), recipe), mixed, readable=True
                )
            non_finite, tensors = engine.non_finite(path), engine.stored_tensors(path, variant)
            link = compare_weights(tensors, golden.weights) if tensors and golden.weights and not non_finite else None
            if link and link.finding.verdict is Verdict.PASS:
                write_json(known, [link.finding.reason, link.recipe, engine.is_mixed(path)])
            return Inspection(non_finite, link, engine.is_mixed(path), readable=bool(tensors))

        try:
            return await self._reference.once(f"inspect {path}", lambda: asyncio.to_thread(read))
        except HarnessError:
            if engine is variant.engine:
                raise
            return Inspection()  # it only has a file of the same name

    async def expect(self, golden: Golden, variant: Variant, loaded: Loaded, found: Inspection) -> Expectation:
        expected = await self._of_weights(golden, variant, loaded, found)
        if expected.unjudged or OWN_WEIGHTS in expected.golden.noise:
            return expected
        missing = [name for name in noises_of(loaded) if name in BUILT_IN_NOISES and name not in expected.golden.noise]
        for name in missing:
            expected = replace(expected, golden=await self._with_noise(expected.golden, name))
        return expected

    async def _with_noise(self, golden: Golden, name: str) -> Golden:
        overflows = golden.facts.overflows_float16 and name in WITHOUT_OVERFLOW
        run = (
            None
            if overflows
            else await self.rounded.get(
                golden, Rounding(noise=name, inputs_too=name == name.removeprefix(stored_only("")))
            )
        )
        if not run and name in WITHOUT_OVERFLOW:
            other, factor = WITHOUT_OVERFLOW[name]
            noise = (await self._with_noise(golden, other)).noise
            return (
                replace(golden, noise=golden.noise | {name: noise[other].scaled(factor)}) if other in noise else golden
            )
        if not run:
            return golden
        if (dtype := name.removeprefix(stored_only(""))) != name:
            pairs = zip(golden.entries, run.differences, strict=True)
            entries = [replace(entry, shifts=entry.shifts | {dtype: fold(moved)}) for entry, moved in pairs]
            golden = replace(golden, entries=entries, rounded_beams=golden.rounded_beams | {dtype: run.beams})
        return replace(golden, noise=golden.noise | {name: run.noise})

    async def _of_weights(self, golden: Golden, variant: Variant, loaded: Loaded, found: Inspection) -> Expectation:
        if not variant.engine.package and (own := await self._own_precisions(golden, variant, loaded)):
            return own
        rounded = [dtype for dtype in loaded.stored if dtype != "float32"]
        if found.own:
            return await self._on_own_weights(golden, variant, loaded, found)
        if found.unread and variant.engine.weight_reader:
            if rounded or loaded.computed != "float32":
                return Expectation(golden, unjudged=found.unread)
            return Expectation(golden, notes=(f"The weights were not checked: {found.unread}.",))
        if found.weights and (recipe := found.weights.recipe) is not None and rounded:
            return await self._by_recipe(golden, recipe, rounded, loaded, found)
        notes, unmeasured = [], ""
        if found.weights and rounded and loaded.computed == "float32":
            for name in set(noises_of(loaded)) & set(BUILT_IN_NOISES) - golden.noise.keys():
                golden = await self._with_noise(golden, name)
            golden = replace(golden, entries=[replace(entry, shifts={}) for entry in golden.entries])
            notes.append("This artifact's rounding cannot be redone on the reference, so its graph has a wide limit.")
        if found.readable and rounded and not golden.weights:
            notes.append(
                "This golden has no record of the weights. Recording it again would check each stored tensor, "
                "and hold the graph to float32's limit."
            )
        if found.mixed and loaded.computed == "float32":
            unmeasured = "only some weights are rounded, and this golden cannot tell which"
        return Expectation(golden, notes=tuple(notes), unmeasured=unmeasured)

    async def _own_weights(self, engine: Engine, path: Path, golden: Golden, runtime: Environment) -> Inspection:
        own = Rounding(reader=engine.weight_reader, artifact=str(path))
        run = await self.rounded.attempt(golden, own, runtime.variables)
        in_floats = await self._reference.once(f"finite {path}", lambda: asyncio.to_thread(engine.non_finite, path))
        if isinstance(run, str):
            return Inspection(in_floats, unread=run)
        # A tensor that is all NaN resembles none of the reference's, and goes by the artifact's name for it.
        non_finite = {tensor.name: tensor.non_finite for tensor in run.tensors if tensor.non_finite} or in_floats
        return Inspection(non_finite, None if non_finite else compare_closeness(run.tensors), own=own)

    async def _on_own_weights(self, golden: Golden, variant: Variant, loaded: Loaded, found: Inspection) -> Expectation:
        sound = found.weights and (found.weights.may_be_equivalent or not found.weights.finding.verdict.is_fault)
        if not found.own or not sound or not (run := await self.rounded.get(golden, found.own)):
            # On weights that are wrong, the artifact would vouch for itself.
            return Expectation(golden, unjudged="the file's weights have to be right first")
        rounded = any(tensor.error for tensor in run.tensors)
        judged = _with_rounded_weights(golden, run, []) if rounded else golden
        noise = {OWN_WEIGHTS: run.noise.scaled(1 if rounded else 0)}
        if loaded.computed != "float32":
            options = variant.load if variant.engine.weight_reader else {}  # a user's backend has options of its own
            computing = await self.rounded.attempt(
                golden, replace(found.own, options=options, saturates=loaded.saturates, inputs_too=True)
            )
            if isinstance(computing, str) or not computing.is_finite:
                why = computing if isinstance(computing, str) else "the reference overflows when it is rounded so"
                return Expectation(golden, unjudged=f"the kernels' noise is not known: {why}")
            added = [both - weights for both, weights in zip(computing.differences, run.differences, strict=True)]
            noise[OWN_KERNELS] = measure_noise(added, [entry.group for entry in golden.entries], [0] * len(added))
        return Expectation(replace(judged, noise=golden.noise | noise), found.own if rounded else None)

    async def _by_recipe(
        self, golden: Golden, recipe: dict[str, str], rounded: list[str], loaded: Loaded, found: Inspection
    ) -> Expectation:
        rounding = Rounding(recipe={name: storage for name, storage in recipe.items() if storage != "float32"})
        if loaded.computed != "float32" or not rounding.recipe:
            return Expectation(golden)
        for dtype in rounded:
            if dtype in golden.rounded_beams and is_uniform(recipe, golden.weights, dtype):
                return Expectation(replace(golden, rounded_as=dtype), rounding)
        if run := await self.rounded.get(golden, rounding):
            return Expectation(_with_rounded_weights(golden, run, rounded), rounding)
        if found.mixed:
            return Expectation(golden, unmeasured="only some weights are rounded, and their noise takes the reference")
        return Expectation(golden, notes=("With the reference here, the graph would be held to float32's limit.",))

    async def _own_precisions(self, golden: Golden, variant: Variant, loaded: Loaded) -> Expectation | None:
        stored = [name for name in loaded.stored if name != "float32" and stored_only(name) not in BUILT_IN_NOISES]
        built_in = loaded.computed in ("float32", *BUILT_IN_NOISES)
        if len(stored) > 1 or (not stored and built_in):
            return None
        rounding = Rounding(backend=variant.backend, precision=stored[0]) if stored else None
        if rounding and (run := await self.rounded.get(golden, rounding)):
            golden = _with_rounded_weights(golden, run, stored)
        computing = Rounding(backend=variant.backend, precision=loaded.computed, inputs_too=True)
        if not built_in and (run := await self.rounded.get(golden, computing)):
            golden = replace(golden, noise=golden.noise | {loaded.computed: run.noise})
        return Expectation(golden, rounding if golden.rounded_as and loaded.computed == "float32" else None)


def _is_rounded(engine: Engine, path: Path) -> bool:
    try:
        return engine.dtypes_for(path, "cpu") != ["float32"]
    except HarnessError:
        return False  # the backend may need no extra, or it may only have a file of that name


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
