"""The points of a model at which its hidden states can be compared, found from the reference's modules."""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.explain.observations import Part, Stage
from harness.golden.golden import Entry, Input
from harness.golden.sketch import Floats
from harness.reference.weights import text_modules

# Engines fuse and reorder these, so their outputs have no counterpart.
_INSIDE_ATTENTION = re.compile(r"\.([qkv]_proj|qkv\w*|query\w*|key|value|c_attn|([qk]|kv)_\w*norm)$")
_CROSS = re.compile(r"cross_?att|encoder_attn|EncDecAttention")
_ATTENTION = re.compile(r"[aA]ttention|attn|mixer|mamba|\.conv$")
_RECENT = 4  # stages, among which a residual sum may have been seen already


def as_one_pass(entry: Entry, task: str) -> Input:
    """The entry with an output at each position, as some engines skip the last layer for the others."""
    item = Input(**{name: getattr(entry, name) for name in Input.__dataclass_fields__})
    if task != "decoder":
        return item
    ids = [*entry.prompt, *entry.target]
    return Input(name=entry.name, group=entry.group, prompt=ids[:1], target=ids[1:])


def distance(actual: Floats, expected: Floats) -> float:
    """The error of the worst position, as a share of that position's norm."""
    norms = np.linalg.norm(expected, axis=1)
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(actual - expected, axis=1) / np.maximum(norms, np.median(norms) or 1)
    return float(np.nan_to_num(errors.max(), nan=np.inf))


def centred(logits: Floats, width: int) -> Floats:
    return np.asarray(logits[:, :width] - logits[:, :width].mean(axis=1, keepdims=True))


def hidden_width(model: Any) -> int:
    config = model.config.get_text_config()
    return int(getattr(config, "hidden_size", None) or config.d_model)


def stages_of(model: Any) -> Iterator[tuple[Stage, Any]]:
    """Each layer, each norm, and each largest module of a layer that has no norm of the hidden states inside it."""
    width, inside = hidden_width(model), "\0"
    for name, module in text_modules(model):
        if name.startswith(inside):
            continue
        if isinstance(module, torch.nn.ModuleList) and len(module) and any(module[0].children()):
            inside = f"{name}."
            for number, layer in enumerate(module):
                yield Stage(f"{name}.{number}", Part.SUM, number, _side(model, name)), layer
                for path, part in _parts(f"{name}.{number}", layer, width):
                    yield Stage(path, _kind(path, part, width), number, _side(model, name)), part
        elif _is_a_norm(name, module, width):
            yield Stage(name, Part.NORM, None, _side(model, name)), module


@contextlib.contextmanager
def watching_stages(model: Any, look: Callable[[Stage, Any], None]) -> Iterator[None]:
    """Calls `look` in the order of the forward pass, with each stage's hidden states. It may change them in place."""
    width, recent, sides = hidden_width(model), list[Any](), set[str]()

    def seen(stage: Stage, value: Any) -> None:
        value = value[0] if isinstance(value, tuple) else value
        if torch.is_tensor(value) and value.is_floating_point() and value.shape[-1] == width:
            look(stage, value)
            recent[:] = [*recent[-_RECENT:], value.clone()]

    def before(stage: Stage, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        value: Any = args[0] if args else kwargs.get("hidden_states")
        if not torch.is_tensor(value) or any(torch.equal(value.flatten(), x.flatten()) for x in recent):
            return
        is_first = stage.side not in sides
        sides.add(stage.side)
        seen(Stage(stage.name, Part.EMBEDDING if is_first else Part.SUM, stage.layer, stage.side), value)

    with contextlib.ExitStack() as stack:
        for stage, module in stages_of(model):
            if stage.part in (Part.SUM, Part.NORM):
                stack.enter_context(module.register_forward_pre_hook(partial(before, stage), with_kwargs=True))
            if stage.part is not Part.SUM:
                stack.enter_context(module.register_forward_hook(lambda *call, stage=stage: seen(stage, call[2])))
        yield


@contextlib.contextmanager
def keeping_values(model: Any) -> Iterator[list[Floats]]:
    """After the block, the list has each stage's hidden states."""
    values: list[Floats] = []
    with watching_stages(model, lambda _, value: values.append(rows_in(value))):
        yield values


def rows_in(value: Any) -> Floats:
    return np.array(value.float().cpu().reshape(-1, value.shape[-1]).numpy())


def _parts(name: str, module: Any, width: int) -> Iterator[tuple[str, Any]]:
    for child_name, child in module.named_children():
        path = f"{name}.{child_name}"
        if any(_is_a_norm(x, y, width) for x, y in list(child.named_modules(prefix=path))[1:]):
            yield from _parts(path, child, width)
        elif _is_a_norm(path, child, width) or (
            any(True for _ in child.parameters()) and not _INSIDE_ATTENTION.search(path)
        ):
            yield path, child


def _is_a_norm(name: str, module: Any, width: int) -> bool:
    weight = getattr(module, "weight", None)
    is_of_the_states = (weight is None or weight.numel() == width) and not _INSIDE_ATTENTION.search(name)
    return "Norm" in type(module).__name__ and is_of_the_states and not any(module.children())


def _kind(name: str, module: Any, width: int) -> Part:
    if _is_a_norm(name, module, width):
        return Part.NORM
    return Part.CROSS if _CROSS.search(name) else Part.ATTENTION if _ATTENTION.search(name) else Part.FEED_FORWARD


def _side(model: Any, name: str) -> str:
    return "" if not model.config.is_encoder_decoder else "decoder" if "decoder" in name else "encoder"
