"""An encoder's head: a classifier's, or sentence-transformers' pooling and the modules that follow it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from harness.golden.checksums import layer_of
from harness.golden.declared import modules_in, poolings_in
from harness.golden.head import ACTIVATIONS, POOLINGS, Head, Layer, pool
from harness.protocol import Unsupported
from harness.reference.checkpoint import read_tensors
from harness.support import trust
from harness.support.files import read_table


class HeadModule(torch.nn.Module):  # type: ignore[misc]
    """The head as a part of the reference, so that its weights are judged and rounded like the others."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self._head = head
        for number, layer in enumerate(head.layers):
            linear = torch.nn.Linear(*layer.weight.shape[::-1])
            linear.load_state_dict({"weight": torch.tensor(layer.weight), "bias": torch.tensor(layer.bias)})
            self.add_module(f"linear{number}", linear)

    def forward(self, states: Any, lengths: list[int]) -> Any:
        rows = [pool(each[:length].float().cpu().numpy()) for each, length in zip(states, lengths, strict=True)]
        values = torch.tensor(self._head.pooled(np.array(rows))).to(states)
        for linear, layer in zip(self.children(), self._head.layers, strict=True):
            values = getattr(torch.nn, layer.activation)()(linear(values))
        return torch.nn.functional.normalize(values) if self._head.normalizes else values


def read_head(path: str, kind: str) -> Head | None:
    """`kind` is that of `Facts.head`. Raises `Unsupported`."""
    if kind not in ("", "SequenceClassification"):
        raise Unsupported("the harness applies only heads for whole texts")
    return _classifier(path) if kind else _embedding(Path(path))


def _classifier(path: str) -> Head:
    """Watches the linear layers that come after the encoder's, and finds what lies between them."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path, trust_remote_code=trust.remote_code)
    model, calls = model.float().eval().requires_grad_(False), list[tuple[Any, Any, Any]]()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and layer_of(name) is None:
            module.register_forward_hook(
                lambda own, inputs, output: calls.append((own, inputs[0][0], output[0].clone()))
            )
    output = model(torch.arange(4, 12)[None], output_hidden_states=True)
    pooled = pool(output.hidden_states[-1][0].numpy())
    # A decoder's classifier scores every token, and keeps the last one's scores.
    calls = [(own, x[-1], y[-1]) if x.ndim == 2 else (own, x, y) for own, x, y in calls]
    layers = []
    next_inputs = [*(inputs for _, inputs, _ in calls[1:]), output.logits[0]]
    for (module, _, given), taken in zip(calls, next_inputs, strict=False):
        fitting = (name for name, apply in ACTIVATIONS.items() if _same(apply(given.numpy()), taken))
        layers.append(_layer(module.weight, module.bias, next(fitting, "")))
    poolings = [name for name, row in zip(POOLINGS, pooled, strict=True) if calls and _same(row, calls[0][1])]
    if not poolings or not all(layer.activation for layer in layers):
        raise Unsupported("it is more than linear layers on one pooled state")
    labels = [str(model.config.id2label[index]) for index in range(model.config.num_labels)]
    return Head(poolings=poolings[:1], layers=layers, labels=labels, expected=np.zeros(0))


def _same(first: Any, second: Any) -> bool:
    return bool(first.shape == second.shape and np.allclose(first, second, rtol=1e-3, atol=1e-4))


def _embedding(folder: Path) -> Head | None:
    if not (modules := modules_in(folder)):
        return None
    poolings, layers = poolings_in(folder), list[Layer]()
    for path, kind in modules.items():
        is_there = kind in ("Pooling", "Dense") and (folder / path / "config.json").exists()
        if kind not in ("Transformer", "Normalize") and not is_there:
            raise Unsupported(f"its module {kind} is missing, or of a kind that the harness does not know")
        if kind == "Dense":
            own = read_tensors((folder / path).glob("*model.*"))
            activation = read_table(folder / path / "config.json")["activation_function"].rpartition(".")[2]
            layers.append(_layer(own["linear.weight"], own.get("linear.bias"), activation))
    if not poolings or not set(poolings) <= set(POOLINGS) or any(x.activation not in ACTIVATIONS for x in layers):
        raise Unsupported("it pools in a way that the harness does not know")
    normalizes = list(modules.values())[-1] == "Normalize"
    return Head(poolings=poolings, layers=layers, labels=[], expected=np.zeros(0), normalizes=normalizes)


def _layer(weight: Any, bias: Any, activation: str) -> Layer:
    return Layer(weight.float().numpy(), np.zeros(len(weight)) if bias is None else bias.float().numpy(), activation)
