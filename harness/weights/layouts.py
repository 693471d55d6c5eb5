"""Where a converter put the values of one of the reference's tensors, and the way there and back.

A tensor is compared in the artifact's arrangement, where its blocks are whole, and read back in the reference's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from harness.golden.sketch import Floats, Ids
from harness.weights.source import Rows, Tensor
from harness.weights.types import BFLOAT16, FLOAT16, TensorType, rows_where


@dataclass(frozen=True)
class Transform:
    """What a converter does to each value before it stores it."""

    stored: Callable[[Floats], Floats]
    restored: Callable[[Floats], Floats]


def _negative_exponential(values: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.asarray(-np.exp(values))


def _logarithm(values: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return np.asarray(np.log(-values))


def scaled_by(factor: float) -> Transform:
    return Transform(lambda values: values * np.float32(factor), lambda values: values / np.float32(factor))


PLUS_ONE = Transform(lambda values: values + 1, lambda values: values - 1)  # for a norm that multiplies by 1 + w
DECAY = Transform(_negative_exponential, _logarithm)  # for a state's A_log


@dataclass(frozen=True, eq=False)
class Lines:
    """A stored row that is a matrix: some lines of one of this shape, which may have been transposed first."""

    shape: tuple[int, int]
    transposed: bool
    taken: Ids | slice

    def of(self, rows: Floats) -> Floats:
        """A view of the rows as matrices, with a line for each of the stored one's."""
        matrices = rows.reshape(len(rows), *self.shape)
        return matrices.swapaxes(1, 2) if self.transposed else matrices


@dataclass(frozen=True, eq=False)
class Piece:
    """Rows of a stored tensor that hold a part of one of the reference's."""

    stored: Tensor
    rows: Ids  # for each stored row, the reference's rows that it is made of
    lines: Lines | None = None  # none where it is those rows as they are
    transform: Transform | None = None

    def compared(self, reference: Tensor) -> tuple[Tensor, Tensor]:
        """The stored rows, and the reference's values as the converter had them before it rounded them."""

        def read(rows: Rows) -> Floats:
            numbers = self.rows[rows]
            values = reference.read(as_slice(numbers.ravel()))
            if self.lines:
                values = self.lines.of(values.reshape(len(numbers), -1))[:, self.lines.taken]
            values = values.reshape(len(numbers), *self.stored.shape[1:])
            return self.transform.stored(values) if self.transform else values

        stored = replace(self.stored, type=_Transformed(self.stored.type)) if self.transform else self.stored
        return stored, replace(reference, shape=stored.shape, read=read)

    def read(self, rows: Rows) -> Floats:
        values = self.stored.read(rows)
        return self.transform.restored(values) if self.transform else values

    def write(self, rows: Ids, values: Floats) -> None:
        """Fills in its part of `values`, which are these rows of the reference's tensor."""
        places = np.searchsorted(self._sorted[0], rows).clip(max=self.rows.size - 1)
        if not (own := self._sorted[0][places] == rows).any():
            return
        stored_rows, within = np.divmod(self._sorted[1][places[own]], self.rows.shape[1])
        if self.rows.shape[1] == 1 and isinstance(stretch := as_slice(np.flatnonzero(own)), slice):
            self._write_lines(as_slice(stored_rows), values[stretch, None])
            return
        needed, which = np.unique(stored_rows, return_inverse=True)
        block = np.zeros((len(needed), self.rows.shape[1], values.shape[1]), np.float32)
        block[which, within] = values[own]  # another piece may have filled in other lines
        self._write_lines(needed, block)
        values[own] = block[which, within]

    def _write_lines(self, stored_rows: Rows, block: Floats) -> None:
        """`block` has, for each of these stored rows, the reference's rows that it is made of."""
        target = self.lines.of(block.reshape(len(block), -1)) if self.lines else block
        taken = self.lines.taken if self.lines else slice(None)
        target[:, taken] = self.read(stored_rows).reshape(len(block), -1, target.shape[2])

    @cached_property
    def _sorted(self) -> tuple[Ids, Ids]:
        order = self.rows.ravel().argsort()
        return self.rows.ravel()[order], order


@dataclass(frozen=True, eq=False)
class Placement:
    """One copy of a reference's tensor in an artifact."""

    pieces: Sequence[Piece]
    rearranged: bool = False  # its order was found from its values, so only the engine's output shows it to be right

    @property
    def stored(self) -> Tensor:
        return self.pieces[0].stored

    def read_back(self, reference: Tensor) -> Tensor:
        """The stored values, laid out as the reference's. Rows that the converter has dropped are the reference's."""
        first, numbers = self.pieces[0], np.arange(reference.rows)
        if len(self.pieces) == 1 and not first.lines and np.array_equal(first.rows, numbers[:, None]):
            return replace(first.stored, read=first.read)
        is_whole = sum(piece.stored.size for piece in self.pieces) == reference.size

        def read(rows: Rows) -> Floats:
            shape = (len(numbers[rows]), reference.width or 1)
            values = np.empty(shape, np.float32) if is_whole else reference.read(rows).reshape(shape).copy()
            for piece in self.pieces:
                piece.write(numbers[rows], values)
            return values if reference.width else values[:, 0]

        return replace(first.stored, shape=reference.shape, axes=reference.axes, read=read, type=self._type())

    def _type(self) -> TensorType:
        coarsest, kind = max((piece.stored.type for piece in self.pieces), key=lambda x: x.bound), TensorType()
        kind.name, kind.bound, kind.round_inputs = coarsest.name, coarsest.bound, coarsest.round_inputs
        return kind


def in_place(stored: Tensor, transform: Transform | None = None) -> Placement:
    return Placement([Piece(stored, np.arange(stored.rows)[:, None], transform=transform)])


def as_slice(numbers: Ids) -> Rows:
    """Evenly spaced rows are read without a copy."""
    step = int(numbers[1] - numbers[0]) if len(numbers) > 1 else 1
    if len(numbers) and step > 0 and (np.diff(numbers) == step).all():
        return slice(int(numbers[0]), int(numbers[-1]) + 1, step)
    return numbers


class _Transformed(TensorType):
    """The converter's arithmetic need not be ours to the last place, and it may be done in half precision."""

    def __init__(self, kind: TensorType) -> None:
        self.name, self.deterministic, self.by_rows, self.block = (
            kind.name,
            kind.deterministic,
            kind.by_rows,
            kind.block,
        )
        self.bound = max(kind.bound, 4e-3)

    def changed_rows(self, expected: Floats, values: Floats) -> list[int] | None:
        if not self.deterministic:
            return None
        step = np.select(
            [half.rounded(values) == values for half in (BFLOAT16, FLOAT16)], [2.0**-8, 2.0**-10], 2.0**-21
        )
        return rows_where(np.abs(values - expected) > step * np.abs(expected) + 2.0**-24)
