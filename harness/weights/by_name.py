"""A checkpoint's tensors beside the reference's, which have the same names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from harness.golden.head import HEAD_MODULE
from harness.golden.sketch import Floats
from harness.weights.calibrated import SeenInputs, compare_cache_scale, compare_on_grid
from harness.weights.comparison import TensorComparison, Unpaired
from harness.weights.grids import GridType, InputRounding
from harness.weights.measures import compare_by_value
from harness.weights.merges import compare_with_merges
from harness.weights.parts import part_name
from harness.weights.smoothing import Smoothing, find_smoothing
from harness.weights.source import EVERY_ROW, Rows, Tensor, WeightSource, by_share_done
from harness.weights.types import BFLOAT16, BUILT_IN, FLOAT16, FLOAT32, TensorType, rows_where

_ESTIMATED_SLACK = 0.08  # the most that estimated scales were seen to be off
_SMOOTHED_SLACK = 0.04  # the norm, the product and the quotient are each rounded to bfloat16
_HALF_STEP = 2.0**-7


class NamedSource(WeightSource):
    """Its `tensors` have the names and shapes of the reference's."""

    def parts(self, name: str) -> Sequence[Tensor]:
        """The matrices that were stored each by itself, and whose rows make up that tensor: experts, for one."""
        return [self.tensors[name]]

    def cache_scales(self) -> Mapping[str, Sequence[InputRounding]]:
        """How each layer's keys and values are rounded, under the names of `cache_name`."""
        return {}

    def remarks(self) -> Iterator[TensorComparison]:
        """Its tensors that the model does not take, and those that are not as its config says."""
        yield from ()


