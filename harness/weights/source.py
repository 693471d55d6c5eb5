"""Named tensors, read a block of rows at a time: a checkpoint's, a rounding of those, or an artifact's."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from harness.golden.checksums import Checksums
from harness.golden.sketch import Floats, Ids
from harness.support.blocks import row_blocks
from harness.weights.types import TensorType

Rows = slice | Ids
EVERY_ROW = slice(None)


@dataclass(frozen=True, kw_only=True, eq=False)
class Tensor:
    """A matrix with one row for each output, or a vector, whose rows are its values."""

    name: str
    shape: tuple[int, ...]
    type: TensorType
    read: Callable[[Rows], Floats]  # in float32
    is_lookup: bool = False  # an embedding, which tells it from a copy that serves as the output layer
    file: str = ""  # where an artifact has several files that each hold a copy
    axes: tuple[int, ...] = ()  # as it is stored, where a row is a whole matrix
    first_row: int = 0  # of the stored tensor, where this is a part of it
    # Of a merged adapter's tensor: what merging in half precision makes of it, by the name of each way to do that.
    half_merges: Mapping[str, "Tensor"] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        """0 for a vector."""
        return self.shape[1] if len(self.shape) > 1 else 0

    @property
    def size(self) -> int:
        return self.rows * (self.width or 1)

    @property
    def is_stack(self) -> bool:
        """Whether each row is a matrix: an expert's, or a head's."""
        return len(self.axes) == 3 and min(self.axes[1:]) > 1

    @cached_property
    def is_zero(self) -> bool:
        return not any(self.read(rows).any() for rows in row_blocks(self.rows, self.width, 1 << 16))

    def taking(self, rows: Ids) -> "Tensor":
        shape, kind = (len(rows), *self.shape[1:]), self.type.of_rows(rows)
        return replace(self, shape=shape, type=kind, first_row=int(rows[0]), read=lambda own: self.read(rows[own]))

    def as_row(self) -> "Tensor":
        return replace(self, shape=(1, self.size), read=lambda rows: self.read(EVERY_ROW).reshape(1, -1)[rows])

    def as_vector(self) -> "Tensor":
        if not self.width:
            return self
        return replace(self, shape=(self.size,), axes=(), read=lambda rows: self.read(EVERY_ROW).ravel()[rows])


def spread_rows(rows: int, count: int) -> Ids:
    """Up to `count` of that many rows, evenly spread, and at least one."""
    return np.unique(np.linspace(0, rows - 1, min(max(count, 1), rows)).astype(int))


def by_share_done(tensors: Collection[Tensor], share_done: Callable[[float], None]) -> Iterator[Tensor]:
    """Yields the tensors, and after each tells the share of all their values that is done."""
    total = sum(tensor.size for tensor in tensors) or 1
    for tensor, done in zip(tensors, accumulate(tensor.size for tensor in tensors), strict=True):
        yield tensor
        share_done(done / total)


class WeightSource:
    @property
    def folds_batch_norms(self) -> bool:
        """Whether each has been folded into the convolution before it."""
        return False

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """The tensors by name. Tied names give one object. Raises `Unsupported` for a scheme that cannot be read."""
        raise NotImplementedError

    def near(self, wanted: Tensor) -> Iterable[Tensor]:
        """The tensors among which to look for this one of the reference's: those of its layer, where that is known."""
        return self.tensors.values()

    def smoothable(self) -> Iterable[tuple[str, str]]:
        """Each norm and matrix between which its converter can move scales, as SmoothQuant does."""
        return ()

    def factors(self, wanted: Tensor, config: Any) -> Floats | None:
        """What the converter multiplies each row of this tensor of the reference's by, if anything."""
        return None


class ChecksummedSource(WeightSource):
    """A source that is stored in the types that goldens have checksums for. It is judged without the reference."""

    def checksums(self, tensor: Tensor) -> Checksums:
        """A checksum of each row's bytes, as they are stored."""
        raise NotImplementedError


class RoundedSource(WeightSource):
    """Another source's tensors, each rounded to the type that `type_of` gives it. One with no type is left out."""

    def __init__(self, source: WeightSource, type_of: Callable[[Tensor], TensorType | None]) -> None:
        self._source, self._type_of = source, type_of

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        given = self._source.tensors
        rounded = {tensor: _rounded(tensor, kind) for tensor in set(given.values()) if (kind := self._type_of(tensor))}
        return {name: rounded[tensor] for name, tensor in given.items() if tensor in rounded}


def _rounded(tensor: Tensor, kind: TensorType) -> Tensor:
    if kind.by_rows:
        return replace(tensor, type=kind, read=lambda rows: kind.rounded(tensor.read(rows)))
    return replace(tensor, type=kind, read=lambda rows: _rounded_whole(tensor, kind)[rows])


@lru_cache(1)
def _rounded_whole(tensor: Tensor, kind: TensorType) -> Floats:
    return kind.rounded(tensor.read(EVERY_ROW))
