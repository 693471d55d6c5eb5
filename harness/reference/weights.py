"""A loaded reference's tensors as a `WeightSource`, and the reference run on another source's."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from harness.golden.checksums import layer_of
from harness.golden.sketch import Floats
from harness.reference.streamed import Streamed
from harness.weights.source import EVERY_ROW, Rows, Tensor, WeightSource
from harness.weights.types import BUILT_IN, FLOAT32

_MATRICES = (torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv1d)
# Buffers that an engine computes for itself, where transformers keeps a table or a constant.
_COMPUTED = ("embed_positions", "embed_scale", "masked_bias")
_OF_TRAINING = ("mask_token",)
# Where no module is the language model.
_OF_IMAGES = ("vision_tower", "vision_model", "multi_modal_projector", "connector", "eoi_embedding")

Modules = Callable[[Any], list[tuple[str, Any]]]  # picks some of a model's, with their names


@dataclass(frozen=True)
class Slot:
    """The place of one of a model's tensors."""

    name: str
    module: Any

    @property
    def weight(self) -> Any:
        return getattr(self.module, self.name.rpartition(".")[2])

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.weight, torch.nn.Parameter)

    @property
    def is_learned(self) -> bool:
        """Whether it is a buffer that a checkpoint keeps for a layer or for the output, such as a router's bias."""
        is_kept = self.name.rpartition(".")[2] not in self.module._non_persistent_buffers_set
        return is_kept and (layer_of(self.name) is not None or self.name == "final_logits_bias")

    @property
    def is_quantized(self) -> bool:
        """Whether int8 is expected to round it."""
        if not self.name.endswith(".weight"):
            return False  # a bias, or a vector that an embedding keeps beside its table
        if isinstance(self.module, torch.nn.Embedding):
            return not any(word in self.name for word in ("position", "wpe", "relative_attention_bias"))
        return is_linear(self.module) or isinstance(self.module, torch.nn.Conv1d)

    def reader(self) -> Callable[[Rows], Floats]:
        """A kept weight is looked up at each read, so that the reader does not hold it once another is put here."""
        if isinstance(self.weight, Streamed):
            return partial(rows_of, self.module, self.weight)
        return lambda rows: rows_of(self.module, self.weight, rows)

    def taking(self, tensor: Tensor) -> Any:
        """The tensor as a weight that can stand here. It is streamed if this one is."""
        shape, dtype, device = self.weight.shape, self.weight.dtype, self.weight.device
        is_transposed = _is_transposed(self.module, self.weight)

        def read(rows: Rows) -> Any:
            values = torch.from_numpy(np.require(tensor.read(EVERY_ROW if is_transposed else rows), requirements="W"))
            return values.T[rows] if is_transposed else values.reshape(-1, *shape[1:])

        if isinstance(self.weight, Streamed):
            weight = Streamed(shape, dtype, device, read)
        else:
            weight = read(EVERY_ROW).reshape(shape).to(device, dtype).contiguous()
        return torch.nn.Parameter(weight, requires_grad=False) if self.is_parameter else weight

    def put(self, weight: Any) -> None:
        setattr(self.module, self.name.rpartition(".")[2], weight)


class ModelWeights(WeightSource):
    """A tensor that is tied to others goes by the first of its names."""

    def __init__(self, model: Any, modules: Modules | None = None) -> None:
        """By default it has those of the text model."""
        self.slots = {slot.name: slot for slot in _slots(model, modules or text_modules)}

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        first: dict[int, Tensor] = {}
        return {name: first.setdefault(id(slot.weight), _tensor(slot)) for name, slot in self.slots.items()}

    def untied_parameters(self) -> dict[str, Tensor]:
        """An artifact may round a tied tensor in one way as the embedding, and in another as the output layer."""
        return {name: _tensor(slot) for name, slot in self.slots.items() if slot.is_parameter or slot.is_learned}


