"""A weight that holds no values. It reads them when it is used, and lets them go.

transformers loads, ties and runs it like any tensor, so streaming needs no knowledge of an architecture. Products,
lookups and stacked experts go by blocks of rows. Any other operation reads the whole tensor for that one call.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from harness.reference.products import product, without_padding
from harness.support.blocks import map_blocks, row_blocks
from harness.support.errors import HarnessError
from harness.weights.source import EVERY_ROW, Rows

# A block stays in the CPU's cache while a few positions go through it. Many positions are faster on larger ones.
_FEW_POSITIONS, _SMALL_BLOCK, _BLOCK, _GPU_BLOCK = 16, 1 << 19, 1 << 21, 1 << 26


class Streamed(torch.Tensor):  # type: ignore[misc]
    _read: Callable[[Rows], Any]
    origins: tuple[str, ...]  # the checkpoint's matrices whose rows, one below the other, make it up

    def __new__(
        cls, shape: Sequence[int], dtype: Any, device: Any, read: Callable[[Rows], Any], origins: Sequence[str] = ()
    ) -> Any:
        """`read` gives rows of the first axis, on the CPU and in any dtype."""
        self = torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)
        self._read, self.origins = read, tuple(origins)
        return self

    def rows(self, rows: Rows) -> Any:
        """These rows, on the CPU."""
        return self._read(rows).to(self.dtype)

    def whole(self) -> Any:
        return self.rows(EVERY_ROW).to(self.device)

    def kept(self) -> Any:
        """As `whole`, for a weight that is read once and then stays on the CPU."""
        values = torch.empty(self.shape, dtype=self.dtype)
        map_blocks(lambda rows: values[rows].copy_(self.rows(rows)), len(self), self.numel() // len(self), _BLOCK)
        return values

    def derived(self, shape: Sequence[int], read: Callable[[Rows], Any], origins: Sequence[str] = ()) -> Any:
        return Streamed(shape, self.dtype, self.device, read, origins)

    def __repr__(self) -> str:
        return f"Streamed({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = _BY_ROWS[function](*args, **kwargs or {}) if function in _BY_ROWS else None
            return function(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, options, aten = args[0], kwargs or {}, torch.ops.aten
        if function in (aten.detach.default, aten.alias.default, aten.clone.default):
            return first.derived(first.shape, first._read, first.origins)
        if function is aten._to_copy.default:
            dtype, device = options.get("dtype") or first.dtype, options.get("device") or first.device
            return Streamed(first.shape, dtype, device, first.rows, first.origins)
        if isinstance(first, Streamed) and function._schema.is_mutable:
            raise HarnessError("This model changes its own weights, so it cannot be streamed. Give it more memory.")
        args, options = tree_map_only(Streamed, Streamed.whole, (args, options))
        return function(*args, **options)


@contextlib.contextmanager
def without_allocator_warm_up() -> Iterator[None]:
    """Keeps transformers from reserving GPU memory for all of a model's weights, as it does under a `device_map`.

    It has no option for that. A streamed model is one that does not fit, and its matrices never stay on the GPU.
    """
    with mock.patch("transformers.modeling_utils.caching_allocator_warmup", lambda *_, **__: None, create=True):
        yield


def keep_in_memory(model: Any) -> None:
    """Reads each weight that is still streamed. Tied ones stay tied."""
    slots = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in (*module._parameters.items(), *module._buffers.items())
        if isinstance(weight, Streamed)
    ]
    kept: dict[int, Any] = {}
    for module, name, weight in slots:
        if id(weight) not in kept:
            kept[id(weight)] = torch.nn.Parameter(weight.kept(), False) if name in module._parameters else weight.kept()
        setattr(module, name, kept[id(weight)])


# Each of these returns None where it does not apply.


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """It adds up in float32, as half-precision products do."""
    if not isinstance(weight, Streamed) or weight.ndim != 2:
        return None
    return without_padding(lambda rows: _by_blocks(rows, weight, bias), input)


def _by_blocks(input: Any, weight: Streamed, bias: Any) -> Any:
    (outputs, width), positions = weight.shape, input.reshape(-1, input.shape[-1]).float().contiguous()
    result = positions.new_empty(len(positions), outputs)
    if positions.is_cuda:
        for rows in row_blocks(outputs, width, _GPU_BLOCK):
            result[:, rows] = positions @ weight.rows(rows).to(positions).T
    else:

        def multiply(rows: slice) -> None:
            result[:, rows] = product(positions, weight.rows(rows).float())

        map_blocks(multiply, outputs, width, _SMALL_BLOCK if len(positions) <= _FEW_POSITIONS else _BLOCK)
    if bias is not None:
        result += bias
    return result.to(input.dtype).view(*input.shape[:-1], outputs)


def _embedding(input: Any, weight: Any, *_: Any, **__: Any) -> Any:
    ids, places = input.unique(return_inverse=True)
    return weight.rows(ids.cpu().numpy()).to(weight.device)[places]


def _bmm(input: Any, stacked: Any) -> Any:
    return torch.stack([each @ _item(stacked, n) for n, each in enumerate(input)]) if _are_streamed(stacked) else None


def _item(weight: Any, index: Any) -> Any:
    if index is Ellipsis:
        return weight
    is_one = isinstance(index, int) or (torch.is_tensor(index) and index.ndim == 0)
    if not (_are_streamed(weight) and is_one and weight.ndim > 2):
        return None
    number = int(index) % len(weight)
    return weight.rows(slice(number, number + 1))[0].to(weight.device)  # one expert


def _stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    if dim or not _are_streamed(*tensors):
        return None
    parts, numbers = list(tensors), np.arange(len(tensors))
    shape, origins = (len(parts), *parts[0].shape), [name for part in parts for name in part.origins]
    return parts[0].derived(shape, lambda rows: torch.stack([parts[n].rows(EVERY_ROW) for n in numbers[rows]]), origins)


def _cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    if not _are_streamed(*tensors) or dim % tensors[0].ndim == 0:
        return None
    parts, shape = list(tensors), list(tensors[0].shape)
    shape[dim] = sum(each.shape[dim] for each in parts)
    by_expert = zip(*(part.origins for part in parts), strict=False) if (len(shape), dim % len(shape)) == (3, 1) else ()
    origins = [name for names in by_expert for name in names]
    return parts[0].derived(shape, lambda rows: torch.cat([each.rows(rows) for each in parts], dim), origins)


def _transpose(weight: Any, dim0: int, dim1: int) -> Any:
    if 0 in (dim0 % weight.ndim, dim1 % weight.ndim):
        return None
    shape = list(weight.shape)
    shape[dim0], shape[dim1] = shape[dim1], shape[dim0]
    return weight.derived(shape, lambda rows: weight.rows(rows).transpose(dim0, dim1))


def _equal(first: Any, second: Any) -> Any:
    if not _are_streamed(first, second) or first.shape != second.shape:
        return None
    blocks = row_blocks(len(first), first.numel() // len(first), _BLOCK)
    return all(torch.equal(first.rows(rows), second.rows(rows)) for rows in blocks)


def _are_streamed(*tensors: Any) -> bool:
    return all(isinstance(each, Streamed) for each in tensors)


_BY_ROWS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.bmm: _bmm,
    torch.Tensor.__getitem__: _item,
    torch.stack: _stack,
    torch.cat: _cat,
    torch.transpose: _transpose,
    torch.Tensor.transpose: _transpose,
    torch.equal: _equal,
}
