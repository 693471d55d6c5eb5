"""Watches one stage of transformers' pipeline parallel."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.backends.parallel import StageSeen
from harness.golden.sketch import Floats


def layers_held(model: Any) -> list[int]:
    """The layers of other stages are placeholders, with no weights."""
    return [number for number, layer in enumerate(model.base_model.layers) if any(True for _ in layer.parameters())]


@contextlib.contextmanager
def watching_stage(model: Any) -> Iterator[StageSeen]:
    layers, held, seen = model.base_model.layers, layers_held(model), StageSeen(tied=_tied(model))
    inputs: dict[int, Any] = {}
    worked: set[int] = set()

    def before(number: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs[number] = (args[0] if args else kwargs["hidden_states"]).clone()
        if number == held[0]:
            seen.received.append(_array(inputs[number]))
        elif number == held[-1] + 1:
            seen.handed_on.append(_array(inputs[number]))

    def after(number: int, _: Any, __: Any, output: Any) -> None:
        if not torch.equal(output[0] if isinstance(output, tuple) else output, inputs.pop(number)):
            worked.add(number)

    with contextlib.ExitStack() as hooks:
        for number, layer in enumerate(layers if held else ()):
            hooks.enter_context(layer.register_forward_pre_hook(partial(before, number), with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(partial(after, number)))
        yield seen
    # A model that was made deeper can have layers that start out as zeros, and rightly change nothing.
    idle = (number for number in held if number not in worked)
    seen.skipped_layers = [number for number in idle if not _has_zero_weights(layers[number])]


def _has_zero_weights(layer: Any) -> bool:
    return any(not weights.any() for name, weights in layer.named_parameters() if not name.endswith("bias"))


def _tied(model: Any) -> Floats | None:
    modules = (model.get_output_embeddings(), model.get_input_embeddings())
    weights = [module.weight for module in modules if hasattr(module, "weight")]
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    return _array(weights[0].sum(dim=1, dtype=torch.float32)) if is_tied and weights else None


def _array(tensor: Any) -> Floats:
    return np.asarray(tensor.float().cpu().numpy())
