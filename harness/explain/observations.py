"""What the steps of `explain` return."""

from dataclasses import dataclass, field
from typing import Any

from harness.golden.sketch import Floats

Row = dict[str, list[int]]  # a request's prompt, target and token types
Varied = tuple[tuple[str, Any, Any], dict[str, Floats]]  # a config's key with its two values, and the sketches


@dataclass(frozen=True, kw_only=True)
class Shrunk:
    """The smallest input that still fails."""

    rows: list[Row]  # one batch
    entries: list[str]  # where the rows come from
    wrong_row: int = 0
    before: list[Row] = field(default_factory=list)  # to be served first
    raised: str = ""  # the kind of exception, where that is the fault
    error: float = 0  # before it was shrunk
    first_row: float | None = None  # its error, where the batch is one request twice and the second goes wrong
    onset: float = 0  # at the shortest length that fails
    shorter: float | None = None  # the error with one token less
    length: int = 0
    past: str = ""  # the model's own limit at that length
    mode: str = ""
    limit: float = 0
    features: bytes = b""  # for speech, as a .npy file
