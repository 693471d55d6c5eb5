"""Judges a matrix on a grid: by each weight's level, by its output on real inputs, and by the range of those inputs."""

import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.core.finding import OUTPUT, Finding, checked, not_examined, note
from harness.golden.sketch import Floats
from harness.support.blocks import map_blocks
from harness.weights.comparison import TensorComparison
from harness.weights.grids import FP8, WHOLE, GridType, InputRounding, Moves, plainly_rounded
from harness.weights.measures import compare_by_value
from harness.weights.source import Tensor
from harness.weights.types import rows_where

# docs/figures.md has what sound checkpoints reach.
OUTPUT_MULTIPLE = 2  # of the output error of plain rounding
WEIGHT_MULTIPLE = 4  # of its error in the weights themselves, which calibration trades for a better output
GAIN = 0.9  # with less output error than this share of plain rounding's, weights were moved on purpose
CLIPS, TOO_WIDE = 0.5, 16  # a stored range of activations, against the real one
HARM = 2  # of the error with the real range
_BLOCK, _BLOCK_ROWS = 1 << 21, 128  # a stretch has whole groups of rows
_PACKED = 8  # values in a word


@dataclass(frozen=True)
class SeenInputs:
    """What a layer of the reference takes, on the user's prompts."""

    rows: Floats  # of some tokens
    low: Floats  # of each column, over all tokens
    high: Floats

    def divided_by(self, scales: Floats) -> "SeenInputs":
        return SeenInputs(self.rows / scales, self.low / scales, self.high / scales)


