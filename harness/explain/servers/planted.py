"""Runs the reference with each fault that servers are known to have, and keeps the best fit of each kind."""

import contextlib
import itertools
import math
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from harness.backends.client import client_for
from harness.core.roundings import Rounding
from harness.core.step import Context
from harness.explain.observations import ServerFault, Tried
from harness.explain.servers.fitting import error_against, with_sketches
from harness.golden.golden import Entry, Golden
from harness.golden.noise import position_errors, rms
from harness.golden.sketch import Floats
from harness.instances.server.answers import Positions
from harness.inventory.settings import EPSILON, ROPE_BASE, linear_rope_factor
from harness.reference import rounded
from harness.reference.model import load_reference
from harness.reference.planting import rope_frequencies
from harness.reference.rounding import RoundingAttention
from harness.weights.types import CacheType, Kernels

_USUAL_BASES = (1e4, 5e4, 1e5, 5e5, 1e6)
_BASE_FACTORS = (0.01, 0.1, 0.3, 0.7, 1, 1.4, 3, 10, 100)
_SCALES = (0.25, 0.5, 0.8, 1, 1.25, 2, 4, 8)
_YARN_FACTORS = (2, 4, 8, 16, 32)
_YARN_SHORTER = (1, 2, 4, 8)  # the trained length that it is told, against the config's
_YARN_TURNS = (32, 1)  # over the trained length. A faster frequency is kept, and a slower one is divided by the factor.
_EPSILONS = (1e-12, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
_REFINEMENTS = 10
_GOLDEN_SECTION = (3 - math.sqrt(5)) / 2
_SAME_SIZE = 2.5  # a cache whose noise is within this factor of the server's error is tried in each layout


class Planting:
    def __init__(self, context: Context, golden: Golden, positions: Positions, weights: Rounding | None) -> None:
        self._reference, self._golden, self._positions = load_reference(context, golden.facts), golden, positions
        self._client = client_for(self._reference, golden, lambda: context.progress("explaining"))
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(rounded.applied(weights, self._reference.model))

    def best(self, fault: ServerFault, caches: Sequence[str]) -> Tried | None:
        """None where the model cannot have such a fault. `caches` names the engines' lists of `CacheType`s."""
        match fault:
            case ServerFault.BOS:
                tried = list(self._bos_tokens())
            case ServerFault.ADAPTER:
                tried = [self._run("serves the base model, with the adapter switched off")]
            case ServerFault.ROPE:
                tried = list(self._ropes())
            case ServerFault.EPSILON:
                tried = list(self._epsilons())
            case ServerFault.CACHE:
                tried = list(self._caches(list(_cache_types(caches))))
        return min(tried, key=self._error, default=None)

    def _run(self, fault: str, change: Callable[[Entry], Entry] = lambda entry: entry) -> Tried:
        answers = self._client.by_group([change(self._golden[name]) for name in self._positions])
        return Tried(fault, {entry.name: self._client.sketch(entry, rows).values for entry, rows in answers})

    def _error(self, tried: Tried) -> float:
        return error_against(self._positions, with_sketches(self._golden, tried.sketches))

    def _bos_tokens(self) -> Iterator[Tried]:
        if (bos := self._golden.facts.special_ids.get("bos")) is None:
            return
        has_one = all(self._golden[name].prompt[0] == bos for name in self._positions)
        fault = "doubles the BOS token" if has_one else "puts a BOS token before the prompt"
        yield self._run(fault, lambda entry: replace(entry, prompt=[bos, *entry.prompt]))
        if has_one:
            yield self._run("leaves out the BOS token", lambda x: replace(x, prompt=x.prompt[1:] or x.prompt))

    def _ropes(self) -> Iterator[Tried]:
        buffers = rope_frequencies(self._reference.model)
        if not buffers or not (bases := self._golden.declared.values(*ROPE_BASE)):
            return
        originals, base = [buffer.clone() for buffer in buffers], max(bases)

        def with_frequencies(fault: str, change: Callable[[Any, Any], Any]) -> Tried:
            """`change` takes the frequencies, and the power of the base in each."""
            for buffer, original in zip(buffers, originals, strict=True):
                buffer.copy_(change(original, -torch.arange(len(buffer), device=buffer.device) / len(buffer)))
            tried = self._run(fault)
            for buffer, original in zip(buffers, originals, strict=True):
                buffer.copy_(original)
            return tried

        def with_base(value: float) -> Tried:
            fault = f"has a RoPE base of {value:,.7g}, and the reference one of {base:,.7g}"
            return with_frequencies(fault, lambda own, powers: own * (value / base) ** powers)

        def with_scale(value: float) -> Tried:
            due = linear_rope_factor(self._golden.declared) or 1
            fault = f"divides its positions by {value * due:.4g}, as with a linear RoPE scale"
            fault += f", and the reference by {due:.4g}" if due != 1 else ""
            return with_frequencies(fault, lambda own, _: own / value)

        def with_yarn(factor: float, length: int) -> Tried:
            def stretched(own: Any, _: Any) -> Any:
                low, high = (len(own) * math.log(length / (turns * 2 * math.pi), base) for turns in _YARN_TURNS)
                low, high = max(math.floor(low), 0), math.ceil(high)
                share = ((torch.arange(len(own), device=own.device) - low) / max(high - low, 1)).clamp(0, 1)
                return own * (1 - share + share / factor)

            with self._setting(("attention_scaling",), 1 + 0.1 * math.log(factor)):
                return with_frequencies(f"scales its RoPE by YaRN, with a factor of {factor:.4g}", stretched)

        yield self._fitted(with_base, sorted({*_USUAL_BASES, *(base * factor for factor in _BASE_FACTORS)}))
        yield self._fitted(with_scale, _SCALES)
        if kinds := set(self._golden.declared.values("rope_type")) - {"default"}:
            with self._setting(("attention_scaling",), 1.0):
                fault = f"does not apply the reference's {kinds.pop()} RoPE scaling"
                unscaled = with_frequencies(fault, lambda _, powers: base**powers)
            yield unscaled
        elif whole := max(self._golden.declared.values("max_position_embeddings"), default=0):
            tried = itertools.product(_YARN_FACTORS, (whole // each for each in _YARN_SHORTER))
            yield min(itertools.starmap(with_yarn, tried), key=self._error)

    def _epsilons(self) -> Iterator[Tried]:
        def with_epsilon(value: float) -> Tried:
            with self._setting(("variance_epsilon", "eps"), value):
                return self._run(f"has an epsilon of {value:.3g} in its norms, and the reference one of {own[0]:g}")

        if own := self._golden.declared.values(*EPSILON):
            yield self._fitted(with_epsilon, _EPSILONS)

    def _setting(self, names: Sequence[str], value: float) -> contextlib.ExitStack:
        """Sets these attributes for a while, in each of the reference's modules that has one."""
        stack = contextlib.ExitStack()
        for module, name in itertools.product(self._reference.model.modules(), names):
            if isinstance(old := getattr(module, name, None), float):
                stack.callback(setattr, module, name, old)
                setattr(module, name, value)
        return stack

    def _fitted(self, run: Callable[[float], Tried], grid: Sequence[float]) -> Tried:
        """The best value of the grid, refined by golden sections, and with no more digits than matter."""
        error = cache(lambda value: self._error(run(value)))
        at = min(range(len(grid)), key=lambda at: error(grid[at]))
        low, best, high = grid[max(at - 1, 0)], grid[at], grid[min(at + 1, len(grid) - 1)]
        for _ in range(_REFINEMENTS):
            value = best * ((high if high / best > best / low else low) / best) ** _GOLDEN_SECTION
            if error(value) < error(best):
                low, best, high = (best, value, high) if value > best else (low, value, best)
            else:
                low, high = (low, value) if value > best else (value, high)
        short = (float(f"{best:.{digits}g}") for digits in (1, 2, 3))
        return run(next((value for value in short if error(value) <= 1.2 * error(best)), best))

    def _caches(self, kinds: Sequence[CacheType]) -> Iterator[Tried]:
        plain = self._run("")
        error = self._error(plain)

        def run(kind: CacheType, kernels: Kernels) -> Tried:
            with RoundingAttention(kernels):
                return self._run(f"keeps {kind.name}")

        for kind in kinds:
            with contextlib.suppress(ValueError):  # its heads are not whole blocks
                yield (first := run(kind, kind.layouts[0]))
                moved = np.concatenate(
                    [position_errors(x - plain.sketches[name]) for name, x in first.sketches.items()]
                )
                if 1 / _SAME_SIZE < rms(moved) / error < _SAME_SIZE:
                    yield from (run(kind, layout) for layout in kind.layouts[1:])


class _Cast(Kernels):
    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self._dtype = dtype

    def round_attention(self, left: Floats, right: Floats, *, of_values: bool) -> tuple[Floats, Floats]:
        most = torch.finfo(self._dtype).max
        return left, torch.from_numpy(right).clamp(-most, most).to(self._dtype).float().numpy()


def _cache_types(of_engines: Sequence[str]) -> Iterator[CacheType]:
    for name, dtype in {"E4M3": torch.float8_e4m3fn, "E5M2": torch.float8_e5m2}.items():
        yield CacheType(f"its KV cache in FP8 ({name})", [_Cast(dtype)])
    for name in of_engines:
        with contextlib.suppress(ImportError):  # its engine's extra is not installed
            yield from pkgutil.resolve_name(name)