class NamedPairs(WeightSource):
    def __init__(self, reference: Mapping[str, Tensor], artifact: NamedSource, config: Any) -> None:
        self._reference, self._artifact, self._config = reference, artifact, config
        # The text model of a multimodal reference may have been saved alone.
        self._names = {x: x if x in artifact.tensors else x.replace("language_model.", "") for x in reference}
        self.is_merged = False  # the reference is: another merge of the same adapter may round differently
        self._parts = {
            name: _cut(
                _as_a_tool_kept(reference[name], stored),
                [self._unpadded(x, name) for x in artifact.parts(self._names[name])],
            )
            for name, stored in self.tensors.items()
        }
        self._pairs = {stored.name: (stored, wanted) for own in self._parts.values() for stored, wanted in own}

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        stored = self._artifact.tensors
        return {
            name: tensor
            for name, own in self._names.items()
            if own in stored and (tensor := self._unpadded(stored[own], name)).shape == self._reference[name].shape
        }

    def _unpadded(self, stored: Tensor, name: str) -> Tensor:
        """Tools pad the vocabulary, so that it divides by their ranks. The output shows whether such a row wins."""
        wanted = self._reference[name]
        is_of_tokens = wanted.shape[:1] == (getattr(self._config, "vocab_size", 0),)
        if not (is_of_tokens and stored.shape[1:] == wanted.shape[1:] and stored.shape[0] > wanted.shape[0]):
            return stored
        numbers = np.arange(wanted.rows)
        return replace(stored, shape=wanted.shape, read=lambda rows: stored.read(numbers[rows]))

    @cached_property
    def smoothing(self) -> Smoothing:
        if not any(isinstance(stored.type, GridType) for stored, _ in self._pairs.values()):
            return Smoothing()
        heads = getattr(self._config, "num_attention_heads", 0)
        return find_smoothing(
            self._pairs, getattr(self._config, "head_dim", 0) or (heads and self._config.hidden_size // heads)
        )

    def candidates(self, name: str) -> list[Tensor]:
        """The stored tensor that stands for one of the reference's, if there is one."""
        stored = self._artifact.tensors.get(self._names[name])
        return [stored] if stored and stored.size == self._reference[name].size else []

    def smoothed_reference(self) -> WeightSource:
        """The reference's tensors that the artifact has moved scales into or out of, with those scales."""
        source, moved = WeightSource(), {*self.smoothing.columns, *self.smoothing.rows, *self.smoothing.norms}
        source.tensors = {
            name: _joined(self._reference[name], [self.smoothing.applied(x.name, wanted) for x, wanted in own])
            for name, own in self._parts.items()
            if any(stored.name in moved for stored, _ in own)
        }
        return source

    def comparisons(
        self, share_done: Callable[[float], None] = lambda _: None, seen: Mapping[str, SeenInputs] | None = None
    ) -> Iterator[TensorComparison]:
        for stored in by_share_done([stored for stored, _ in self._pairs.values()], share_done):
            compare = partial(self._compared, stored, seen=(seen or {}).get(stored.name))
            yield compare_with_merges(self._pairs[stored.name][1], compare)
        for name, wanted in self._reference.items():
            if name not in self.tensors:
                unpaired = Unpaired.LEFT_OUT if name.startswith(("pooler.", HEAD_MODULE)) else Unpaired.MISSING
                yield TensorComparison(name=name, rows=wanted.rows, width=wanted.width, unpaired=unpaired)
        for name in self._artifact.tensors.keys() - self._names.values():
            extra = self._artifact.tensors[name]
            yield TensorComparison(name=name, rows=extra.rows, width=extra.width, unpaired=Unpaired.EXTRA)
        for name, scales in self._artifact.cache_scales().items():
            yield compare_cache_scale(name, scales, (seen or {}).get(name))
        yield from self._artifact.remarks()

    def _compared(self, stored: Tensor, wanted: Tensor, seen: SeenInputs | None) -> TensorComparison:
        name, kind, smoothing = stored.name, stored.type, self.smoothing
        expected, name_part = smoothing.applied(name, wanted), partial(part_name, wanted, config=self._config)
        is_smoothed = expected is not wanted
        if isinstance(kind, GridType):
            if is_smoothed:
                slack = _ESTIMATED_SLACK if name in smoothing.estimated else _SMOOTHED_SLACK
                stored = replace(stored, type=replace(kind, slack=slack))
            seen = seen.divided_by(smoothing.columns[name]) if seen and name in smoothing.columns else seen
            return replace(compare_on_grid(name, stored, expected, seen, name_part), smoothed=is_smoothed)
        if is_smoothed or self.is_merged:
            is_estimated = name.replace(".bias", ".weight") in smoothing.estimated
            stored = replace(
                stored, type=Recomputed(kind, _ESTIMATED_SLACK if is_estimated else _HALF_STEP * is_smoothed)
            )
        return compare_by_value(name, stored, expected, name_part)


class CastType(TensorType):
    """A checkpoint may have been loaded in one dtype and saved in another."""

    by_rows = True

    def __init__(self, dtype: str) -> None:
        self._own = BUILT_IN[dtype]
        self.name, self.bound = dtype, BFLOAT16.bound

    def changed_rows(self, expected: Floats, values: Floats) -> list[int]:
        if np.array_equal(expected, values):
            return []
        ways = [(self._own.rounded(x.rounded(expected)), values) for x in (FLOAT32, BFLOAT16, FLOAT16)]
        ways += [(expected, half.rounded(values)) for half in (BFLOAT16, FLOAT16)]  # the reference is the cast
        return min((rows_where(first != second) for first, second in ways), key=len)


class Recomputed(TensorType):
    """Values that a tool has worked out in its own way: to within `slack`, or else one step of their precision."""

    by_rows = True

    def __init__(self, kind: TensorType, slack: float) -> None:
        self.name, self.bound, self._slack = kind.name, max(kind.bound, slack), slack

    def changed_rows(self, expected: Floats, values: Floats) -> list[int]:
        halves = ((BFLOAT16, _HALF_STEP), (FLOAT16, 2.0**-10))
        steps = [step for half, step in halves for x in (expected, values) if np.array_equal(half.rounded(x), x)]
        typical = 0.1 * np.sqrt(np.mean(expected**2))  # a sum that nearly cancels keeps the error of its terms
        return rows_where(np.abs(values - expected) > max(2.0**-18, self._slack, *steps) * (np.abs(expected) + typical))


def _as_a_tool_kept(reference: Tensor, stored: Tensor) -> Tensor:
    """Where a norm multiplies by one plus its weight, llm-compressor holds that sum in half precision for a while."""
    if reference.width or "norm" not in reference.name or not reference.name.endswith(".weight"):
        return reference
    values = stored.read(EVERY_ROW)
    for half in (BFLOAT16, FLOAT16):
        if np.array_equal(values, half.rounded(half.rounded(1 + reference.read(EVERY_ROW)) - 1)):
            return replace(reference, read=stored.read)
    return reference


def _cut(reference: Tensor, parts: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each part with its rows of the reference's tensor, where that is all of its matrices one below the other."""
    if parts[0].shape == reference.shape:
        return [(replace(parts[0], name=reference.name), reference)]
    width = parts[0].width
    lines = reference.width // width  # in one of the reference's rows

    def part_of(whole: Tensor, part: Tensor, start: int) -> Tensor:
        def read(rows: Rows) -> Floats:
            first, last = start // lines, (start + part.rows - 1) // lines
            return whole.read(slice(first, last + 1)).reshape(-1, width)[start % lines :][: part.rows][rows]

        merges = {name: part_of(x, part, start) for name, x in whole.half_merges.items()}
        return replace(part, type=whole.type, read=read, half_merges=merges)

    starts = accumulate((part.rows for part in parts), initial=0)
    return [(part, part_of(reference, part, start)) for part, start in zip(parts, starts, strict=False)]


def _joined(reference: Tensor, parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1 and parts[0].shape == reference.shape:
        return parts[0]
    each, numbers = len(parts) // reference.rows, np.arange(reference.rows)

    def read(rows: Rows) -> Floats:
        if not each:
            return np.vstack([part.read(EVERY_ROW) for part in parts]).reshape(reference.shape)[rows]
        own = [np.vstack([x.read(EVERY_ROW) for x in parts[row * each :][:each]]).ravel() for row in numbers[rows]]
        return np.array(own)

    return replace(reference, read=read)
