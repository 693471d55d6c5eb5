"""Works out a cell's `Expectation`, and measures on the reference whatever noise its golden lacks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from harness import registry
from harness.artifact import Artifact
from harness.compare.expectation import Expectation, NoExpectation, expect, expect_by_types, noises_of
from harness.compare.limit import HALF_STEP
from harness.core.failures import NotMeasured
from harness.core.finding import Link
from harness.core.roundings import AsArtifact, BackendsPrecision, BuiltInNoise, ByRecipe
from harness.golden.golden import Golden, RoundingEffect
from harness.golden.noise import (
    BLOCK_NOISES,
    BUILT_IN_NOISES,
    WITHOUT_OVERFLOW,
    is_stored_only,
    measure_noise,
    stored_only,
)
from harness.protocol import Loaded
from harness.runner.cell_run import CellRun
from harness.sources.recorded import Recorded
from harness.support.messages import Message
from harness.weights.by_checksum import Recipe
from harness.weights.inspection import Inspection
from harness.weights.merges import only_merges

_NO_CHECKSUMS = (
    "This golden has no record of the weights. With the reference here, the graph would be held to float32's limit."
)
_NO_RECIPE = "This artifact's rounding cannot be redone on the reference, so its graph has a wide limit."
_STAND_INS = "Some rounded tensors could not be read, so the graph has a wide limit: that of their rounding."
_WRONG_WEIGHTS = "the file's weights have to be right first"
_NO_REFERENCE = "With the reference here, the graph would be held to float32's limit."

Effects = Mapping[str, RoundingEffect | None]


@dataclass(frozen=True)
class LoadedCell:
    """A cell whose backend has said how it stores and computes."""

    run: CellRun
    loaded: Loaded
    precisions: tuple[str, ...] = ()  # the names of those that the backend brings itself
    searches: bool = False  # with beams
    on_gpu: bool = False

    @property
    def golden(self) -> Golden:
        return self.run.recorded.golden

    @property
    def artifact(self) -> Artifact:
        return self.run.artifact

    @property
    def inspection(self) -> Inspection:
        return self.run.observation(Inspection)

    @property
    def rounded_types(self) -> list[str]:
        return [dtype for dtype in self.loaded.stored if dtype != "float32"]

    @property
    def computes_exactly(self) -> bool:
        return self.loaded.computed == "float32"


async def expectation_of(cell: LoadedCell) -> Expectation | NoExpectation:
    if cell.inspection.was_checked and cell.rounded_types:
        link = Link.GRAPH if cell.computes_exactly else Link.KERNELS
    else:
        link = Link.CONVERSION if cell.computes_exactly else Link.PRECISION
    return replace(await _expectation(cell), link=link)


async def _expectation(cell: LoadedCell) -> Expectation | NoExpectation:
    inspection, stored = cell.inspection, [x for x in cell.rounded_types if stored_only(x) not in BUILT_IN_NOISES]
    if len(stored) < 2 and {*stored, cell.loaded.computed} & set(cell.precisions):
        return await _in_backends_precisions(cell, stored)
    # A checkpoint in a float type needs no run of its own unless it is the reference's, cast.
    is_cast = inspection.may_be_read_back and any(tensor.error for tensor in inspection.tensors)
    if inspection.read_back and (
        is_cast or cell.artifact.has_own_rounding or not cell.artifact.computes_as_the_reference
    ):
        return await _with_weights_read_back(cell, inspection.read_back)
    is_rounded = cell.rounded_types or not cell.computes_exactly
    if inspection.finding and cell.artifact.has_own_rounding and is_rounded:
        return NoExpectation(cell.golden, inspection.finding.reason)
    if inspection.recipe and only_merges(inspection.recipe):
        return await _of_a_half_merge(cell, inspection.recipe)
    if inspection.recipe is not None and cell.rounded_types and cell.computes_exactly:
        return await _by_recipe(cell, inspection.recipe)

    effects, notes = await _effects(cell), []
    if inspection.finding and cell.rounded_types and cell.computes_exactly and not inspection.lacks_checksums:
        effects = {name: effect and RoundingEffect(effect.noise) for name, effect in effects.items()}
        notes.append(_NO_RECIPE)
    if inspection.lacks_checksums and cell.rounded_types:
        notes.append(_NO_CHECKSUMS)
    return _by_types(cell, effects, notes, if_mixed="only some weights are rounded, and this golden cannot tell which")


def _by_types(cell: LoadedCell, effects: Effects, notes: list[str], *, if_mixed: str) -> Expectation | NoExpectation:
    """The noise of a type is that of all weights rounded to it, which is too wide where only some of them are."""
    expectation = expect_by_types(cell.golden, cell.loaded, effects)
    if isinstance(expectation, NoExpectation):
        return expectation
    is_too_wide = cell.computes_exactly and cell.artifact.mixes_types()
    return replace(expectation, notes=tuple(notes), too_wide=if_mixed if is_too_wide else "")


async def _by_recipe(cell: LoadedCell, recipe: Recipe) -> Expectation | NoExpectation:
    golden, rounding = cell.golden, ByRecipe(recipe={name: x for name, x in recipe.items() if x != "float32"})
    if not rounding.recipe:
        return expect_by_types(golden, cell.loaded, await _effects(cell))
    for dtype in cell.rounded_types:
        if dtype in golden.rounded_beams and dtype in cell.inspection.uniform_in:
            effect = golden.effect_of(stored_only(dtype))
            return expect_by_types(golden, cell.loaded, await _effects(cell), effect, rounding)
    if run := await cell.run.recorded.finite_run(rounding):
        return expect(golden, [run.effect.noise], same_weights=run.effect, rounding=rounding)
    why = "only some weights are rounded, and measuring their noise needs the reference's weights"
    return _by_types(cell, await _effects(cell), [_NO_REFERENCE], if_mixed=why)


async def _of_a_half_merge(cell: LoadedCell, recipe: Recipe) -> Expectation | NoExpectation:
    """For an artifact of an adapter that was merged in half precision, which its stored types do not show."""
    stored = {name: x for name, x in recipe.items() if x != "float32"}
    rounding = ByRecipe(recipe=stored if cell.computes_exactly else only_merges(recipe))
    if not (run := await cell.run.recorded.finite_run(rounding)):
        return NoExpectation(cell.golden, "the adapter was merged in half precision, and the reference is not here")
    if cell.computes_exactly:
        return expect(cell.golden, [run.effect.noise], same_weights=run.effect, rounding=rounding)
    by_types = expect_by_types(cell.golden, cell.loaded, await _effects(cell))
    if isinstance(by_types, NoExpectation):
        return by_types
    return replace(by_types, limit=replace(by_types.limit, parts=(*by_types.limit.parts, run.effect.noise)))


async def _with_weights_read_back(cell: LoadedCell, rounding: AsArtifact) -> Expectation | NoExpectation:
    golden, recorded, environment = cell.golden, cell.run.recorded, cell.run.with_engine
    if not cell.inspection.may_be_read_back:
        return NoExpectation(golden, _WRONG_WEIGHTS)
    try:
        run, with_routes = await recorded.rounded(rounding, environment, searches=cell.searches)
    except NotMeasured as error:
        return NoExpectation(golden, error.reason)
    if not run.is_finite:
        return NoExpectation(golden, _WRONG_WEIGHTS)
    stored = [run.effect.noise] if any(tensor.error for tensor in cell.inspection.tensors) else []
    has_stand_ins = cell.inspection.has_stand_ins  # their rounding is then noise, like that of the kernels
    if cell.computes_exactly and not has_stand_ins:
        return expect(golden, stored, same_weights=run.effect, rounding=rounding)

    if cell.artifact.computes_as_the_reference and cell.loaded.computed in HALF_STEP:
        if not (half := await effect_of(cell.run.recorded, cell.loaded.computed)):
            return NoExpectation(golden, f"the golden has no noise for {cell.loaded.computed}")
        return expect(golden, stored, half.noise, same_weights=run.effect, rounding=rounding)
    options = {key: x for key, x in cell.run.load_options.items() if key in cell.artifact.kernel_options}
    computing = replace(rounding, computing=not cell.computes_exactly, options=options, stand_ins=has_stand_ins)
    machine: dict[str, Any] = {"saturates": cell.loaded.saturates, "on_gpu": cell.on_gpu}
    machine = {key: machine[key] for key in cell.artifact.kernels_vary_with}
    computing = replace(computing, computed=cell.loaded.computed, **machine)
    try:
        both, _ = await replace(recorded, files=with_routes).rounded(computing, environment)
    except NotMeasured as error:
        return NoExpectation(golden, Message("the kernels' noise is not known: ", error.reason))
    if not both.is_finite:
        return NoExpectation(golden, "the kernels' noise is not known: the reference overflows when it is rounded so")
    added = [total - weights for total, weights in zip(both.differences, run.differences, strict=True)]
    kernels = measure_noise(added, [entry.group for entry in golden.entries], [0] * len(added))
    kernels = replace(kernels, by_router=both.effect.noise.by_router)
    expectation = expect(golden, stored, kernels, same_weights=run.effect, rounding=rounding)
    return replace(expectation, notes=(_STAND_INS,) if has_stand_ins else ())


async def _in_backends_precisions(cell: LoadedCell, stored: list[str]) -> Expectation | NoExpectation:
    """`stored` has the one type of the backend's own that the weights are stored in, if there is one."""
    effects, backend, computed = (
        dict(await _effects(cell)),
        registry.backend_name(cell.run.driver.variant.engine),
        cell.loaded.computed,
    )
    if computed not in ("float32", *BUILT_IN_NOISES):
        run = await cell.run.recorded.finite_run(BackendsPrecision(backend=backend, name=computed, computing=True))
        effects[computed] = run.effect if run else None
    rounding = BackendsPrecision(backend=backend, name=stored[0]) if stored else None
    if rounding and (run := await cell.run.recorded.finite_run(rounding)):
        effects[stored_only(stored[0])] = run.effect
        return expect_by_types(cell.golden, cell.loaded, effects, run.effect, rounding)
    return expect_by_types(cell.golden, cell.loaded, effects)


async def _effects(cell: LoadedCell) -> Effects:
    computing, storing = noises_of(cell.loaded)
    return {name: await effect_of(cell.run.recorded, name) for name in (computing, *storing)}


async def effect_of(recorded: Recorded, noise: str) -> RoundingEffect | None:
    """The effect of a built-in precision: the golden's, or else one that is measured now."""
    golden = recorded.golden
    if noise in golden.noise or noise not in (*BUILT_IN_NOISES, *BLOCK_NOISES):
        return golden.effect_of(noise)
    overflows = golden.facts.overflows_float16 and noise in WITHOUT_OVERFLOW
    rounding = BuiltInNoise(name=noise, computing=not is_stored_only(noise))
    if not overflows and (run := await recorded.finite_run(rounding)):
        return run.effect
    if noise not in WITHOUT_OVERFLOW:
        return None
    other, factor = WITHOUT_OVERFLOW[noise]
    effect = await effect_of(recorded, other)
    return effect and RoundingEffect(effect.noise.scaled(factor))
