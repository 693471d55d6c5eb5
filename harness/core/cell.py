"""A cell: one variant, in one precision, on one layout of ranks, with as much of the model as is run."""

from dataclasses import dataclass, field
from enum import StrEnum

from harness.core.parallel import ONE_RANK, Layout, Parallel
from harness.support.dtypes import dtype_name


class Scope(StrEnum):
    """How much of the model a cell examines."""

    FILES = "files"  # no model is run
    SAMPLE = "sample"  # one token of one prompt, which is enough to settle a doubt about a large model's files
    FIRST_LAYERS = "first layers"  # where the whole model does not fit in float32
    WHOLE = "whole"


@dataclass(frozen=True)
class Cell:
    """A cell is the same cell in any scope."""

    variant: str
    precision: str  # a dtype, `QUANTIZED` or `AS_SERVED`
    layout: Layout = ONE_RANK
    scope: Scope = field(default=Scope.WHOLE, compare=False)
    layers: int = field(default=0, compare=False)  # how many, for `FIRST_LAYERS`

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    @property
    def parallel(self) -> Parallel | None:
        return self.layout.parallel

    @property
    def dtype(self) -> str:
        """Its precision as case files, test ids and reports spell it."""
        return dtype_name(self.precision)

    @property
    def id(self) -> str:
        return f"{self.variant}-{self.dtype}-{self.layout.id}"

    @property
    def in_float32(self) -> "Cell":
        return Cell(self.variant, "float32")

    @property
    def on_one_rank(self) -> "Cell":
        return Cell(self.variant, self.precision)
