"""Runs the experts of a transformers model on tokens and routes of our choice, past its routers."""

import contextlib
import math
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from harness.backends.parallel import ExpertLayer
from harness.golden.sketch import Floats, Ids
from harness.reference import architecture
from harness.reference.weights import text_modules

_TOKENS = 8


def expert_weights(model: Any) -> dict[str, Any]:
    """For each module that has its experts' matrices in one stack, the first such stack."""
    count, found = architecture.expert_count(model.config), {}
    for name, module in text_modules(model):
        stacks = [x for x in module.parameters(recurse=False) if x.ndim == 3 and x.shape[0] == count]
        if stacks and not isinstance(module, torch.nn.Conv1d):
            found[name] = stacks[0]
    return found


class ModelExperts:
    """`Experts`, for modules that are called with the hidden states, the experts' numbers and their weights."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @cached_property
    def _stacks(self) -> dict[str, Any]:
        return expert_weights(self._model)

    def layers(self) -> list[ExpertLayer]:
        """A few tokens through the model show how each layer's experts are called."""
        found: dict[str, ExpertLayer] = {}

        def see(name: str, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if len(given := [*args, *kwargs.values()]) == 3 and not given[1].is_floating_point():
                size = float(given[0].float().square().mean().sqrt().nan_to_num(1, 1)) or 1
                sizes = len(self._stacks[name]), given[1].shape[-1], given[0].shape[-1]
                found[name] = ExpertLayer(name, *sizes, scale=2.0 ** round(math.log2(size)))

        with contextlib.ExitStack() as hooks:
            for name in self._stacks:
                module = self._model.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(partial(see, name), with_kwargs=True))
            self._model(torch.arange(_TOKENS, device=self._model.device)[None], use_cache=False)
        return list(found.values())

    def run(self, layer: ExpertLayer, states: Floats, experts: Ids, weights: Floats) -> Floats:
        like = self._stacks[layer.name]
        floats = [torch.tensor(x, device=like.device, dtype=like.dtype) for x in (states, weights)]
        output = self._model.get_submodule(layer.name)(floats[0], torch.tensor(experts, device=like.device), floats[1])
        return np.asarray(output.float().cpu().numpy())
