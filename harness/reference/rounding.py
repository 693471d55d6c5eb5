"""Makes a loaded reference round as another precision would. Weights are replaced, never copied."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from harness.trace.noise import SATURATED, stored_only
from harness.weights.types import BUILT_IN, Storage, to_int8

Tensor = Any
_MATRICES = (torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv1d)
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


def loaded_dtype(noise: str) -> str:
    """What the reference has to be loaded in, for one of the built-in noises."""
    return "float32" if noise.startswith(stored_only("")) or "16" not in noise else noise.removeprefix("int8_")


@contextlib.contextmanager
def simulating(model: Any, noise: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if noise.startswith(prefix := stored_only("")):
            stack.enter_context(stored_as(model, BUILT_IN[noise.removeprefix(prefix)]))
        if loaded_dtype(noise) != "float32":
            stack.enter_context(wide_products(model))
        if noise.startswith("int8_"):
            stack.enter_context(int8_products(model, saturating=noise == SATURATED))
        yield


def stored_as(model: Any, storage: Storage | Mapping[str, str]) -> contextlib.AbstractContextManager[Any]:
    """Rounds the weights for good, and computes as before. A mapping has the storage of each tensor, by its name."""
    names = {id(weight): name for name, _, weight in stored_tensors(model)}  # a tied tensor goes by its first
    first_names = {name: names[id(weight)] for name, _, weight in stored_tensors(model, tied=True)}

    def storage_of(module: Any, name: str) -> Storage | None:
        if isinstance(storage, Mapping):
            return BUILT_IN[storage.get(first_names[name], "float32")]
        return None if storage.only_matrices and not is_quantized(module, name) else storage

    def wrap(prefix: str, module: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def rounding_forward(*args: Any, **kwargs: Any) -> Any:
            # On first use, as an offloaded weight exists only while its module runs.
            for name, weight in _own_tensors(prefix, module):
                if (own := storage_of(module, name)) and getattr(weight, "rounded_to", None) != own.name:
                    rounded = own.rounded(name, as_rows(module, weight.data))
                    weight.data = (rounded.T if _is_transposed(module, weight) else rounded).reshape(weight.shape)
                    weight.rounded_to = own.name
            return forward(*args, **kwargs)

        return rounding_forward

    return _wrapping(model, wrap)


def stored_tensors(model: Any, *, tied: bool = False) -> Iterator[tuple[str, Any, Tensor]]:
    """Each name, with its module and its tensor. `tied` repeats a tensor under each of its names."""
    seen = set()
    for prefix, module in model.named_modules(remove_duplicate=not tied):
        for name, weight in _own_tensors(prefix, module):
            if tied or id(weight) not in seen:
                seen.add(id(weight))
                yield name, module, weight


def as_rows(module: Any, weight: Tensor) -> Tensor:
    """With one row for each output, or as a vector."""
    if _is_transposed(module, weight):
        return weight.T
    return (
        weight.flatten(1)
        if weight.ndim > 1 and (len(weight) > 1 or isinstance(module, _MATRICES))
        else weight.flatten()
    )


def replace_weight(module: Any, name: str, rows: Tensor) -> None:
    """With a tensor of its own, so that one it was tied to stays as it is."""
    leaf = name.rpartition(".")[2]
    old = getattr(module, leaf)
    values = (rows.T if _is_transposed(module, old) else rows).reshape(old.shape).to(old).contiguous()
    setattr(module, leaf, torch.nn.Parameter(values, requires_grad=False))


@contextlib.contextmanager
def int8_products(model: Any, *, saturating: bool = False) -> Iterator[None]:
    """Rounds the weights, and every linear layer's input: most of int8's noise is in the latter."""

    def wrap(_: str, module: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def quantizing_forward(inputs: Tensor) -> Tensor:
            output = forward(BUILT_IN["int8"].rounded("", inputs.float()).to(inputs.dtype))
            if saturating:
                output = output + _saturation_loss(inputs, as_rows(module, module.weight)).view(output.shape)
            return output

        return quantizing_forward if _is_linear(module) else forward

    with _wrapping(model, wrap), stored_as(model, BUILT_IN["int8"]):
        yield


def rounding_inputs(model: Any, rounded: Callable[[Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Passes every linear layer's input through a function of numpy arrays."""

    def wrap(_: str, module: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def rounding_forward(inputs: Tensor) -> Tensor:
            return forward(torch.tensor(rounded(inputs.cpu().clone().numpy())).to(inputs))

        return rounding_forward if _is_linear(module) else forward

    return _wrapping(model, wrap)


def wide_products(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Half-precision products add up in float32 anyway, and most CPUs are far faster asked that way."""

    def wrap(_: str, module: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def wide_forward(inputs: Tensor) -> Tensor:
            if inputs.device.type != "cpu":
                return forward(inputs)
            weight, bias = module.weight.float(), module.bias
            weight = as_rows(module, weight)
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


def is_quantized(module: Any, name: str) -> bool:
    if isinstance(module, torch.nn.Embedding):
        return not any(word in name for word in ("position", "wpe", "relative_attention_bias"))
    return name.endswith(".weight") and (_is_linear(module) or isinstance(module, torch.nn.Conv1d))


def _is_transposed(module: Any, weight: Tensor) -> bool:
    """GPT-2's Conv1D is."""
    return type(module).__name__ == "Conv1D" and weight.ndim == 2


def _own_tensors(prefix: str, module: Any) -> Iterator[tuple[str, Tensor]]:
    for own, weight in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if weight.is_floating_point() and "inv_freq" not in own and own not in _COMPUTED:
            yield f"{prefix}.{own}".lstrip("."), weight


def _saturation_loss(inputs: Tensor, weight: Tensor) -> Tensor:
    rows, row_scale = to_int8(inputs.reshape(-1, inputs.shape[-1]))
    steps, step_scale = to_int8(weight)
    return (lost_to_saturation(rows + 128, steps) / step_scale).T / row_scale


def lost_to_saturation(rows: Tensor, steps: Tensor) -> Tensor:
    """Without VNNI, each pair of products is summed in 16 bits. Takes inputs of 0..255, and gives [outputs, rows]."""
    even = steps.shape[1] // 2 * 2
    first, second = steps[:, 0:even:2], steps[:, 1:even:2]
    shifted = rows.T
    left, right = shifted[0:even:2].contiguous(), shifted[1:even:2].contiguous()
    # Only a pair of large weights of one sign can overflow, which leaves a few in a hundred.
    reach = torch.maximum(left.amax(1), right.amax(1))
    at_risk = ((first + second).abs_().mul_(reach) > _INT16_MAX).nonzero()
    loss = rows.new_zeros(len(steps), len(rows))
    for block in at_risk.split(max(1, _SATURATION_BLOCK // len(rows))):
        output, pair = block.unbind(1)
        sums = left[pair].mul_(first[output, pair, None]).addcmul_(right[pair], second[output, pair, None])
        loss.index_add_(0, output, sums.clamp(-_INT16_MAX - 1, _INT16_MAX).sub_(sums))
    return loss


def _stretched_table(table: Tensor) -> Tensor:
    """GPT-J keeps sines beside cosines, for a base of 10,000."""
    sines, cosines = table.chunk(2, dim=-1)
    frequencies = 10_000.0 ** -(torch.arange(sines.shape[1]) / sines.shape[1])
    nudge = (2.0**-23 * torch.outer(torch.arange(len(table)), frequencies)).to(table.device)
    return torch.cat([sines + cosines * nudge, cosines - sines * nudge], dim=-1)
