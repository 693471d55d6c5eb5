"""An encoder's head: a classifier's, or sentence-transformers' pooling and the modules that follow it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from harness.golden import stream
from harness.golden.checksums import layer_of
from harness.golden.declared import modules_in, poolings_in
from harness.golden.head import ACTIVATIONS, ANSWERS, BY_TOKEN, POOLINGS, Head, Layer, as_positions, pool
from harness.protocol import Unsupported
from harness.reference.checkpoint import read_tensors
from harness.support import trust
from harness.support.files import read_table

_OF_IMAGES = "ImageClassification"
_USUAL_SIDE = 224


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
        """One vector for each input, or one matrix with a row for each of its tokens."""
        own = [each[:length] for each, length in zip(states, lengths, strict=True)]
        if not self._head.poolings:
            return self._through_layers(torch.cat(own)).split(lengths)
        rows = np.array([pool(each.float().cpu().numpy()) for each in own])
        return self._through_layers(torch.tensor(self._head.pooled(rows)).to(states))

    def _through_layers(self, values: Any) -> Any:
        for linear, layer in zip(self.children(), self._head.layers, strict=True):
            values = getattr(torch.nn, layer.activation)()(linear(values))
        return torch.nn.functional.normalize(values) if self._head.normalizes else values


def read_head(path: str, kind: str) -> Head | None:
    """`kind` is that of `Facts.head`. Raises `Unsupported`."""
    if kind not in ("", "SequenceClassification", _OF_IMAGES, *BY_TOKEN):
        raise Unsupported(f"the harness does not apply a head for {kind}")
    return _classifier(path, kind) if kind else _embedding(Path(path))


def _classifier(path: str, kind: str) -> Head:
    """Watches the linear layers that come after the encoder's, and finds what lies between them."""
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(path, trust_remote_code=trust.remote_code)
    model, calls, encoded = model.float().eval().requires_grad_(False), list[tuple[Any, Any, Any]](), list[Any]()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and layer_of(name) is None:
            module.register_forward_hook(
                lambda own, inputs, output: calls.append((own, inputs[0][0], output[0].clone()))
            )
    model.base_model.register_forward_hook(lambda _, __, output: encoded.append(as_positions(output[0])[0].numpy()))
    output = model(_some_pixels(model.config) if kind == _OF_IMAGES else torch.arange(4, 12)[None])
    scores = torch.stack([output.start_logits, output.end_logits], -1) if kind == ANSWERS else output.logits
    if kind in BY_TOKEN:
        calls = [call for call in calls if call[1].shape[:1] == encoded[0].shape[:1] and call[1].ndim == 2]
    else:  # a decoder's classifier scores every token, and keeps the last one's scores
        calls = [(own, x[-1], y[-1]) if x.ndim == 2 else (own, x, y) for own, x, y in calls]
    layers = []
    next_inputs = [*(inputs for _, inputs, _ in calls[1:]), scores[0]]
    for (module, _, given), taken in zip(calls, next_inputs, strict=False):
        fitting = (name for name, apply in ACTIVATIONS.items() if _same(apply(given.numpy()), taken))
        layers.append(_layer(module.weight, module.bias, next(fitting, "")))
    inputs = {"": encoded[0]} if kind in BY_TOKEN else dict(zip(POOLINGS, pool(encoded[0]), strict=True))
    poolings = [name for name, row in inputs.items() if calls and _same(row, calls[0][1])]
    if not poolings or not all(layer.activation for layer in layers):
        raise Unsupported("it is more than linear layers on the hidden states")
    labels = [str(model.config.id2label[index]) for index in range(model.config.num_labels)]
    return Head(poolings=list(filter(None, poolings[:1])), layers=layers, labels=labels, expected=np.zeros(0))


def _some_pixels(config: Any) -> Any:
    side = getattr(config, "image_size", _USUAL_SIDE)
    return torch.tensor(stream.normal("head", (1, config.num_channels, *np.broadcast_to(side, 2).tolist())))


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
