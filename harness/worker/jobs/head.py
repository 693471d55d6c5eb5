"""Reads an encoder's head, or its sentence-transformers pooling, and what the reference makes of the prompts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download

from harness.probes.client import client_for
from harness.protocol import Unsupported
from harness.reference.model import load_reference
from harness.reference.weights import read_tensors
from harness.support import trust
from harness.support.files import read_json
from harness.trace.checksums import layer_of
from harness.trace.golden import Entry, load_golden
from harness.trace.head import ACTIVATIONS, POOLINGS, Head, Layer, pool, save_head
from harness.wire.failures import describe_error
from harness.wire.jobs import FindHead
from harness.wire.messages import Context


def run(context: Context, job: FindHead) -> None:
    golden = load_golden(Path(job.golden))
    entries = golden.group("text")
    head = _classifier(job.path, entries[0]) if golden.facts.head else _embedding(job)
    if head:
        reference = load_reference(job.path, golden.facts, context)
        client = client_for(reference, golden, lambda: context.progress("pooling"))
        head = replace(head, expected=head.apply(np.array([pool(states) for _, states in client.by_group(entries)])))
    save_head(head, context.folder / "head.safetensors")


def _classifier(path: str, entry: Entry) -> Head:
    """Watches the linear layers that come after the encoder's, and finds what lies between them."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path, trust_remote_code=trust.remote_code)
    model, calls = model.float().eval().requires_grad_(False), list[tuple[Any, Any, Any]]()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and layer_of(name) is None:
            module.register_forward_hook(
                lambda own, inputs, output: calls.append((own, inputs[0][0], output[0].clone()))
            )
    output = model(torch.tensor([entry.prompt]), output_hidden_states=True)
    pooled = pool(output.hidden_states[-1][0].numpy())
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


def _embedding(job: FindHead) -> Head | None:
    folder = Path(job.path)
    if not (folder / "modules.json").exists():
        return None
    modules = {module["path"]: module["type"].rpartition(".")[2] for module in read_json(folder / "modules.json")}
    wanted = [path for path, kind in modules.items() if kind in ("Pooling", "Dense")]
    if job.hub_model and not all((folder / path).exists() for path in wanted):
        try:
            patterns = [f"{path}/*" for path in wanted]
            folder = Path(snapshot_download(job.hub_model, revision=job.revision, allow_patterns=patterns))
        except Exception as error:  # the hub's errors have no common base across its releases
            raise Unsupported(describe_error(error)) from error
    poolings, layers = list[str](), list[Layer]()
    for path, kind in modules.items():
        is_there = path in wanted and (folder / path / "config.json").exists()
        if kind not in ("Transformer", "Normalize") and not is_there:
            raise Unsupported(f"its module {kind} is missing, or of a kind that the harness does not know")
        if kind == "Pooling":
            poolings = _poolings(read_json(folder / path / "config.json"))
        elif kind == "Dense":
            own = read_tensors((folder / path).glob("*model.*"))
            activation = read_json(folder / path / "config.json")["activation_function"].rpartition(".")[2]
            layers.append(_layer(own["linear.weight"], own.get("linear.bias"), activation))
    if not poolings or not set(poolings) <= set(POOLINGS) or any(x.activation not in ACTIVATIONS for x in layers):
        raise Unsupported("it pools in a way that the harness does not know")
    return Head(poolings=poolings, layers=layers, labels=[], expected=np.zeros(0))


def _poolings(config: dict[str, Any]) -> list[str]:
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    names = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}
    chosen = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    return sorted((names.get(name, name) for name in chosen), key=lambda name: (*POOLINGS, name).index(name))


def _layer(weight: Any, bias: Any, activation: str) -> Layer:
    return Layer(weight.float().numpy(), np.zeros(len(weight)) if bias is None else bias.float().numpy(), activation)
