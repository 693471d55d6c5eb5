"""Hooks on every module of a loaded reference: its largest activations, and float32's own rounding."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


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
        return output * drawn.view(output.shape).to(output)  # in half precision, that changes nothing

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


def _leaves(model: Any) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in model.named_modules() if not any(module.children())]


def _stretched_table(table: Any) -> Any:
    """GPT-J keeps sines beside cosines, for a base of 10,000."""
    sines, cosines = table.chunk(2, dim=-1)
    frequencies = 10_000.0 ** -(torch.arange(sines.shape[1]) / sines.shape[1])
    nudge = (2.0**-23 * torch.outer(torch.arange(len(table)), frequencies)).to(table.device)
    return torch.cat([sines + cosines * nudge, cosines - sines * nudge], dim=-1)
