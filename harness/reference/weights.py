"""A loaded reference's tensors as a `WeightSource`, and the reference run on another source's."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from safetensors.torch import load_file

from harness.trace.sketch import Floats
from harness.weights.source import EVERY_ROW, Rows, Tensor, WeightSource
from harness.weights.types import FLOAT32

_MATRICES = (torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv1d)
# Buffers that an engine computes for itself, where transformers keeps a table or a constant.
_COMPUTED = ("embed_positions", "embed_scale", "masked_bias")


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
    def is_quantized(self) -> bool:
        """Whether int8 is expected to round it."""
        if isinstance(self.module, torch.nn.Embedding):
            return not any(word in self.name for word in ("position", "wpe", "relative_attention_bias"))
        return self.name.endswith(".weight") and (is_linear(self.module) or isinstance(self.module, torch.nn.Conv1d))

    def read(self, rows: Rows) -> Floats:
        with align_module_device(self.module) if self.weight.is_meta else contextlib.nullcontext():
            return np.asarray(as_rows(self.module, self.weight.data)[rows].float().cpu().numpy())

    def shaped(self, rows: Floats) -> Any:
        """The rows as a tensor that can stand here."""
        values, old = torch.from_numpy(np.require(rows, requirements="W")), self.weight
        values = (values.T if _is_transposed(self.module, old) else values).reshape(old.shape).to(old).contiguous()
        return torch.nn.Parameter(values, requires_grad=False) if self.is_parameter else values

    def put(self, weight: Any) -> None:
        setattr(self.module, self.name.rpartition(".")[2], weight)


class ModelWeights(WeightSource):
    """A tensor that is tied to others goes by the first of its names."""

    def __init__(self, model: Any) -> None:
        self.slots = {slot.name: slot for slot in _slots(model)}

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        first: dict[int, Tensor] = {}
        return {name: first.setdefault(id(slot.weight), _tensor(slot)) for name, slot in self.slots.items()}

    def untied_parameters(self) -> dict[str, Tensor]:
        """An artifact may round a tied tensor in one way as the embedding, and in another as the output layer."""
        return {name: _tensor(slot) for name, slot in self.slots.items() if slot.is_parameter}


@contextlib.contextmanager
def reading_from(source: WeightSource, model: Any) -> Iterator[None]:
    """The model takes each tensor that the source has, and lets its own go: there is room for one copy only."""
    taken: dict[Tensor, Any] = {}
    with contextlib.ExitStack() as stack:
        for slot in _slots(model):
            if not (tensor := source.tensors.get(slot.name)):
                continue
            if slot.weight.is_meta:
                stack.enter_context(_reading_at_each_call(tensor, slot))
                continue
            if tensor not in taken:
                taken[tensor] = slot.shaped(tensor.read(EVERY_ROW))
            slot.put(taken[tensor])
        taken.clear()
        yield


@contextlib.contextmanager
def wrapping(module: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """The module calls `wrapper` with its own `forward`, and then that call's arguments."""
    # accelerate calls `_old_forward` once it has brought an offloaded module's weights in.
    attribute = "_old_forward" if hasattr(module, "_old_forward") else "forward"
    forward, was_its_own = getattr(module, attribute), attribute in vars(module)
    setattr(module, attribute, lambda *args, **kwargs: wrapper(forward, *args, **kwargs))
    try:
        yield
    finally:
        if was_its_own:
            setattr(module, attribute, forward)
        else:
            delattr(module, attribute)


def read_tensors(files: Iterable[Path]) -> dict[str, Any]:
    """Reads the safetensors file among these, or else the first PyTorch one."""
    file = min(files, key=lambda path: path.suffix != ".safetensors")
    return dict(load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True))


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


def _slots(model: Any) -> list[Slot]:
    return [
        Slot(f"{prefix}.{name}".lstrip("."), module)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, weight in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if weight.is_floating_point() and "inv_freq" not in name and name not in _COMPUTED
    ]


def _tensor(slot: Slot) -> Tensor:
    shape = tuple(as_rows(slot.module, slot.weight).shape)
    lookup = isinstance(slot.module, torch.nn.Embedding)
    return Tensor(name=slot.name, shape=shape, type=FLOAT32, read=slot.read, is_lookup=lookup)


def _reading_at_each_call(tensor: Tensor, slot: Slot) -> contextlib.AbstractContextManager[None]:
    """An offloaded weight exists only while its module runs."""

    def reading_forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        slot.weight.data = slot.shaped(tensor.read(EVERY_ROW)).data
        return forward(*args, **kwargs)

    return wrapping(slot.module, reading_forward)
