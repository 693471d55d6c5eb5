"""The real inputs of each linear layer of the reference, which calibrated schemes are held to."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.reference.weights import is_linear, text_modules
from harness.weights.calibrated import SeenInputs
from harness.weights.source import spread_rows

_MOST_VALUES = 1 << 26  # that are kept, over all layers
_TOKENS = (32, 512)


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

    def watcher(name: str) -> Any:
        def watch(_: Any, inputs: tuple[Any, ...]) -> None:
            is_text = next((mask for mask in masks if mask.shape == inputs[0].shape[:-1]), ...)
            rows = inputs[0][is_text].reshape(-1, inputs[0].shape[-1]).float().cpu().numpy()
            if not len(rows):
                return
            before = seen.get(name) or SeenInputs(rows[spread_rows(len(rows), count)], rows[0], rows[0])
            seen[name] = SeenInputs(
                before.rows, np.minimum(before.low, rows.min(0)), np.maximum(before.high, rows.max(0))
            )

        return watch

    with contextlib.ExitStack() as stack:
        stack.enter_context(model.register_forward_pre_hook(note_masks, with_kwargs=True))
        for name, module in layers:
            stack.enter_context(module.register_forward_pre_hook(watcher(f"{name}.weight")))
        yield seen
