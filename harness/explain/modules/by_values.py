"""Compares each stage of the reference with an engine that shows its inner values.

An engine's values have no names of the reference's, so each stage takes the nearest. The reference then goes on from
the engine's value, which leaves every stage with only its own error.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from harness.backends import lookup
from harness.backends.capabilities import InnerValues, TorchModules, declared_by
from harness.backends.client import BackendClient, client_for
from harness.core.roundings import Rounding
from harness.core.step import Context
from harness.explain.modules.stages import (
    as_one_pass,
    centred,
    distance,
    hidden_width,
    keeping_values,
    rows_in,
    watching_stages,
)
from harness.explain.observations import Part, Stage, StageError
from harness.golden.golden import Golden, Input
from harness.golden.sketch import Floats
from harness.instances.backend.instance import Loading
from harness.protocol import Unsupported
from harness.reference import rounded
from harness.reference.activations import float32_jitter
from harness.reference.model import load_reference

_HEAD = Stage("lm_head", Part.HEAD, None, "")
_SAME_VALUE = 0.5  # further off than this, the nearest value may be any other
_SAMPLED = 2048  # numbers, by which the nearest value is chosen
_LEAST_NOISE = 1e-6
_NOT_KEPT = 100  # an error that the next stage has this much less of was never the engine's

Run = tuple[list[Floats], Floats]  # the inner values, and the output


def errors_by_stage(
    context: Context, loading: Loading, golden: Golden, name: str, weights: Rounding | None, noise: Rounding | None
) -> list[StageError]:
    """`noise` is the rounding of the cell's precision, and None for float32."""
    item = as_one_pass(golden[name], golden.facts.task)
    reference = load_reference(context, golden.facts)
    client = client_for(reference, golden, context.progress)
    engine = _of_the_engine(context, loading, golden, item, hidden_width(reference.model))
    with rounded.applied(weights, reference.model):
        noisy = _of_the_noise(context, golden, item, noise) if noise else _run(client, item, is_jittered=True)
        unseen = _unseen(_compared(client, item, engine))
        errors, noises = (
            _compared(client, item, x, takes_over=True, left_out=y) for x, y in ((engine, unseen), (noisy, ()))
        )
    typical = {part: np.median([x for stage, x in noises.items() if stage.part is part] or [0]) for part in Part}
    return [
        StageError(stage, error, float(max(noises.get(stage, 0), typical[stage.part], _LEAST_NOISE)))
        for stage, error in errors.items()
    ]


def _of_the_engine(context: Context, loading: Loading, golden: Golden, item: Input, width: int) -> Run:
    backend_class, load = loading.backend_and_load(context, golden)
    declared = declared_by(backend := backend_class(load))
    if not {InnerValues, TorchModules} & {*declared}:
        raise Unsupported("the backend shows no inner values")
    with backend.watching_values(width) if InnerValues in declared else keeping_values(backend.model) as values:
        ((_, output),) = client_for(backend, golden).answers([item], "forward")
    lookup.close(backend)
    return values, output


def _of_the_noise(context: Context, golden: Golden, item: Input, noise: Rounding) -> Run:
    reference = load_reference(context, golden.facts, rounded.dtype_for(noise))
    with rounded.applied(noise, reference.model):
        return _run(client_for(reference, golden, context.progress), item)


def _run(client: BackendClient, item: Input, *, is_jittered: bool = False) -> Run:
    model = client.backend.model
    with float32_jitter(model) if is_jittered else contextlib.nullcontext(), keeping_values(model) as values:
        ((_, output),) = client.answers([item], "forward")
    return values, output


def _compared(
    client: BackendClient, item: Input, other: Run, *, takes_over: bool = False, left_out: Sequence[Stage] = ()
) -> dict[Stage, float]:
    values, output = other
    samples, errors = [_sample(value) for value in values], dict[Stage, float]()

    def look(stage: Stage, value: Any) -> None:
        own = rows_in(value)
        sample = _sample(own)
        near = {at: np.square(x - sample).sum() for at, x in enumerate(samples) if values[at].shape == own.shape}
        if near and stage not in left_out:
            nearest = values[min(near, key=near.__getitem__)]
            errors[stage] = distance(nearest, own)
            if takes_over and errors[stage] < _SAME_VALUE:
                value.copy_(torch.from_numpy(nearest).view(value.shape))

    with watching_stages(client.backend.model, look):
        ((_, expected),) = client.answers([item], "forward")
    if item.kind == "logits" and output.ndim == 2:
        errors[_HEAD] = distance(*(centred(rows, client.facts.width) for rows in (output, expected)))
    return errors


def _sample(value: Floats) -> Floats:
    flat = value.ravel()
    return np.nan_to_num(flat[:: len(flat) // _SAMPLED | 1], nan=1e15, posinf=1e15, neginf=-1e15)


def _unseen(errors: dict[Stage, float]) -> list[Stage]:
    """The stages that an engine has fused away. Errors only add up here, so a real one would be in the next stages."""
    stages, values = list(errors), list(errors.values())
    return [
        stage
        for at, stage in enumerate(stages[:-1])
        if values[at] > _NOT_KEPT * max(values[at + 2 : at + 4] or values[-1:])
    ]
