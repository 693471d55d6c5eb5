"""What is measured of one tensor, for the judge."""

from dataclasses import dataclass
from enum import StrEnum

from harness.weights.types import FLOAT32


class Unpaired(StrEnum):
    MISSING = "missing"  # the artifact lacks it, or has other values in its place
    UNREAD = "unread"  # the artifact may have it, in a layout that is not known
    LEFT_OUT = "left out"  # a head, which an artifact may leave to its caller
    UNUSED = "unused"  # both checkpoints have it, and the model does not read it
    EXTRA = "extra"  # the artifact's, and like none of the reference's


@dataclass(frozen=True, kw_only=True)
class TensorComparison:
    """One of the reference's tensors beside the artifact's. Errors are shares of the reference's norm."""

    name: str  # in the reference
    rows: int
    width: int  # 0 for a vector, whose rows are its values
    unpaired: Unpaired | None = None
    dtype: str = ""  # as the artifact stores it
    non_finite: int = 0
    bound: float = 0  # the most that its type's rounding makes of `error`
    error: float = 0
    slope: float = 1  # of the stored values against the reference's
    residual: float = 0  # the error with that slope divided out
    worst_row: int = 0
    worst_row_error: float = 0
    # How many rows are not what the type's quantizer makes of the reference's. None where that cannot be told.
    changed_rows: int | None = None
    first_changed_row: int = 0
    deterministic: bool = False  # every tool rounds to its type alike, so any changed row is a fault
    on_its_grid: bool = False  # each weight is the nearest that its scales allow, which leaves no room for a slope
    unrounded_rows: int = 0  # that no quantizer can have made, whatever its scales
    wrong_blocks: int = 0  # zeroed, or further from the reference than zeros would be
    spectrum: float = 0
    # Where only a part is wrong: its rows in words, and its slope if that is what is wrong with it.
    part: str = ""
    part_rows: int = 0
    part_slope: float | None = None
    fault: str = ""  # one that was named as it was measured. It goes on from the tensor's name.
    # Of a matrix on a grid: the error of its output as a share of that output, and the same for plain rounding.
    output_error: float = 0
    plain_output_error: float = 0
    on_real_inputs: bool = False  # and not on white ones
    worst_moved_row: tuple[int, float] = (0, 0)  # and its error, by the lesser of its weights' and its output's
    has_a_rounded_column: bool = False
    moves: str = ""  # a `Moves`
    smoothed: bool = False  # scales were moved into it from another layer, or out of it
    has_an_input_scale: bool = False
    scales_a_cache: bool = False  # it is no weight, but the scale of a layer's cached keys or values
    guessed: bool = False  # the stored tensor is only the nearest one, and the graph link will not use its values
    rearranged: bool = False  # the order of its values was learned from them
    misplaced_as: str = ""  # the artifact's name for the wrong place that it stands in

    @property
    def size(self) -> int:
        return self.rows * (self.width or 1)

    @property
    def is_unread_and_rounded(self) -> bool:
        """Its stored values are not known, and its type is too coarse for the reference's own to serve."""
        return self.unpaired == Unpaired.UNREAD and self.bound > FLOAT32.bound
