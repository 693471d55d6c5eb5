"""Makes a loaded reference store and compute as another precision, or another engine, would."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.golden.noise import BLOCK_NOISES, BLOCKS_8, SATURATED, is_stored_only, stored_type
from harness.golden.sketch import Floats
from harness.protocol import Precision
from harness.reference.products import is_grouped_product, product, rows_by_expert
from harness.reference.routers import is_a_router
from harness.reference.weights import (
    ModelWeights,
    all_modules,
    is_linear,
    reading_from,
    rows_of,
    shape_as_rows,
    wrapping,
)
from harness.support.blocks import map_blocks
from harness.weights.merges import OF_MERGE, MergedSource
from harness.weights.source import RoundedSource, Tensor, WeightSource
from harness.weights.types import BUILT_IN, IntegerProduct, Kernels, Round, TensorType, in_blocks

_INT16_MAX = 32767
_SATURATION_BLOCK = 1 << 21  # weights, or products, held at once


def loaded_dtype(noise: str) -> str:
    """What the reference has to be loaded in, for one of the built-in noises."""
    return "float32" if is_stored_only(noise) or "16" not in noise else noise.removeprefix("int8_")


@contextlib.contextmanager
def in_built_in_precision(model: Any, noise: str) -> Iterator[None]:
    if noise in BLOCK_NOISES:
        steps = 127 if noise == BLOCKS_8 else 7
        activations = partial(in_blocks, steps=steps) if noise == BLOCKS_8 else None
        precision = Precision(name=noise, round_weights=partial(_matrix_in_blocks, steps), round_inputs=activations)
        with in_backends_precision(model, precision, computing=True):
            yield
        return
    weights, in_int8 = ModelWeights(model), noise.startswith("int8_")
    dtype = "int8" if in_int8 else stored_type(noise) if is_stored_only(noise) else ""
    recipe = {name: dtype for name, slot in weights.slots.items() if dtype and (dtype != "int8" or slot.is_quantized)}
    with contextlib.ExitStack() as stack:
        if loaded_dtype(noise) != "float32":
            stack.enter_context(_wide_products(model))
        for module in (x for x in model.modules() if in_int8 and is_linear(x)):
            if not (is_a_router(module) or type(module).__name__.endswith("Router")):  # Phi-MoE's calls no `topk`
                stack.enter_context(_int8_product(module, saturating=noise == SATURATED))
        stack.enter_context(stored_by_recipe(model, recipe))
        yield


def _matrix_in_blocks(steps: int, _: str, rows: Floats) -> Floats:
    return in_blocks(rows, steps=steps) if rows.ndim == 2 and min(rows.shape) > 1 else rows


def stored_by_recipe(model: Any, recipe: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """The recipe has the storage of each tensor that is rounded."""
    source, types = MergedSource(ModelWeights(model), recipe), {x: y.split(OF_MERGE)[-1] for x, y in recipe.items()}
    return reading_from(RoundedSource(source, lambda x: BUILT_IN.get(types.get(x.name, ""))), model)


@contextlib.contextmanager
def in_backends_precision(model: Any, precision: Precision, *, computing: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if computing and precision.round_inputs:
            for module in filter(is_linear, model.modules()):
                stack.enter_context(_rounding_inputs(module, precision.round_inputs))
        rounded = RoundedSource(ModelWeights(model, all_modules), lambda tensor: _BackendsType(precision, tensor))
        with reading_from(rounded, model):
            yield


@contextlib.contextmanager
def with_kernels(model: Any, source: WeightSource, kernels: Kernels, *, saturating: bool) -> Iterator[None]:
    """Rounds activations as an engine does that has the source's tensors."""
    with contextlib.ExitStack() as stack:
        if kernels.in_float16:
            stack.enter_context(_wide_products(model.half()))
        stack.enter_context(rounding_inputs(model, source.tensors))
        for name, slot in ModelWeights(model, all_modules).slots.items():
            kind = source.tensors[name].type if name in source.tensors and name.endswith("weight") else None
            if saturating and kind and kind.integer_product and not isinstance(slot.module, torch.nn.Conv2d):
                stack.enter_context(_saturating(slot.module, kind.integer_product))
            if kind and kind.round_outputs:
                stack.enter_context(_rounding_outputs(slot.module, kind.round_outputs))
            if kind and is_linear(slot.module):
                if rounded := kernels.output_rounding(kind.name, source.tensors[name].width):
                    stack.enter_context(_rounding_outputs(slot.module, rounded))
                if kernels.in_int8:
                    stack.enter_context(_int8_product(slot.module, saturating=saturating))
        if not kernels.in_float16:
            stack.enter_context(RoundingAttention(kernels))
        yield


