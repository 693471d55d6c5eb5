"""Runs the reference with a rounding that its golden does not have."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.artifact import open_address
from harness.backends import lookup
from harness.backends.client import BackendClient, client_for
from harness.core.roundings import Address, AsArtifact, BackendsPrecision, BuiltInNoise, ByRecipe, Planted, Rounding
from harness.core.step import Context
from harness.golden.golden import Entry, Golden, RoundingEffect
from harness.golden.noise import fold, measure_noise, position_errors, rms
from harness.golden.parts import save_parts
from harness.golden.routes import ROUTES, Routing
from harness.golden.sketch import Floats
from harness.images.prompts import VISION
from harness.protocol import Unsupported
from harness.reference import rounding
from harness.reference.activations import float32_jitter
from harness.reference.batch_norms import fold_batch_norms
from harness.reference.beams import search_again
from harness.reference.model import load_reference
from harness.reference.planting import planted
from harness.reference.step_values import PARTS_FILE, RoundedRun
from harness.reference.streamed import keep_in_memory
from harness.reference.weights import ModelWeights, all_modules, reading_from, text_modules, tower_modules
from harness.weights.by_name import NamedPairs, NamedSource
from harness.weights.by_value import PairedSource
from harness.weights.smoothed_folders import paired_with_smoothing

_STANDS_OUT = 15  # times the median position's error. SmolVLM in Q8_0 reaches 20 and 45 on two inputs.
_STANDS_OUT_BETWEEN_RUNS = 8  # SmolVLM's least sure input reaches 6 to 19, and its others mostly under 3
_DRAWS = 8
_MOST_REDRAWN = 4


def dtype_for(asked: Rounding) -> str:
    """What the reference has to be loaded in."""
    return rounding.loaded_dtype(asked.name) if isinstance(asked, BuiltInNoise) else "float32"


def run_with(context: Context, golden: Golden, asked: Rounding, *, searches: bool) -> RoundedRun:
    assert context.reference
    reference = load_reference(context, golden.facts, dtype_for(asked), lazily=isinstance(asked, AsArtifact))
    client, has_room = client_for(reference, golden, context.progress), not context.reference.streamed
    run = measure(client, golden, asked, context.share_done, searches=searches, keeps=has_room)
    routes = run.effect.routes
    save_parts({ROUTES.name: ROUTES.pack(routes)} if routes else {}, context.output / PARTS_FILE)
    return run


def measure(
    client: BackendClient,
    golden: Golden,
    asked: Rounding,
    share_done: Callable[[float], None],
    *,
    searches: bool,
    keeps: bool = False,
) -> RoundedRun:
    """Runs the client's model with that rounding. It may leave the model's weights rounded."""
    # Rounded weights are another model, with routes of its own. Rounded activations are noise on those routes.
    routing = Routing(golden.routes, follows=asked.computing)
    with applied(asked, client.backend.model, keeps=keeps), client.routed_by(routing if golden.routes else None):
        part = 0.7 if searches else 1
        differences, overturned = client.differences(golden.entries, lambda share: share_done(part * share))
        if isinstance(asked, AsArtifact) and asked.computing:
            differences = _with_the_worst_draws(client, golden.entries, differences)
        searches = searches and all(np.isfinite(each).all() for each in differences)
        beams = search_again(client, golden.beams, golden.entries) if searches else []
    with np.errstate(all="ignore"):
        noise = measure_noise(differences, [entry.group for entry in golden.entries], overturned)
        shifts = {entry.name: fold(moved) for entry, moved in zip(golden.entries, differences, strict=True)}
    if routes := routing.routes():
        noise = replace(noise, by_router=routing.moved)
    return RoundedRun(differences, RoundingEffect(noise, shifts, beams, routes))


def _with_the_worst_draws(client: BackendClient, entries: Sequence[Entry], differences: list[Floats]) -> list[Floats]:
    """A model can be so unsure at a few positions that any rounding throws it far, by an amount that is pure chance.

    One run says little of that amount. The short inputs on which it stands out are run again, several times in one
    batch, and the largest error of each counts.
    """
    short = [n for n, entry in enumerate(entries) if entry.group in ("text", "random") and entry.kind == "logits"]
    peaks = {n: peak / _STANDS_OUT for n, peak in _peaks(dict(enumerate(differences))).items()}
    # An input can come through one run by luck. Random tokens are the least sure, so they get a second.
    if random := [n for n in short if entries[n].group == "random"]:
        with float32_jitter(client.backend.model):
            again, _ = client.differences([entries[n] for n in random])
        between_runs = _peaks({n: second - differences[n] for n, second in zip(random, again, strict=True)})
        peaks |= {n: max(peaks[n], peak / _STANDS_OUT_BETWEEN_RUNS) for n, peak in between_runs.items()}
    chaotic = sorted((n for n in short if peaks[n] > 1), key=lambda n: -peaks[n])
    largest = list(differences)
    for number in chaotic[:_MOST_REDRAWN]:
        with float32_jitter(client.backend.model):  # which makes each copy round differently
            draws, _ = client.differences([entries[number]] * _DRAWS)
        largest[number] = max([differences[number], *draws], key=lambda draw: float(rms(position_errors(draw))))
    return largest


def _peaks(differences: Mapping[int, Floats]) -> dict[int, float]:
    """Each input's largest error, as a multiple of the median position's."""
    errors = {number: position_errors(each) for number, each in differences.items()}
    usual = float(np.median(np.concatenate(list(errors.values()))))
    return {number: float(each.max()) / usual if usual else 0 for number, each in errors.items()}


@contextlib.contextmanager
def applied(asked: Rounding | None, model: Any, *, keeps: bool = False) -> Iterator[None]:
    """With `keeps`, a streamed model has room to keep an artifact's weights in memory."""
    with contextlib.ExitStack() as stack:
        match asked:
            case BuiltInNoise():
                stack.enter_context(rounding.in_built_in_precision(model, asked.name))
            case ByRecipe():
                stack.enter_context(rounding.stored_by_recipe(model, asked.recipe))
            case BackendsPrecision():
                precision = lookup.precisions(lookup.find(asked.backend))[asked.name]
                stack.enter_context(rounding.in_backends_precision(model, precision, computing=asked.computing))
            case Planted():
                stack.enter_context(planted(model, asked.fault))
            case AsArtifact():
                source = paired(asked.artifact, model)
                if isinstance(source, PairedSource):
                    source.noisy_stand_ins = asked.stand_ins
                stack.enter_context(reading_from(source, model))
                if keeps and not open_address(asked.artifact).is_read_quickly:
                    keep_in_memory(model)
                if asked.computing:
                    kernels = open_address(asked.artifact).kernels(asked)
                    stack.enter_context(rounding.with_kernels(model, source, kernels, saturating=asked.saturates))
        yield


def paired(artifact: Address, model: Any) -> PairedSource | NamedPairs:
    if not (weights := (opened := open_address(artifact)).weights()):
        raise Unsupported("the artifact gives no weights")
    if opened.is_a_tower:
        return PairedSource(ModelWeights(model, tower_modules).untied_parameters(), weights, model.config.vision_config)
    if weights.folds_batch_norms:
        fold_batch_norms(model)
    is_whole = isinstance(weights, NamedSource) and opened.may_hold(VISION)
    reference = ModelWeights(model, all_modules if is_whole else text_modules).untied_parameters()
    if isinstance(weights, NamedSource):
        return NamedPairs(reference, weights, model.config.get_text_config())
    return paired_with_smoothing(reference, weights, model.config)
