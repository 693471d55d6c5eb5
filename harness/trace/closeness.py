"""How near one of an artifact's tensors is to the reference's, where its rounding is not known beforehand."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Closeness:
    name: str  # in the reference
    rows: int
    width: int  # 0 for a vector, whose rows are its values
    dtype: str = ""  # as the artifact stores it; none where nothing in the artifact resembles it
    non_finite: int = 0
    bound: float = 0  # the most that its type's rounding makes of `error`
    error: float = 0  # relative to the reference's norm
    slope: float = 1  # of the stored values against the reference's
    residual: float = 0  # the error with that slope divided out
    worst_row: int = 0
    worst_row_error: float = 0
    # How many rows are not what the type's quantizer makes of the reference's. None where that cannot be redone.
    changed_rows: int | None = None
    first_changed_row: int = 0
    deterministic: bool = False  # the rounding is the same in every tool, so any changed row is a fault
