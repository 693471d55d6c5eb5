"""Gives a loaded reference an artifact's own weights.

Tensors are found by their values, and put where the reference has them. So one that the artifact holds in the
wrong place passes here, and fails the graph link.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.reference import rounding
from harness.trace.checksums import layer_of
from harness.trace.closeness import Closeness
from harness.trace.sketch import Floats
from harness.weights.source import Candidate, Round, WeightReader
from harness.wire.jobs import Rounding

_SAMPLED_ROWS = 16
_ALIKE = 0.6  # a cosine: one bit a weight keeps 0.8, and an unrelated matrix has 0
_SMALLEST_ROW = 0.1  # of the median row's norm: a dead row may be rounded to nothing


@contextlib.contextmanager
def applied(asked: Rounding, model: Any, seen: Callable[[Closeness], None] | None = None) -> Iterator[None]:
    """Replaces the weights for good. `seen` is told how near each tensor is."""
    reader: WeightReader = pkgutil.resolve_name(asked.reader)(Path(asked.artifact), model.config, asked.options)
    with contextlib.ExitStack() as stack:
        for name, module, weight in list(rounding.stored_tensors(model, tied=True)):
            if not isinstance(weight, torch.nn.Parameter):
                continue
            expected = np.ascontiguousarray(rounding.as_rows(module, weight.data).cpu().numpy())
            lookup = isinstance(module, torch.nn.Embedding)
            copies = _copies(reader.candidates(name, expected.shape), expected, lookup=lookup)
            for index, candidate in enumerate(copies):
                values = candidate.read(np.arange(len(expected)))
                if seen:
                    seen(closeness(name, candidate, expected, values))
                if index == 0:
                    rounding.replace_weight(module, name, torch.from_numpy(np.array(values, np.float32)))
            # Converters leave out heads and a vision tower, and biases that are all zero.
            if seen and not copies and layer_of(name) is not None and "vision" not in name and expected.any():
                seen(Closeness(name=name, rows=len(expected), width=_width(expected)))
            if asked.inputs_too and copies and copies[0].round_inputs and not lookup:
                stack.enter_context(module.register_forward_pre_hook(_rounding_hook(copies[0].round_inputs)))
            if asked.saturates and copies and copies[0].saturation and name.endswith("weight"):
                stack.enter_context(module.register_forward_hook(_adding_hook(copies[0].saturation)))
        if asked.inputs_too and reader.computes_in_float16:
            stack.enter_context(rounding.wide_products(model.half()))
        elif asked.inputs_too:
            stack.enter_context(_RoundingAttention(reader))
        yield


def _copies(candidates: Iterable[Candidate], expected: Floats, *, lookup: bool) -> list[Candidate]:
    """The nearest in each of the artifact's files, the nearest of all first."""
    rows = np.arange(len(expected))
    if expected.ndim > 1:
        rows = np.unique(np.linspace(0, len(expected) - 1, _SAMPLED_ROWS).astype(int))
    else:
        candidates = [each for candidate in candidates for each in (candidate, _less_one(candidate))]
    wanted, ranked = expected[rows].ravel().astype(np.float64), []
    for candidate in candidates:
        values = np.nan_to_num(candidate.read(rows).ravel().astype(np.float64), posinf=0, neginf=0)
        distance = float(np.linalg.norm(values - wanted))
        if distance == 0 or values @ wanted > _ALIKE * np.linalg.norm(values) * np.linalg.norm(wanted):
            ranked.append(((candidate.is_lookup != lookup, distance), candidate))
    ranked.sort(key=lambda pair: pair[0])
    nearest: dict[str, Candidate] = {}
    for (_, distance), candidate in ranked:
        # An encoder's file has norms that resemble the decoder's, and are no copies of them.
        if not nearest or distance <= candidate.bound * np.linalg.norm(wanted):
            nearest.setdefault(candidate.file, candidate)
    return list(nearest.values())


def _less_one(candidate: Candidate) -> Candidate:
    """Gemma's norms multiply by one plus their weight, and converters store the sum."""
    return replace(
        candidate,
        read=lambda rows: candidate.read(rows) - 1,
        bound=max(10 * candidate.bound, 1e-3),
        changed_rows=lambda expected, _: candidate.changed_rows(expected + 1, candidate.read(np.arange(len(expected)))),
    )


def closeness(name: str, candidate: Candidate, expected: Floats, values: Floats) -> Closeness:
    known = Closeness(name=name, rows=len(expected), width=_width(expected), dtype=candidate.dtype)
    if non_finite := values.size - int(np.count_nonzero(np.isfinite(values))):
        return replace(known, non_finite=non_finite)
    wanted, difference = expected.reshape(len(expected), -1), (values - expected).reshape(len(expected), -1)
    norms, errors, along = (
        np.einsum("ij,ij->i", first, second).astype(np.float64)
        for first, second in ((wanted, wanted), (difference, difference), (difference, wanted))
    )
    total = norms.sum() or 1.0
    by_row = np.sqrt(errors / np.maximum(norms, _SMALLEST_ROW**2 * (np.median(norms) or total / len(norms))))
    slope, changed = 1 + along.sum() / total, candidate.changed_rows(expected, values)
    return replace(
        known,
        bound=candidate.bound,
        error=float(np.sqrt(errors.sum() / total)),
        slope=float(slope),
        residual=float(np.linalg.norm(values / np.float32(slope or 1) - expected) / np.sqrt(total)),
        worst_row=int(by_row.argmax()),
        worst_row_error=float(by_row.max()),
        changed_rows=None if changed is None else len(changed),
        first_changed_row=int(changed[0]) if changed else 0,
        deterministic=candidate.deterministic,
    )


def _width(rows: Floats) -> int:
    return rows.shape[1] if rows.ndim > 1 else 0


def _rounding_hook(rounded: Round) -> Callable[[Any, tuple[Any, ...]], tuple[Any, ...]]:
    def hook(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (torch.from_numpy(rounded(inputs[0].cpu().numpy())).to(inputs[0]), *inputs[1:]) if inputs else inputs

    return hook


def _adding_hook(error: Round) -> Callable[[Any, tuple[Any, ...], Any], Any]:
    return lambda _, inputs, output: (
        output + torch.from_numpy(error(inputs[0].cpu().numpy())).to(output).view(output.shape)
    )


class _RoundingAttention(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Eager attention has the only products of two arrays with axes for the batch and the heads."""

    def __init__(self, reader: WeightReader) -> None:
        super().__init__()
        self._reader = reader

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("matmul", "__matmul__") and args[0].ndim == args[1].ndim == 4:
            left, right = (each.cpu().numpy() for each in args[:2])
            rounded = self._reader.round_attention(left, right, of_values=bool((left >= 0).all()))
            args = tuple(torch.from_numpy(each).to(args[0]) for each in rounded)
        return function(*args, **kwargs or {})
