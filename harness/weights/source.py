"""What an engine gives so that the reference can be run on an artifact's own weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.trace.sketch import Floats, Ids

Round = Callable[[Floats], Floats]

# A float type's rounding, as a share of a tensor's norm. float16's allows for values too small for it.
FLOAT_BOUNDS = {"float32": 1e-5, "float16": 1e-2, "bfloat16": 1e-2}


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One of the artifact's tensors, laid out as one of the reference's is: with a row for each output."""

    name: str
    dtype: str
    read: Callable[[Ids], Floats]  # these rows, in float32
    bound: float  # the most that its type's rounding moves it, as a share of its norm
    # Takes the reference's values and its own. Gives the rows that its quantizer would not have made, if it can tell.
    changed_rows: Callable[[Floats, Floats], Sequence[int] | None]
    deterministic: bool
    round_inputs: Round | None = None  # what the engine's kernels do to whatever is multiplied by it
    saturation: Round | None = None  # takes those inputs, and gives what 16-bit sums add to the product
    is_lookup: bool = False  # an embedding, which tells it from a copy that serves as the output layer
    file: str = ""  # where an artifact has several files that each hold a copy


class WeightReader:
    computes_in_float16 = False  # every activation is rounded

    def __init__(self, path: Path, config: Any, options: Mapping[str, Any]) -> None:
        """Takes the reference's config, and the variant's `load` table."""

    def candidates(self, name: str, shape: tuple[int, ...]) -> Iterator[Candidate]:
        """All that could be this tensor of the reference's. Their values decide."""
        raise NotImplementedError

    def round_attention(self, left: Floats, right: Floats, *, of_values: bool) -> tuple[Floats, Floats]:
        """What the kernels do to queries and transposed keys, or to attention weights and values."""
        return left, right


def to_float16(values: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return values.astype(np.float16).astype(np.float32)


def to_bfloat16(values: Floats) -> Floats:
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32)


def rows_where(wrong: Any) -> list[int]:
    return list(np.flatnonzero(wrong.reshape(len(wrong), -1).any(axis=1)).tolist())
