"""Runs the reference with a rounding that its golden does not have."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from harness.artifact import open_address
from harness.probes.client import client_for
from harness.protocol import Unsupported
from harness.reference import rounding
from harness.reference.model import load_reference
from harness.reference.recording.text import search_again
from harness.reference.weights import ModelWeights, reading_from
from harness.trace import store
from harness.trace.golden import load_golden, load_routes
from harness.trace.routes import Routing
from harness.weights.by_name import NamedPairs, NamedSource
from harness.weights.by_value import PairedSource
from harness.wire.jobs import Address, AsArtifact, BackendsPrecision, BuiltInNoise, ByRecipe, Rounding, RunRounded
from harness.wire.messages import Context
from harness.worker import backends


def run(context: Context, job: RunRounded) -> None:
    golden, asked = load_golden(Path(job.golden)), job.rounding
    dtype = rounding.loaded_dtype(asked.name) if isinstance(asked, BuiltInNoise) else "float32"
    reference = load_reference(job.path, golden.facts, context, dtype, streamed=job.streamed)
    client = client_for(reference, golden, lambda: context.progress(""))
    # Rounded weights are another model, with routes of its own. Rounded activations are noise on those routes.
    routing = Routing(load_routes(Path(asked.routes)) if asked.routes else golden.routes, follows=asked.computing)
    with applied(asked, reference.model), client.routed_by(routing if golden.routes else None):
        part = 0.7 if job.searches else 1
        differences, overturned = client.differences(golden.entries, lambda share: context.share_done(part * share))
        searches = job.searches and all(np.isfinite(each).all() for each in differences)
        beams = search_again(client, golden.beams, golden.entries) if searches else []
    description = {"beams": list(map(asdict, beams))}
    arrays = {"differences": np.concatenate(differences), "overturned": np.array(overturned, float)}
    if routes := routing.routes():
        arrays |= routes.arrays() | {"by_router": routing.moved}
    store.save(context.folder / "rounded.safetensors", version=1, description=description, arrays=arrays)


@contextlib.contextmanager
def applied(asked: Rounding | None, model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        match asked:
            case BuiltInNoise():
                stack.enter_context(rounding.in_built_in_precision(model, asked.name))
            case ByRecipe():
                stack.enter_context(rounding.stored_by_recipe(model, asked.recipe))
            case BackendsPrecision():
                precision = backends.precisions(backends.find(asked.backend))[asked.name]
                stack.enter_context(rounding.in_backends_precision(model, precision, computing=asked.computing))
            case AsArtifact():
                stack.enter_context(reading_from(source := paired(asked.artifact, model), model))
                if asked.computing:
                    kernels = open_address(asked.artifact).kernels(asked.options)
                    stack.enter_context(rounding.with_kernels(model, source, kernels, saturating=asked.saturates))
        yield


def paired(artifact: Address, model: Any) -> PairedSource | NamedPairs:
    if not (weights := open_address(artifact).weights()):
        raise Unsupported("the artifact gives no weights")
    reference = ModelWeights(model).untied_parameters()
    if isinstance(weights, NamedSource):
        return NamedPairs(reference, weights, model.config.get_text_config())
    return PairedSource(reference, weights, model.config)
