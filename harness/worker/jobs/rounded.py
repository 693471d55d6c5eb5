"""Runs the reference with a rounding that its golden does not have."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from harness.probes.client import client_for
from harness.protocol import Unsupported
from harness.reference import rounding
from harness.reference.model import load_reference
from harness.reference.recording.text import search_again
from harness.trace import store
from harness.trace.closeness import Closeness
from harness.trace.golden import load_golden
from harness.weights import pairing as own_weights
from harness.weights.types import OwnStorage
from harness.wire.jobs import Rounding, RunRounded
from harness.wire.messages import Context
from harness.worker import backends
from harness.worker.jobs import runs


@runs(RunRounded)
def run(context: Context, job: RunRounded) -> None:
    golden = load_golden(Path(job.golden))
    reference = load_reference(job.path, golden.facts, context, rounding.loaded_dtype(job.rounding.noise))
    client = client_for(reference, golden, lambda: context.progress("measuring"))
    tensors: list[Closeness] = []
    count = len(list(reference.model.parameters()))

    def seen(tensor: Closeness) -> None:
        context.progress("reading weights")
        tensors.append(tensor)
        context.share_done(min(len(tensors) / count, 1) / 2)

    with applied(job.rounding, reference.model, None if job.rounding.inputs_too else seen):
        start = 0.5 if tensors else 0
        differences, overturned = client.differences(
            golden.entries, lambda x: context.share_done(start + (0.9 - start) * x)
        )
        searches = not job.rounding.inputs_too and all(np.isfinite(each).all() for each in differences)
        beams = search_again(client, golden.beams, golden.entries) if searches else []
    description = {"beams": list(map(asdict, beams)), "tensors": list(map(asdict, tensors))}
    arrays = {"differences": np.concatenate(differences), "overturned": np.array(overturned, float)}
    store.save(context.folder / "rounded.safetensors", version=1, description=description, arrays=arrays)


@contextlib.contextmanager
def applied(asked: Rounding | None, model: Any, seen: Callable[[Closeness], None] | None = None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if asked and asked.reader:
            stack.enter_context(own_weights.applied(asked, model, seen))
        elif asked and asked.noise:
            stack.enter_context(rounding.simulating(model, asked.noise))
        elif asked and asked.precision:
            offered = getattr(backends.find(asked.backend), "precisions", ())
            if not (precision := next((x for x in offered if x.name == asked.precision), None)):
                raise Unsupported(f"the backend has no precision {asked.precision!r}")
            if asked.inputs_too and precision.round_inputs:
                stack.enter_context(rounding.rounding_inputs(model, precision.round_inputs))
            stack.enter_context(rounding.stored_as(model, OwnStorage(precision)))
        elif asked:
            stack.enter_context(rounding.stored_as(model, asked.recipe))
        yield