@contextlib.contextmanager
def rounding_inputs(model: Any, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Rounds what each of the model's tensors is multiplied by, as the type of the tensor of that name says."""
    stacks: dict[Any, dict[int, Round]] = {}
    with contextlib.ExitStack() as stack:
        for name, slot in ModelWeights(model, all_modules).slots.items():
            if not (tensor := tensors.get(name)) or not tensor.type.round_inputs:
                continue
            if tensor.is_stack:
                stacks.setdefault(slot.module, {})[tensor.width] = tensor.type.round_inputs
            elif not isinstance(slot.module, torch.nn.Embedding):
                stack.enter_context(_rounding_inputs(slot.module, tensor.type.round_inputs))
        for experts, by_size in stacks.items():
            stack.enter_context(wrapping(experts, partial(_with_rounded_products, by_size)))
        if stacks and getattr(model.config, "_experts_implementation", None) not in (None, "grouped_mm"):
            model.set_experts_implementation("eager")
        yield


class _BackendsType(TensorType):
    def __init__(self, precision: Precision, tensor: Tensor) -> None:
        self.name, self._round, self._tensor = precision.name, precision.round_weights, tensor.name

    def rounded(self, rows: Floats) -> Floats:
        return np.asarray(self._round(self._tensor, rows.copy()))


class RoundingAttention(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Eager attention has the only products of two activations with an axis for the heads."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_matmul = name in ("matmul", "__matmul__") and args[0].ndim == args[1].ndim == 4
        if is_matmul or (name == "bmm" and not isinstance(args[1], torch.nn.Parameter)):
            args = self._rounded(*args)
        elif name == "baddbmm" and "batch1" in kwargs:  # with ALiBi
            kwargs["batch1"], kwargs["batch2"] = self._rounded(kwargs["batch1"], kwargs["batch2"])
        elif name == "gelu" and self._kernels.gelu_by_tanh:
            kwargs = {"approximate": "tanh"}
        return function(*args, **kwargs)

    def _rounded(self, *factors: Any) -> tuple[Any, ...]:
        left, right = (each.cpu().numpy() for each in factors)
        rounded = self._kernels.round_attention(left, right, of_values=bool((left >= 0).all()))
        return tuple(torch.from_numpy(each).to(factors[0]) for each in rounded)


class _RoundingExperts(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Experts are one module, which multiplies by each of its matrices in turn. Those differ in size."""

    def __init__(self, by_size: Mapping[int, Round]) -> None:
        super().__init__()
        self._by_size = by_size

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_grouped = is_grouped_product(function)
        is_a_product = is_grouped or getattr(function, "__name__", "") in ("linear", "matmul", "__matmul__", "bmm")
        if is_a_product and (rounded := self._by_size.get(args[1].shape[-2:].numel())):
            inputs = args[0].cpu().numpy().copy()
            for own in rows_by_expert(kwargs["offs"]) if is_grouped else [slice(None)]:
                if inputs[own].size:
                    inputs[own] = rounded(inputs[own])
            args = (torch.from_numpy(inputs).to(args[0]), *args[1:])
        return function(*args, **kwargs or {})


def _with_rounded_products(by_size: Mapping[int, Round], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _RoundingExperts(by_size):
        return forward(*args, **kwargs)


def _rounding_outputs(module: Any, rounded: Round) -> Any:
    """The product is rounded before its bias is added."""

    def hook(_: Any, __: Any, output: Any) -> Any:
        bias = 0 if getattr(module, "bias", None) is None else module.bias
        return torch.as_tensor(rounded((output - bias).cpu().numpy())).to(output) + bias

    return module.register_forward_hook(hook)


def _rounding_inputs(module: Any, rounded: Round) -> Any:
    def hook(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if not inputs:
            return inputs
        return (torch.as_tensor(rounded(inputs[0].cpu().numpy().copy())).to(inputs[0]), *inputs[1:])

    return module.register_forward_pre_hook(hook)


def _saturating(module: Any, integer_product: Callable[[Floats], IntegerProduct]) -> Any:
    def hook(_: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        factors = integer_product(inputs[0].cpu().numpy())
        rows, steps, scales = (torch.from_numpy(np.ascontiguousarray(each, np.float32)) for each in factors)
        return output + (_lost_to_saturation(rows.T.contiguous(), steps).T * scales).to(output).reshape(output.shape)

    return module.register_forward_hook(hook)


def _int8_product(module: Any, *, saturating: bool) -> contextlib.AbstractContextManager[None]:
    """Rounds the layer's input by row, on the model's own device: most of int8's noise comes from that."""

    def quantizing_forward(forward: Callable[..., Any], inputs: Any) -> Any:
        rows, row_scale = _to_int8(inputs.float().reshape(-1, inputs.shape[-1]))
        output = forward((rows / row_scale).to(inputs.dtype).view(inputs.shape))
        if not saturating:
            return output
        unsigned = (rows + 128).T.contiguous()

        def lost(outputs: slice) -> Any:
            steps, step_scale = _to_int8(torch.from_numpy(rows_of(module, module.weight, outputs)).to(rows.device))
            return _lost_to_saturation(unsigned, steps) / step_scale

        loss = torch.cat(map_blocks(lost, shape_as_rows(module, module.weight)[0], rows.shape[1], _SATURATION_BLOCK))
        return output + (loss.T / row_scale).reshape(output.shape)

    return wrapping(module, quantizing_forward)


@contextlib.contextmanager
def _wide_products(model: Any) -> Iterator[None]:
    """Half-precision products add up in float32 anyway, and most CPUs are far faster asked that way."""

    def widened(module: Any) -> contextlib.AbstractContextManager[None]:
        def wide_forward(forward: Callable[..., Any], inputs: Any) -> Any:
            if inputs.device.type != "cpu":
                return forward(inputs)
            weight, bias = module.weight.float(), module.bias
            weight = weight if isinstance(module, torch.nn.Linear) else weight.T
            return product(inputs.float(), weight, None if bias is None else bias.float()).to(inputs.dtype)

        return wrapping(module, wide_forward)

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if type(module).__name__ in ("Linear", "Conv1D", "FalconLinear"):
                stack.enter_context(widened(module))
        yield


def _to_int8(rows: Any) -> tuple[Any, Any]:
    largest = rows.abs().amax(-1, keepdim=True)
    # Not `127 / largest`: torch takes that for a product with the reciprocal, and the last place turns roundings over.
    scale = torch.full_like(largest, 127).div_(torch.where(largest > 0, largest, 127))
    scale.clamp_(max=torch.finfo(torch.float32).max)
    return (rows * scale).round_(), scale


def _lost_to_saturation(inputs: Any, steps: Any) -> Any:
    """Without VNNI, each pair of products is summed in 16 bits. Inputs are 0..255, and a position is a column."""
    even = steps.shape[1] // 2 * 2
    first, second = steps[:, 0:even:2], steps[:, 1:even:2]
    left, right = inputs[0:even:2], inputs[1:even:2]
    # Only a pair of large weights of one sign can overflow, which leaves a few in a hundred.
    reach = torch.maximum(left.amax(1), right.amax(1))
    at_risk = ((first + second).abs_().mul_(reach) > _INT16_MAX).nonzero()
    loss = inputs.new_zeros(len(steps), inputs.shape[1])
    for block in at_risk.split(max(1, _SATURATION_BLOCK // inputs.shape[1])):
        output, pair = block.unbind(1)
        sums = left[pair].mul_(first[output, pair, None]).addcmul_(right[pair], second[output, pair, None])
        loss.index_add_(0, output, sums.clamp(-_INT16_MAX - 1, _INT16_MAX).sub_(sums))
    return loss
