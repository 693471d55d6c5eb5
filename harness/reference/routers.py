"""Puts a `Routing` behind the routers of a transformers decoder. Each of those chooses its experts with `topk`."""

import functools
import inspect
import threading
from typing import Any

import numpy as np
import torch

from harness.golden.checksums import layer_of
from harness.golden.routes import Routing, keys_of
from harness.golden.sketch import Ids
from harness.reference import architecture
from harness.reference.weights import text_modules


class Routers:
    def __init__(self, model: Any) -> None:
        self.routing: Routing | None = None
        self.flips = False  # each token's nearest tie among the expected routes goes the other way, and nothing is held
        self.experts = architecture.expert_count(model.config)
        self._running = threading.local()
        for name, module in text_modules(model) if self.experts else ():
            if is_a_router(module) and not any(map(is_a_router, list(module.modules())[1:])):
                module.forward = self._choosing(module.forward, layer_of(f"{name}.") or 0)
        if self.experts:
            model.prepare_inputs_for_generation = self._seeing(model.prepare_inputs_for_generation)
            model.register_forward_hook(lambda *_: vars(self._running).clear(), always_call=True)

    def see(self, input_ids: Any, attention_mask: Any = None, **_: Any) -> None:
        """Takes the whole sequences, of which the next pass has the last tokens."""
        if self.routing and self.experts:
            mask = attention_mask.cpu() if getattr(attention_mask, "shape", ()) == input_ids.shape else None
            self._running.keys, self._running.router = keys_of(input_ids.cpu(), mask), 0

    def choose(self, scores: Any, count: int, group_margins: Any, layer: int) -> Any:
        """The experts of each row of scores."""
        running, routing = self._running, self.routing
        assert routing
        best, experts = torch.topk(scores, count + 1)
        if len(scores) % len(running.keys) or len(scores) > running.keys.size:
            routing.lost = "a router takes only some of the tokens"
            return experts[:, :count]
        if not running.router:
            running.rows = routing.rows_of(running.keys[:, -(len(scores) // len(running.keys)) :])
            running.router = routing.routers_before(layer)
        router, running.router, ranked = running.router, running.router + 1, experts.cpu().numpy()
        if self.flips:
            return torch.from_numpy(_flipped(ranked, routing, running.rows, router)).to(experts)
        margins = _margins(best).clamp(max=group_margins).cpu().numpy()
        return torch.from_numpy(routing.take(running.rows, router, ranked[:, :count], margins, layer)).to(experts)

    def _choosing(self, forward: Any, layer: int) -> Any:
        @functools.wraps(forward)
        def choosing(*args: Any, **kwargs: Any) -> Any:
            if not hasattr(self._running, "keys"):
                return forward(*args, **kwargs)
            with _Choice(self, layer):
                return forward(*args, **kwargs)

        return choosing

    def _seeing(self, prepare: Any) -> Any:
        @functools.wraps(prepare)
        def seeing(input_ids: Any, *args: Any, **kwargs: Any) -> Any:
            self.see(input_ids, kwargs.get("attention_mask"))
            return prepare(input_ids, *args, **kwargs)

        return seeing


class _Choice(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """One call of one router. It may first choose groups of experts, and mask the scores of the others."""

    def __init__(self, routers: Routers, layer: int) -> None:
        super().__init__()
        self._routers, self._layer = routers, layer
        self._group_margins: Any = torch.inf
        self._masked: tuple[Any, Any] = (None, None)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name == "masked_fill":
            self._masked = result, args[0]
        if name != "topk" or args[0].ndim != 2 or (count := result[1].shape[1]) == args[0].shape[1]:
            return result
        if args[0].shape[1] != self._routers.experts:
            self._group_margins = _margins(torch.topk(args[0], count + 1)[0])
            return result
        experts = self._routers.choose(args[0], count, self._group_margins, self._layer)
        if torch.equal(experts.sort()[0], result[1].sort()[0]):
            return result
        scores = self._masked[1] if args[0] is self._masked[0] else args[0]
        return type(result)((scores.gather(1, experts), experts))


def _margins(best: Any) -> Any:
    return best[:, -2].float() - best[:, -1].float()


def _flipped(ranked: Ids, routing: Routing, rows: Ids, router: int) -> Ids:
    """`ranked` has each token's experts, and then the next best."""
    assert routing.expected
    margins = routing.expected.margins
    turns = (rows < len(margins)) & (margins[rows % len(margins)].argmin(axis=1) == router)
    return np.where(turns[:, None], np.delete(ranked, -2, axis=1), ranked[:, :-1])


def is_a_router(module: Any) -> bool:
    return _calls_topk(module.__class__)


@functools.cache
def _calls_topk(kind: Any) -> bool:
    methods = (inspect.unwrap(each) for _, each in inspect.getmembers(kind, inspect.isfunction))
    is_a_model = hasattr(kind, "generate") or hasattr(kind, "from_pretrained")
    return not is_a_model and any("topk" in method.__code__.co_names for method in methods)
