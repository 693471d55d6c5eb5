"""Makes a loaded reference round as another precision would. Weights are replaced, never copied."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

Tensor = Any
_INT16_MAX = 32767
_SATURATION_BLOCK = 1 << 22  # products held at once


@contextlib.contextmanager
def watching_activations(model: Any) -> Iterator[dict[str, float]]:
    """Collects each leaf module's largest input or output: a norm's input is the residual stream."""
    largest: dict[str, float] = {}

    def watcher(name: str) -> Callable[..., None]:
        def watch(_: Any, inputs: tuple[Any, ...], output: Any) -> None:
            for value in (*inputs[:1], output):
                if torch.is_tensor(value) and value.is_floating_point() and value.numel():
                    low, high = torch.aminmax(value)
                    largest[name] = max(largest.get(name, 0.0), -float(low), float(high))

        return watch

    with contextlib.ExitStack() as stack:
        for name, module in _leaves(model):
            stack.enter_context(module.register_forward_hook(watcher(name)))
        yield largest


@contextlib.contextmanager
def float32_jitter(model: Any) -> Iterator[None]:
    """Moves every leaf module's output, and every rotary angle, by one unit in the last place.

    A float64 run would not do: transformers keeps RoPE, norms and softmax in float32.
    """
    generator = torch.Generator().manual_seed(0)
    factors = 1 + 2.0**-23 * (2.0 * torch.randint(2, (1_000_003,), generator=generator) - 1)

    def jitter(_: Any, __: Any, output: Any) -> Any:
        if not (torch.is_tensor(output) and output.is_floating_point()):
            return output
        start = int(torch.randint(len(factors), (), generator=generator))
        end = start + output.numel()
        drawn = (factors if end <= len(factors) else factors.repeat(end // len(factors) + 1))[start:end]
        return output * drawn.view(output.shape).to(output.device)

    def stretch(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The same as moving the frequencies, which some kinds of RoPE compute anew on each call.
        if torch.is_tensor(kwargs.get("position_ids")):
            return args, kwargs | {"position_ids": kwargs["position_ids"] * (1 - 2.0**-23)}
        if len(args) > 1 and torch.is_tensor(args[1]):
            return (args[0], args[1] * (1 - 2.0**-23), *args[2:]), kwargs
        return None

    with contextlib.ExitStack() as stack:
        for _, module in _leaves(model):
            stack.enter_context(module.register_forward_hook(jitter))
        for module in model.modules():
            if torch.is_tensor(table := getattr(module, "embed_positions", None)):
                module.embed_positions = _stretched_table(table)
                stack.callback(setattr, module, "embed_positions", table)
            elif "RotaryEmbedding" in type(module).__name__:
                stack.enter_context(module.register_forward_pre_hook(stretch, with_kwargs=True))
        yield


def stored_as(
    model: Any, dtype: str, only: Callable[[Tensor], bool] | None = None
) -> contextlib.AbstractContextManager[Any]:
    """Rounds the weights for good, and computes as before. `only` chooses among them, given one row an output."""

    def rounded(module: Any, name: str, weight: Tensor) -> Tensor:
        transposed = weight.ndim == 2 and _input_axis(module, weight) == 0
        if only and not (weight.ndim and only(weight.T if transposed else weight)):
            return weight
        if dtype != "int8":
            return weight.to(getattr(torch, dtype)).to(weight.dtype)
        return _through_int8(weight, _input_axis(module, weight)) if _is_quantized(module, name) else weight

    def wrap(name: str, module: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def rounding_forward(*args: Any, **kwargs: Any) -> Any:
            # On first use, as an offloaded weight exists only while its module runs.
            for own, weight in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                stored = weight.is_floating_point() and "inv_freq" not in own and own not in _COMPUTED
                if stored and getattr(weight, "rounded_to", None) != dtype:
                    weight.data = rounded(module, f"{name}.{own}", weight.data)
                    weight.rounded_to = dtype
            return forward(*args, **kwargs)

        return rounding_forward

    return _wrapping(model, wrap)


@contextlib.contextmanager
def int8_products(model: Any, *, saturating: bool = False) -> Iterator[None]:
    """Rounds the weights, and every linear layer's input: most of int8's noise is in the latter."""

    def wrap(_: str, module: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def quantizing_forward(inputs: Tensor) -> Tensor:
            output = forward(_through_int8(inputs, -1))
            if saturating:
                weight = module.weight.T if _input_axis(module, module.weight) == 0 else module.weight
                output = output + _saturation_loss(inputs, weight).view(output.shape)
            return output

        return quantizing_forward if _is_linear(module) else forward

    with _wrapping(model, wrap), stored_as(model, "int8"):
        yield


def wide_products(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Half-precision products add up in float32 anyway, and most CPUs are far faster asked that way."""

    def wrap(_: str, module: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def wide_forward(inputs: Tensor) -> Tensor:
            if inputs.device.type != "cpu":
                return forward(inputs)
            weight, bias = module.weight.float(), module.bias
            weight = weight.T if _input_axis(module, weight) == 0 else weight
            return F.linear(inputs.float(), weight, None if bias is None else bias.float()).to(inputs.dtype)

        plain = type(module).__name__ in ("Linear", "Conv1D", "FalconLinear")
        return wide_forward if plain else forward

    return _wrapping(model, wrap)


# Buffers that an engine computes for itself, where transformers keeps a table or a constant.
_COMPUTED = ("embed_positions", "embed_scale", "masked_bias")


@contextlib.contextmanager
def _wrapping(model: Any, wrap: Callable[[str, Any, Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            # accelerate calls `_old_forward` once it has brought an offloaded module's weights in.
            attribute = "_old_forward" if hasattr(module, "_old_forward") else "forward"
            if attribute in vars(module):
                stack.callback(setattr, module, attribute, getattr(module, attribute))
            else:
                stack.callback(delattr, module, attribute)
            setattr(module, attribute, wrap(name, module, getattr(module, attribute)))
        yield


def _leaves(model: Any) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in model.named_modules() if not any(module.children())]


def _is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


def _is_quantized(module: Any, name: str) -> bool:
    if isinstance(module, torch.nn.Embedding):
        return not any(word in name for word in ("position", "wpe", "relative_attention_bias"))
    return name.endswith(".weight") and (_is_linear(module) or isinstance(module, torch.nn.Conv1d))


def _input_axis(module: Any, weight: Tensor) -> Any:
    """GPT-2's Conv1D is stored transposed."""
    return 0 if type(module).__name__ == "Conv1D" else tuple(range(1, weight.ndim))


def _to_int8(values: Tensor, axis: Any) -> tuple[Tensor, Tensor]:
    largest = values.abs().amax(axis, keepdim=True).float()
    scale = 127 / torch.where(largest > 0, largest, 127)
    return (values * scale).round_(), scale


def _through_int8(values: Tensor, axis: Any) -> Tensor:
    steps, scale = _to_int8(values, axis)
    return steps.div_(scale).to(values.dtype)


def _saturation_loss(inputs: Tensor, weight: Tensor) -> Tensor:
    """Without VNNI, inputs are shifted to 0..255, and each pair of products is summed in 16 bits."""
    rows, row_scale = _to_int8(inputs.reshape(-1, inputs.shape[-1]), -1)
    steps, step_scale = _to_int8(weight, -1)
    even = steps.shape[1] // 2 * 2
    first, second = steps[:, 0:even:2], steps[:, 1:even:2]
    shifted = (rows + 128).T
    left, right = shifted[0:even:2].contiguous(), shifted[1:even:2].contiguous()
    # Only a pair of large weights of one sign can overflow, which leaves a few in a hundred.
    reach = torch.maximum(left.amax(1), right.amax(1))
    at_risk = ((first + second).abs_().mul_(reach) > _INT16_MAX).nonzero()
    loss = rows.new_zeros(len(steps), len(rows))
    for block in at_risk.split(max(1, _SATURATION_BLOCK // len(rows))):
        output, pair = block.unbind(1)
        sums = left[pair].mul_(first[output, pair, None]).addcmul_(right[pair], second[output, pair, None])
        loss.index_add_(0, output, sums.clamp(-_INT16_MAX - 1, _INT16_MAX).sub_(sums))
    return (loss / step_scale).T / row_scale


def _stretched_table(table: Tensor) -> Tensor:
    """GPT-J keeps sines beside cosines, for a base of 10,000."""
    sines, cosines = table.chunk(2, dim=-1)
    frequencies = 10_000.0 ** -(torch.arange(sines.shape[1]) / sines.shape[1])
    nudge = (2.0**-23 * torch.outer(torch.arange(len(table)), frequencies)).to(table.device)
    return torch.cat([sines + cosines * nudge, cosines - sines * nudge], dim=-1)