def compare_on_grid(
    name: str, stored: Tensor, expected: Tensor, seen: SeenInputs | None, name_part: Callable[[list[int]], str]
) -> TensorComparison:
    """`settle_calibration` has to follow, once all of a model's matrices are compared."""
    kind = stored.type
    assert isinstance(kind, GridType)

    def measure(blocks: slice) -> tuple[list[int], Floats, Floats]:
        rows = slice(blocks.start * height, min(blocks.stop * height, stored.rows))
        values, wanted, (scales, zeros) = stored.read(rows), expected.read(rows), kind.scales(rows)
        plain = plainly_rounded(wanted, kind.levels, kind.group, symmetric=kind.symmetric) - wanted
        allowed = np.abs(kind.levels.rounded(wanted, scales, zeros) - wanted) + kind.scale_step
        missed = np.abs(values - wanted) > allowed + kind.slack * (np.abs(wanted) + np.abs(zeros * scales))
        arrays = (wanted, plain, values - wanted)
        sums = [(x * x).sum(axis=1) for x in (*arrays, *(x @ seen.rows.T if seen else x for x in arrays))]
        return [rows.start + row for row in rows_where(missed)], missed.any(axis=0), np.array(sums, np.float64)

    height = stored.rows if kind.group[0] == WHOLE else _BLOCK_ROWS
    missed_rows, missed_columns, sums = zip(
        *map_blocks(measure, -(-stored.rows // height), height * stored.width, _BLOCK), strict=True
    )
    with np.errstate(all="ignore"):
        by_row = np.hstack(sums)
        norm, plain, _, output, plain_output, own_output = np.sqrt(by_row.sum(axis=1)) + 1e-30
        # GPTQ moves some rows by several times their norm, so a moved row is wrong only if its output is too.
        moved = np.minimum(
            *(np.sqrt(y / np.maximum(x, 0.01 * np.median(x) + 1e-30)) for x, y in (by_row[:3:2], by_row[3::2]))
        )
    bounded = copy.copy(kind)
    bounded.bound = min(kind.bound, WEIGHT_MULTIPLE * plain / norm + kind.slack)
    compared = compare_by_value(name, replace(stored, type=bounded), expected, name_part)
    unrounded = [row for rows in missed_rows for row in rows]
    return replace(
        compared,
        unrounded_rows=len(unrounded),
        part=compared.part or (name_part(unrounded) if unrounded else ""),
        moves=kind.moves,
        worst_moved_row=(int(moved.argmax()), float(moved.max()) if seen else 0),
        has_a_rounded_column=not np.any(missed_columns, axis=0).all(),
        output_error=float(own_output / output),
        plain_output_error=float(plain_output / output),
        on_real_inputs=seen is not None,
        has_an_input_scale=bool(kind.inputs and kind.inputs.scale is not None),
        fault=_wrong_order(stored, expected) if compared.error > kind.bound else _wrong_range(kind.inputs, seen),
    )


def settle_calibration(tensors: Sequence[TensorComparison]) -> list[TensorComparison]:
    """Weights may be off their nearest levels only where a calibrated scheme has moved them."""
    on_grids = [x for x in tensors if x.plain_output_error]
    has_gained = bool(on_grids) and statistics.median(x.output_error / x.plain_output_error for x in on_grids) < GAIN
    off_their_levels = sum(x.unrounded_rows > 0 for x in on_grids)
    like_gptq = 2 * sum(x.has_a_rounded_column for x in on_grids) > len(on_grids)

    def settled(tensor: TensorComparison) -> TensorComparison:
        if not tensor.plain_output_error:
            return tensor
        moves = Moves(tensor.moves)
        if not off_their_levels:
            moves = Moves.NOT  # whatever its tool could have done
        elif moves is Moves.NOT and has_gained and 2 * off_their_levels > len(on_grids):
            moves = Moves.GPTQ if like_gptq else Moves.FREELY
        # GPTQ rounds its first column plainly, and moves the others to make up for those before them.
        may_be_off = moves is Moves.FREELY or (moves is Moves.GPTQ and tensor.has_a_rounded_column)
        fault, multiple = tensor.fault, tensor.output_error / tensor.plain_output_error
        if not fault and multiple > OUTPUT_MULTIPLE and (tensor.on_real_inputs or moves is Moves.NOT):
            fault = f"errs {multiple:.2g} times as much as plain rounding in its format would"
        if moves is not Moves.NOT:
            tensor = replace(tensor, worst_row=tensor.worst_moved_row[0], worst_row_error=tensor.worst_moved_row[1])
        return replace(tensor, moves=moves, unrounded_rows=0 if may_be_off else tensor.unrounded_rows, fault=fault)

    return list(map(settled, tensors))


def _wrong_order(stored: Tensor, expected: Tensor) -> str:
    """Formats pack their values along a row or along a column."""
    rows, columns = (size // _PACKED * _PACKED for size in (min(stored.rows, _BLOCK_ROWS), stored.width))
    values, wanted = (tensor.read(slice(0, rows))[:, :columns] for tensor in (stored, expected))
    for own, due in ((values, wanted), (values.T, wanted.T)):
        own, due = (x.reshape(-1, _PACKED) / (np.linalg.norm(x) or 1) for x in (own, due))
        likeness = _PACKED * own.T @ due  # of each place in a word to each
        if likeness.max(axis=1).min() > 0.5 and (likeness.argmax(axis=1) != np.arange(_PACKED)).any():
            return "has its packed values in the wrong order"
    return ""


def _wrong_range(rounding: InputRounding | None, seen: SeenInputs | None) -> str:
    if not (rounding and seen) or rounding.scale is None:
        return ""
    fault = range_fault(rounding, seen.rows, float(seen.low.min()), float(seen.high.max()))
    return fault and f"has an input scale that {fault}"


def range_fault(rounding: InputRounding, rows: Floats, low: float, high: float) -> str:
    """Holds a stored scale to the real activations: a sample of them, and their whole range."""
    best, ends = rounding.spanning(low, high), rounding.reach
    said = f"it covers {ends[0]:.3g} to {ends[1]:.3g}, and the real values lie in {low:.3g} to {high:.3g}"
    if best.scale and not (rounding.scale or 0) <= TOO_WIDE * best.scale:
        return f"is far too wide: {said}"
    covered = (min(ends[1], high) - max(ends[0], low)) / (high - low) if high > low else 1
    rows = np.r_[rows.ravel(), low, high].astype(np.float32)
    own, least = (np.linalg.norm(each(rows) - rows) for each in (rounding, best))
    return f"clips: {said}" if covered < CLIPS and own > HARM * least else ""


def compare_cache_scale(name: str, scales: Sequence[InputRounding], seen: SeenInputs | None) -> TensorComparison:
    """Holds the scale of a layer's cached keys or values to the real ones. There is one, or one for each head."""
    compared = TensorComparison(name=name, rows=1, width=1, scales_a_cache=True, on_real_inputs=seen is not None)
    if not seen:
        return compared
    for rounding, heads in zip(scales, np.array_split(np.arange(len(seen.low)), len(scales)), strict=True):
        low, high = float(seen.low[heads].min()), float(seen.high[heads].max())
        # An uncalibrated FP8 cache has a scale of 1, which loses nothing where it is wide enough.
        is_plain = rounding.levels is FP8 and rounding.scale == 1 and max(-low, high) <= FP8.high
        if not is_plain and (fault := range_fault(rounding, seen.rows[:, heads], low, high)):
            return replace(compared, fault=fault)
    return compared


def items_of_grids(tensors: Sequence[TensorComparison]) -> Iterator[Finding]:
    """Which test the matrices had, and how much it can hide."""
    by_test: dict[tuple[str, bool], list[TensorComparison]] = {}
    for tensor in (tensor for tensor in tensors if tensor.scales_a_cache):
        yield checked(tensor.name, "weights") if tensor.on_real_inputs else _without_inputs(tensor.name)
    for tensor in (tensor for tensor in tensors if tensor.plain_output_error):
        by_test.setdefault((tensor.moves, tensor.on_real_inputs), []).append(tensor)
        if tensor.has_an_input_scale:
            name = f"the input scale of {tensor.name}"
            yield checked(name, "weights") if tensor.on_real_inputs else _without_inputs(name)
    for (moves, on_real_inputs), own in by_test.items():
        count = f"{len(own)} quantized {'matrix' if len(own) == 1 else 'matrices'}"
        limit = OUTPUT_MULTIPLE * statistics.median(tensor.plain_output_error for tensor in own)
        output = f"to {OUTPUT_MULTIPLE} times the output error of plain rounding"
        if moves == Moves.NOT:
            said = f"Each weight of {count} was held to its nearest level"
        elif on_real_inputs:
            said = f"Calibration has moved the weights of {count}, so each was held {output}"
            said += ", and its first column to rounding" if moves == Moves.GPTQ else ""
            said += f". That can hide a change of {limit:.0%} in a layer's output"
        else:
            yield _without_inputs(f"the output error of {count}")
            continue
        smoothed = (
            "; scales that were moved between layers were taken out first" if any(x.smoothed for x in own) else ""
        )
        yield note(f"{said}{smoothed}.")


def _without_inputs(name: str) -> Finding:
    """Under --static no layer has inputs, which is the user's choice. Stacked experts have none in any run."""
    gap = not_examined(
        name,
        "checking it needs that layer's real inputs, which this run does not have",
        advice="The harness cannot check it.",
        gap="calibration",
    )
    return replace(gap, checked_by=(OUTPUT,))


def cache_name(layer: int, *, of_values: bool) -> str:
    return f"the scale of layer {layer}'s cached {'values' if of_values else 'keys'}"
