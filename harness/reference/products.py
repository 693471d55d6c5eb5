"""The reference's float32 products on a CPU, by oneDNN and without a batch's padding.

torch gives them to MKL, which takes two to three times as long on AMD's CPUs. Their errors are of the same size.
"""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from harness.support.blocks import map_blocks

_EXPERTS_BLOCK = 1 << 21  # values of the weights that a thread takes at once
_SMALLEST_MATRIX = 1 << 17  # values. Below that, the call takes longer than the product.
_HAS_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


class _Padding:
    text: Any = None  # which positions of the running batch are not padding


def skip_padding(decoder: Any) -> None:
    """Has the decoder's products leave out a batch's padding, which is a quarter of its positions."""

    def begin(_: Any, __: Any, inputs: dict[str, Any]) -> None:
        mask = inputs.get("attention_mask")
        _Padding.text = mask.bool() if mask is not None and getattr(mask, "ndim", 0) == 2 and not mask.all() else None

    decoder.register_forward_pre_hook(begin, with_kwargs=True)
    decoder.register_forward_hook(lambda *_: setattr(_Padding, "text", None), always_call=True)


def without_padding(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Applies a function of single positions to a batch. Its padding gets zeros."""
    if _Padding.text is None or _Padding.text.shape != inputs.shape[:-1]:
        return function(inputs)
    return _scattered(function(inputs[_Padding.text]), _Padding.text)


def _scattered(rows: Any, text: Any) -> Any:
    result = rows.new_zeros(*text.shape, rows.shape[-1])
    result[text] = rows
    return result


def product(input: Any, weight: Any, bias: Any = None) -> Any:
    """As `F.linear`."""
    if _suits_onednn(input, weight):
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return F.linear(input, weight, bias)


def _suits_onednn(input: Any, weight: Any) -> bool:
    return (
        _is_exact()
        and type(weight) in (torch.Tensor, torch.nn.Parameter)
        and input.dtype == weight.dtype == torch.float32
        and weight.is_cpu
        and weight.ndim == 2
        and weight.numel() >= _SMALLEST_MATRIX
        and weight.is_contiguous()
        and input.ndim > 1
        and input.numel() > 0
    )


@functools.cache
def _is_exact() -> bool:
    """Either of these variables lets oneDNN round float32 factors."""
    return _HAS_ONEDNN and not {"ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"} & os.environ.keys()


def use_fast_products(model: Any, experts: list[str]) -> None:
    """`experts` names the modules that hold stacks of experts."""
    for module in model.modules():
        if type(module).forward is torch.nn.Linear.forward and "forward" not in vars(module):
            module.forward = functools.partial(_linear_layer, module)
    if getattr(model.config, "_experts_implementation", "") == "auto":
        model.set_experts_implementation("grouped_mm")
    for name in experts:
        module, block = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
        module.forward = functools.partial(_experts_on_text, module.forward)
        # Around the whole block, so that whatever rounds the experts' inputs sees each product first.
        block.forward = _with_fast_experts(block.forward)


def _linear_layer(module: Any, input: Any) -> Any:
    return without_padding(lambda rows: product(rows, module.weight, module.bias), input)


def _experts_on_text(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Most take the hidden states, the experts' numbers and their weights, each with a row for every position."""
    text = None if _Padding.text is None else _Padding.text.flatten()
    by_position = text is not None and all(torch.is_tensor(x) and x.ndim == 2 and len(x) == len(text) for x in args)
    if kwargs or len(args) != 3 or not by_position:
        return forward(*args, **kwargs)
    return _scattered(forward(*(x[text] for x in args)), text)


def _with_fast_experts(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def fast_forward(*args: Any, **kwargs: Any) -> Any:
        with _FastExperts():
            return forward(*args, **kwargs)

    return fast_forward


class _FastExperts(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.linear:
            return product(*args, **kwargs)
        given = {name for name, value in kwargs.items() if value is not None}
        if is_grouped_product(function) and given == {"offs"} and [x.ndim for x in args] == [2, 3]:
            return _grouped(args[0], args[1], kwargs["offs"])
        return function(*args, **kwargs)


def is_grouped_product(function: Any) -> bool:
    """Whether it multiplies rows that are sorted by their expert, each by its expert's matrix."""
    return "grouped_mm" in getattr(function, "__name__", "")


def rows_by_expert(ends: Any) -> list[slice]:
    """`ends` has the end of each expert's rows in a grouped product."""
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def _grouped(rows: Any, experts: Any, ends: Any) -> Any:
    """Each thread takes whole experts: one expert's product is too short to share."""
    result = rows.new_empty(len(rows), experts.shape[2])
    taken = [(number, own) for number, own in enumerate(rows_by_expert(ends)) if own.stop > own.start]
    result[int(ends[-1]) :] = 0

    def multiply(block: slice) -> None:
        for number, own in taken[block]:
            result[own] = product(rows[own], experts[number].T)

    map_blocks(multiply, len(taken), experts.shape[1:].numel(), _EXPERTS_BLOCK)
    return result