@contextlib.contextmanager
def reading_from(source: WeightSource, model: Any) -> Iterator[None]:
    """The model takes each tensor that the source has. A kept one is gone for good: there is room for one copy."""
    taken: dict[Tensor, Any] = {}
    with contextlib.ExitStack() as stack:
        for slot in _slots(model, all_modules):
            if not (tensor := source.tensors.get(slot.name)):
                continue
            if isinstance(slot.weight, Streamed):
                stack.callback(slot.put, slot.weight)
            if tensor not in taken:
                taken[tensor] = slot.taking(tensor)
            slot.put(taken[tensor])
        taken.clear()
        yield


@contextlib.contextmanager
def wrapping(module: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """The module calls `wrapper` with its own `forward`, and then that call's arguments."""
    forward, was_its_own = module.forward, "forward" in vars(module)
    module.forward = lambda *args, **kwargs: wrapper(forward, *args, **kwargs)
    try:
        yield
    finally:
        if was_its_own:
            module.forward = forward
        else:
            del module.forward


def rows_of(module: Any, weight: Any, rows: Rows) -> Floats:
    """These rows of `as_rows`, in float32."""
    if isinstance(weight, Streamed) and not _is_transposed(module, weight):
        return np.asarray(weight.rows(rows).flatten(1).float().numpy())
    return np.asarray(as_rows(module, weight.detach())[rows].float().cpu().numpy())


def shape_as_rows(module: Any, weight: Any) -> tuple[int, ...]:
    return tuple(as_rows(module, torch.empty(weight.shape, device="meta")).shape)


def as_rows(module: Any, weight: Any) -> Any:
    """The weight with one row for each output, or as a vector."""
    if _is_transposed(module, weight):
        return weight.T
    is_matrix = weight.ndim > 1 and (len(weight) > 1 or isinstance(module, _MATRICES))
    return weight.flatten(1) if is_matrix else weight.flatten()


def is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


def _is_transposed(module: Any, weight: Any) -> bool:
    """GPT-2's Conv1D has one column for each output."""
    return type(module).__name__ == "Conv1D" and weight.ndim == 2


def text_modules(model: Any) -> list[tuple[str, Any]]:
    """A multimodal model has its towers and their projectors beside its language model."""
    modules = all_modules(model)
    if not (own := next((name for name, _ in modules if name.endswith("language_model")), "")):
        return [(name, module) for name, module in modules if not any(part in name for part in _OF_IMAGES)]
    return [(name, module) for name, module in modules if name.startswith((own, "lm_head"))]


def all_modules(model: Any) -> list[tuple[str, Any]]:
    return list(model.named_modules(remove_duplicate=False))


def tower_modules(model: Any) -> list[tuple[str, Any]]:
    """The vision tower and its projector."""
    of_text = dict(text_modules(model))
    return [(name, module) for name, module in all_modules(model) if name not in of_text and "audio" not in name]


def _slots(model: Any, modules: Modules) -> list[Slot]:
    return [
        Slot(f"{prefix}.{name}".lstrip("."), module)
        for prefix, module in modules(model)
        for name, weight in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if weight.is_floating_point()
        and "inv_freq" not in name
        and name not in (*_COMPUTED, *_OF_TRAINING, *_OF_IMAGES)
    ]


def _tensor(slot: Slot) -> Tensor:
    shape, lookup = shape_as_rows(slot.module, slot.weight), isinstance(slot.module, torch.nn.Embedding)
    axes = tuple(slot.weight.shape) if len(shape) > 1 and slot.weight.ndim > 2 else ()
    tensor = Tensor(name=slot.name, shape=shape, axes=axes, type=FLOAT32, read=slot.reader(), is_lookup=lookup)
    merges = getattr(slot.module, "half_merges", {}).get(slot.name.rpartition(".")[2], {})
    return replace(tensor, half_merges={name: _half_merge(slot, tensor, x) for name, x in merges.items()})


def _half_merge(slot: Slot, tensor: Tensor, merged: Any) -> Tensor:
    """`merged` is a weight, or the name of the dtype to round the reference's own to."""
    if isinstance(merged, str):
        return replace(tensor, read=lambda rows: BUILT_IN[merged].rounded(tensor.read(rows)))
    return replace(tensor, read=partial(rows_of, slot.module, merged))
