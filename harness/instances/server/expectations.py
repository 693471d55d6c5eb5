"""What a server should give, whose answers can only be held to whole sketches of the reference."""

import contextlib
from dataclasses import replace

from harness import registry
from harness.compare.expectation import Expectation, NoExpectation, OnOwnWeights, expect
from harness.core.failures import NotMeasured
from harness.core.roundings import ByRecipe
from harness.golden.golden import Golden
from harness.golden.noise import BLOCKS_4, BLOCKS_8
from harness.golden.routes import ROUTES
from harness.golden.sketch import Sketch
from harness.install.environment import Environment
from harness.instances.expectations import effect_of
from harness.instances.server.answers import ServedPrecision
from harness.reference.step_values import MERGES, RoundedRun
from harness.sources.recorded import Recorded


async def with_own_weights(
    recorded: Recorded, expectation: Expectation, environment: Environment | None = None
) -> Expectation:
    """The expectation whose golden is the reference's output with the artifact's weights, where that can be had."""
    same, golden = expectation.same_weights, expectation.golden
    if not (same and same.rounding and (rounded := await recorded.finite_run(same.rounding))):
        return expectation
    limit = replace(same.limit, golden=_moved(golden, rounded).with_part(ROUTES, expectation.routes))
    return OnOwnWeights(limit, weights=same.rounding, environment=environment)


async def in_a_served_precision(recorded: Recorded, precision: ServedPrecision) -> Expectation | NoExpectation:
    """For a server whose files are not at hand. Each bit less doubles the noise of its weights."""
    golden, parts = recorded.golden, []
    factors = {precision.dtype: 1.0} if precision.dtype != "float32" else {}
    if precision.bits:
        factors |= {BLOCKS_8: 1.0} | ({BLOCKS_4: 2 ** (4 - precision.bits)} if precision.is_coarse else {})
    for name, factor in factors.items():
        if not (effect := await effect_of(recorded, name)):
            return NoExpectation(golden, "the golden has no noise for its precision, and the reference is not here")
        parts.append(effect.noise.scaled(factor))
    return expect(golden, parts[1:], *parts[:1])


async def with_rounded_merges(recorded: Recorded, expectation: Expectation) -> list[Expectation]:
    """The same limit, around each of an adapter's merges in its base's half precision."""
    (check,) = [check for check in registry.checks() if check.part is MERGES]
    with contextlib.suppress(NotMeasured):
        recorded = await recorded.with_part(check)
    return [
        OnOwnWeights(
            replace(expectation.limit, golden=_moved(expectation.golden, x.run)), weights=ByRecipe(recipe=x.recipe)
        )
        for x in recorded.golden.part(MERGES) or ()
        if x.run.differences
    ]


def _moved(golden: Golden, run: RoundedRun) -> Golden:
    """The golden, with the output of the rounded reference in the place of its own."""
    pairs = zip(golden.entries, run.differences, strict=True)
    return replace(golden, entries=[replace(x, sketch=Sketch(x.sketch.values + by, x.sketch.top)) for x, by in pairs])
