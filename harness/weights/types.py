"""The types that weights are stored in, and what an engine's kernels do to activations."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.golden.sketch import Floats, Ids

Round = Callable[[Floats], Floats]
Encoded = tuple[NDArray[Any], NDArray[np.float32] | None]  # as a file has rows: their values, and a scale for each
BASE_DTYPE = "adapter_base_dtype"  # in the config of a merged adapter: its base's dtype, if that is a half precision


class IntegerProduct(NamedTuple):
    """A layer's product as an int8 kernel takes it. A CPU without VNNI adds its terms up in 16 bits."""

    inputs: Floats  # [positions, width], from 0 to 255
    weights: NDArray[Any]  # [outputs, width]
    scales: Floats  # what one unit of each output is worth


class TensorType:
    name: str
    bound: float  # the most that rounding moves a tensor, as a share of its norm
    deterministic = True  # every tool rounds to it alike, so any changed row is a fault
    by_rows = False  # any block of rows can be rounded and tested by itself
    block = 0  # how many weights share their scales, where that is less than a row
    has_white_error = False  # its quantizer's error has no pattern, once rows and columns are scaled
    # What the engine's kernels do to whatever is multiplied by a tensor of this type.
    round_inputs: Round | None = None
    round_outputs: Round | None = None  # and to the product
    integer_product: Callable[[Floats], IntegerProduct] | None = None

    def rounded(self, rows: Floats) -> Floats:
        raise NotImplementedError

    def of_rows(self, rows: Ids) -> "TensorType":
        """The type of a tensor that has only these rows of this one, for a type that knows its stored rows."""
        return self

    def changed_rows(self, expected: Floats, values: Floats) -> list[int] | None:
        """The rows of `values` that its quantizer would not make of `expected`. None where that cannot be told."""
        return rows_where(values != self.rounded(expected))

    def rows_off_the_grid(self, expected: Floats, values: Floats, first_row: int) -> list[int] | None:
        """The rows with a weight that is not the nearest that its own scales allow. None where that cannot be told.

        The arrays hold the tensor's rows from `first_row` on.
        """
        return None

    def rows_out_of_order(self, expected: Floats, values: Floats) -> list[int]:
        """The rows in which neighbours have changed places, for a type that keeps their order."""
        return []


class BuiltInType(TensorType):
    """A type that goldens have checksums for."""

    by_rows = True

    def encoded(self, rows: Floats) -> Encoded:
        raise NotImplementedError

    def decoded(self, content: NDArray[Any], scales: NDArray[np.float32] | None) -> Floats:
        return content.astype(np.float32, copy=False) if scales is None else content / scales[:, None]

    def rounded(self, rows: Floats) -> Floats:
        return self.decoded(*self.encoded(rows))


class FloatType(BuiltInType):
    def __init__(self, name: str, bound: float) -> None:
        self.name, self.bound = name, bound

    def encoded(self, rows: Floats) -> Encoded:
        with np.errstate(over="ignore"):
            return rows.astype(self.name, copy=False), None


class BFloat16Type(BuiltInType):
    """numpy has no such type, so it is kept as the upper half of a float32's bits."""

    name, bound = "bfloat16", 1e-2

    def encoded(self, rows: Floats) -> Encoded:
        bits = np.ascontiguousarray(rows, np.float32).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), None

    def decoded(self, content: NDArray[Any], scales: NDArray[np.float32] | None) -> Floats:
        return (content.astype(np.uint32) << 16).view(np.float32)


class Int8Type(BuiltInType):
    """Symmetric, with a scale for each row. A converter may load the checkpoint in half precision first."""

    name, bound = "int8", 3.6e-2  # it is under 0.01 for normal weights, and more with outliers

    def __init__(self, loaded_as: BuiltInType) -> None:
        self._loaded_as = loaded_as

    def encoded(self, rows: Floats) -> Encoded:
        rows = self._loaded_as.rounded(rows)
        largest = np.abs(rows).max(axis=1)
        with np.errstate(all="ignore"):
            scales = np.minimum(np.float32(127) / np.where(largest > 0, largest, 127), np.finfo(np.float32).max)
            return np.rint(rows * scales[:, None]).astype(np.int8), scales


FLOAT32 = FloatType("float32", 1e-5)
FLOAT16 = FloatType("float16", 1e-2)  # the bound allows for values that are too small for it
BFLOAT16 = BFloat16Type()
# By the names of `checksums.STORAGES`.
BUILT_IN: dict[str, BuiltInType] = {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16}
BUILT_IN |= {"int8": Int8Type(FLOAT32), "float16+int8": Int8Type(FLOAT16), "bfloat16+int8": Int8Type(BFLOAT16)}


class Kernels:
    """What an engine rounds as it computes, beyond the inputs of each tensor's products."""

    def __init__(self, *, in_float16: bool = False, in_int8: bool = False, gelu_by_tanh: bool = False) -> None:
        self.in_float16 = in_float16  # every activation is rounded
        self.in_int8 = in_int8  # each layer's input is rounded, with a scale for each position
        self.gelu_by_tanh = gelu_by_tanh  # also where the reference's is exact

    def round_attention(self, left: Floats, right: Floats, *, of_values: bool) -> tuple[Floats, Floats]:
        """Takes the queries and the transposed keys, or the attention weights and the values."""
        return left, right

    def output_rounding(self, type_name: str, width: int) -> Round | None:
        """What becomes of the product with a matrix of that type, whose sums have `width` terms."""
        return None


class CacheType(NamedTuple):
    """A way in which a server can store its KV cache."""

    name: str  # it goes on from "the server keeps"
    layouts: Sequence[Kernels]  # one for each order that its numbers may have


def rows_where(wrong: NDArray[np.bool_]) -> list[int]:
    return list(np.flatnonzero(wrong.reshape(len(wrong), -1).any(axis=1)).tolist())


def in_blocks(values: Floats, block: int = 32, steps: int = 127) -> Floats:
    """Rounds to whole steps on either side of zero, with a scale for each block of the last axis."""
    if values.shape[-1] % block:
        block = values.shape[-1]
    blocks = values.reshape(-1, block)
    step = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(steps)
    return np.asarray(np.rint(blocks / np.where(step > 0, step, 1)) * step).reshape(values.shape)
