"""The real inputs of the reference's linear layers, and its keys and values, which calibrated schemes are held to."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.golden.checksums import layer_of
from harness.reference.weights import is_linear, text_modules
from harness.weights.calibrated import SeenInputs, cache_name
from harness.weights.source import spread_rows

_MOST_VALUES = 1 << 26  # that are kept, over all layers
_TOKENS = (32, 512)
_CACHED_VALUES = 4096  # that are kept of each head


@contextlib.contextmanager
def watching_inputs(model: Any) -> Iterator[dict[str, SeenInputs]]:
    """Collects them by the name of the layer's weight. Their range is that of all passes, and the rows the first's."""
    layers = [(name, module) for name, module in text_modules(model) if is_linear(module)]
    count = int(np.clip(_MOST_VALUES // max(1, sum(module.weight.shape[1] for _, module in layers)), *_TOKENS))
    seen: dict[str, SeenInputs] = {}
    masks: list[Any] = []

    def note_masks(_: Any, __: Any, inputs: dict[str, Any]) -> None:
        masks[:] = [
            mask.bool() for name, mask in inputs.items() if name.endswith("attention_mask") and mask is not None
        ]

    def keep(name: str, values: Any, most: int) -> None:
        if not len(rows := values.reshape(-1, values.shape[-1]).float().cpu().numpy()):
            return
        before = seen.get(name) or SeenInputs(rows[spread_rows(len(rows), most)], rows[0], rows[0])
        seen[name] = SeenInputs(before.rows, np.minimum(before.low, rows.min(0)), np.maximum(before.high, rows.max(0)))

    def watcher(name: str) -> Any:
        def watch(_: Any, inputs: tuple[Any, ...]) -> None:
            is_text = next((mask for mask in masks if mask.shape == inputs[0].shape[:-1]), ...)
            keep(name, inputs[0][is_text], count)

        return watch

    with contextlib.ExitStack() as stack:
        stack.enter_context(model.register_forward_pre_hook(note_masks, with_kwargs=True))
        stack.enter_context(_WatchedAttention(model, stack, keep))
        for name, module in layers:
            stack.enter_context(module.register_forward_pre_hook(watcher(f"{name}.weight")))
        yield seen


class _WatchedAttention(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees keys and values as a cache would hold them, with a column for each head.

    Eager attention has the only products of two tensors with an axis for the heads: first the keys', then the values'.
    """

    def __init__(self, model: Any, stack: contextlib.ExitStack, keep: Callable[[str, Any, int], None]) -> None:
        super().__init__()
        self._keep, self._waiting = keep, list[str]()
        for name, module in text_modules(model):
            if name.endswith(("attn", "attention")) and (layer := layer_of(name)) is not None:
                names = [cache_name(layer, of_values=of_values) for of_values in (False, True)]
                stack.enter_context(module.register_forward_pre_hook(partial(self._expect, names)))

    def _expect(self, names: list[str], *_: Any) -> None:
        self._waiting = list(names)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_matmul = getattr(function, "__name__", "") in ("matmul", "__matmul__")
        if self._waiting and is_matmul and args[0].ndim == args[1].ndim == 4:
            self._keep(self._waiting.pop(0), args[1].movedim(1, -1), _CACHED_VALUES)
        return function(*args, **kwargs or {})
