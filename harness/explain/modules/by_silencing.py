"""Finds the faulty module of an engine that shows only its output, by switching modules off in it and in the reference.

A module is off where its last matrix and bias are zero. With all of them off, only the embedding, the norms and the
head are left. They are then switched on one after another, until the outputs differ.
"""

import bisect
import contextlib
import itertools
import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.backends import lookup
from harness.backends.client import BackendClient, client_for
from harness.core.roundings import Rounding
from harness.core.step import Context
from harness.explain.modules.stages import as_one_pass, centred, distance, rows_in, stages_of, watching_stages
from harness.explain.observations import Part, Stage, StageError
from harness.golden.golden import Golden, Input
from harness.golden.sketch import Floats
from harness.instances.backend.instance import Loading
from harness.protocol import Unsupported
from harness.reference import rounded
from harness.reference.activations import float32_jitter
from harness.reference.model import load_reference
from harness.reference.weights import rows_of
from harness.weights.source import spread_rows

_LEAST_NOISE = 2e-6
_FEW_BLOCKS = 16  # are all tried, for the plot. Among more, the first is found by bisection.
_SAMPLED_TOKENS = 8192
_EXPLAINED = 0.1  # of a difference may be left, where one kind of fault explains it
_BLOCKS = (Part.ATTENTION, Part.CROSS, Part.FEED_FORWARD)


def errors_by_stage(
    context: Context,
    loading: Loading,
    golden: Golden,
    name: str,
    weights: Rounding | None,
    silencer: str,
    multiple: float,
) -> list[StageError]:
    """Each error is that of the output, with the modules up to that stage switched on.

    `silencer` names a class that takes the artifact and a place for its copy, and has `switch_off(stages)`.
    """
    item, task = as_one_pass(golden[name], golden.facts.task), golden.facts.task
    reference = load_reference(context, golden.facts)
    client, model = client_for(reference, golden, context.progress), reference.model
    backend_class, load = loading.backend_and_load(context, golden)
    copy = pkgutil.resolve_name(silencer)(Path(load.path), context.folder / "copy")
    modules = dict(stages_of(model))

    def outputs(off: Sequence[Stage]) -> tuple[Floats, Floats, Floats]:
        """The engine's, the reference's, and the reference's with float32's noise."""
        copy.switch_off(off)
        backend = backend_class(replace(load, path=str(copy.path)))
        ((_, actual),) = client_for(backend, golden).answers([item], backend.describe().modes[0])
        lookup.close(backend)
        if actual.ndim == 1:
            raise Unsupported("the engine gives no whole logits")
        with _silenced([modules[stage] for stage in off]):
            ((_, expected),) = client.answers([item], "forward")
            with float32_jitter(model):
                ((_, noisy),) = client.answers([item], "forward")
        rows = actual, expected, noisy
        return rows if task == "encoder" else tuple(centred(x, golden.facts.width) for x in rows)  # type: ignore[return-value]

    with rounded.applied(weights, model):
        blocks = _blocks(client, item)

        @cache
        def error(count: int) -> StageError:
            actual, expected, noisy = outputs(blocks[count:])
            with _silenced([modules[stage] for stage in blocks]):
                stage = blocks[count - 1] if count else _outside_the_blocks(client, item, actual - expected)
            tried[count] = StageError(stage, distance(actual, expected), max(distance(noisy, expected), _LEAST_NOISE))
            return tried[count]

        tried: dict[int, StageError] = {}
        counts = range(len(blocks) + 1)
        for count in counts if len(blocks) <= _FEW_BLOCKS else (0,):
            error(count)
        bisect.bisect_left(counts, True, key=lambda count: error(count).error > multiple * error(count).noise)
    return [tried[count] for count in sorted(tried)]


def _blocks(client: BackendClient, item: Input) -> list[Stage]:
    """The last module of each attention and feed-forward, in the order in which they are switched on."""
    order: list[Stage] = []
    with watching_stages(client.backend.model, lambda stage, _: order.append(stage)):
        list(client.answers([item], "forward"))
    own = (stage for stage in order if stage.part in _BLOCKS)
    blocks = [list(run)[-1] for _, run in itertools.groupby(own, lambda x: (x.side, x.layer, x.part))]
    # Nothing of an encoder shows until one cross-attention is on.
    first = [stage for stage in blocks if stage.part is Part.CROSS][:1]
    return first + [stage for stage in blocks if stage not in first]


def _silenced(modules: Sequence[Any]) -> contextlib.ExitStack:
    def zeroed(_: Any, __: Any, output: Any) -> Any:
        return (torch.zeros_like(output[0]), *output[1:]) if isinstance(output, tuple) else torch.zeros_like(output)

    stack = contextlib.ExitStack()
    for module in modules:
        stack.enter_context(module.register_forward_hook(zeroed))
    return stack


def _outside_the_blocks(client: BackendClient, item: Input, difference: Floats) -> Stage:
    """Tells the embedding, the norm and the head apart, by the hidden states that would give the engine's logits."""
    model, norms = client.backend.model, list[tuple[Stage, Floats]]()
    side, head = "decoder" if model.config.is_encoder_decoder else "", model.get_output_embeddings()
    with watching_stages(
        model, lambda stage, x: norms.append((stage, rows_in(x))) if stage.part is Part.NORM else None
    ):
        list(client.answers([item], "forward"))
    if item.kind != "logits" or getattr(model.config, "final_logit_softcapping", None):
        return Stage("", Part.OUTSIDE, None, "")
    worst = np.abs(difference).max(axis=0).argsort()[-8:]
    tokens = np.union1d(spread_rows(difference.shape[1], _SAMPLED_TOKENS), worst)
    matrix = np.column_stack([rows_of(head, head.weight, tokens), np.ones(len(tokens))])
    moved = np.linalg.lstsq(matrix, difference[:, tokens].T, rcond=None)[0].T
    last, states = norms[-1]
    if not _is_explained(difference[:, tokens], moved @ matrix.T) or _is_a_multiple(moved[:, :-1], states, None):
        return Stage("lm_head", Part.HEAD, None, "")
    if last.layer is not None:  # each layer ends in a norm, and all of those are still on
        return Stage("", Part.EMBEDDING_OR_NORM, None, side)
    bias = getattr(model.get_submodule(last.name), "bias", None)
    states, moved = states - (0 if bias is None else bias.cpu().numpy()), moved[:, :-1]
    if _is_a_multiple(moved, states, 1):
        return last
    by_column = _is_a_multiple(moved, states, 0) or _is_explained(moved, moved.mean(axis=0))
    return Stage("", Part.NORM_OR_HEAD if by_column else Part.EMBEDDING, None, side)


def _is_a_multiple(difference: Floats, states: Floats, axis: int | None) -> bool:
    """Whether it is the states times one factor, or times one for each row or column."""
    along, norms = (np.sum(states * x, axis=axis, keepdims=True) for x in (difference, states))
    return _is_explained(difference, states * along / np.maximum(norms, 1e-30))


def _is_explained(difference: Floats, fitted: Floats) -> bool:
    return bool(np.linalg.norm(difference - fitted) <= _EXPLAINED * np.linalg.norm(difference))
