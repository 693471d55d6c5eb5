"""ggml's tensor types: how far each moves a weight, and how it is made."""

import copy
from collections.abc import Callable
from functools import reduce

import gguf
import numpy as np

from harness.engines.llama_cpp import binding
from harness.engines.llama_cpp.file import FLOAT_TYPES, tensor_types
from harness.golden.sketch import Floats, Ids
from harness.weights.rounding_tests import RUN, off_the_nearest_step, out_of_order
from harness.weights.source import Rows, spread_rows
from harness.weights.types import BUILT_IN, TensorType, rows_where

# As a share of a tensor's norm, by the start of the type's name. docs/figures.md has what sound tensors reach.
_BOUNDS = {"Q8": 0.015, "Q6": 0.035, "Q5_K": 0.065, "Q5": 0.09, "Q4_K": 0.13, "Q4": 0.18, "Q3": 0.27, "Q2": 0.48}
_BOUNDS |= {"IQ4": 0.15, "IQ3": 0.33, "IQ2": 0.56, "MXFP4": 0.22, "NVFP4": 0.2, "F8": 0.1}
_LOOSEST = 0.8  # one bit a weight, and the ternary types
_BOUNDS = {"Q2_0": 0.95} | _BOUNDS  # it is made for weights that were trained to three levels
CASTS = {kind: BUILT_IN[dtype] for kind, dtype in FLOAT_TYPES.items()}
_SOURCES = ("F32", "F16", "BF16", "Q8_0")  # what the file that was quantized may have been stored in
_NEVER_CALIBRATED = ("Q8_0", "MXFP4", "TQ1_0", "TQ2_0", "Q2_0", "F8_E4M3")  # these ignore an importance matrix
_SIMPLE = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", *_NEVER_CALIBRATED)  # the others search for their scales
_SEARCHED_ROWS = 32  # searching for scales is slow, so only these rows are quantized again
_TIE = 0.1  # two quantizers may round a tie either way, which leaves equal errors
# The types on which each test of rounding was measured to hold. For a grid: its steps, and their bytes in a block.
_GRIDS = {"Q2_K": (3, 16, 80), "Q3_K": (7, 0, 96), "Q4_K": (15, 16, 144), "Q5_K": (31, 16, 176), "Q6_K": (63, 0, 192)}
_ORDERED = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS")
_LATTICES = ("IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_CACHED_VALUES = 1 << 17  # worked on at once, so that they stay in the CPU's cache


class GgmlType(TensorType):
    by_rows = True
    content: Callable[[Rows], np.ndarray] | None = None  # gives the bytes of a stored tensor's rows

    def __init__(self, kind: str, *, calibrated: bool = False) -> None:
        """`calibrated`: an importance matrix guided the quantizer."""
        self._kind, self._calibrated = kind, calibrated and kind not in _NEVER_CALIBRATED
        self.name, self.deterministic = FLOAT_TYPES.get(kind, kind), kind in CASTS
        bounds = (bound for start, bound in _BOUNDS.items() if kind.startswith(start))
        self.bound = CASTS[kind].bound if kind in CASTS else next(bounds, _LOOSEST)
        self.block, self.has_white_error = block_of(kind) if block_of(kind) > 1 else 0, kind in _LATTICES

    def rounded(self, rows: Floats) -> Floats:
        """Rounds with ggml's own quantizer, and no importance matrix."""
        if self._kind in CASTS:
            return CASTS[self._kind].rounded(rows)
        (code, block, size), rows = tensor_types()[self._kind], np.ascontiguousarray(rows, np.float32)
        content = np.empty((len(rows), rows.shape[1] // block * size), np.uint8)
        binding.library().ggml_quantize_chunk(code, rows.ctypes.data, content.ctypes.data, 0, *rows.shape, None)
        return dequantize(content, self._kind)

    def of_rows(self, rows: Ids) -> "GgmlType":
        part = copy.copy(self)
        if content := self.content:
            part.content = lambda own: content(rows[own])
        return part

    def changed_rows(self, expected: Floats, values: Floats) -> list[int] | None:
        if self._kind in CASTS:
            # A converter rounds once. A quantizer may copy what it was given into another float type.
            sources = ("F32",) if self._kind == "F32" else CASTS
            return min((rows_where(values != self._from(source, expected)) for source in sources), key=len)
        if np.array_equal(values, expected):
            return []  # the checkpoint is in this type already
        # A user's own backend names no build, so there is no quantizer to run again.
        if self._calibrated or not binding.has_build() or _needs_importance_matrix(self._kind):
            return None
        if self._kind in _GRIDS:
            return None  # its grid is the sharper test, and the quicker
        sample = spread_rows(len(expected), _SEARCHED_ROWS)
        shares = {x: float(np.mean(self._from(x, expected[sample]) == values[sample])) for x in _SOURCES}
        best = max(shares.values())
        if self._kind not in _SIMPLE:
            # Builds differ in the last place, which turns a search in a few blocks. Other weights turn most.
            return [] if best == 1 else None if best > 0.5 else list(range(len(expected)))
        # The sample need not tell two sources apart.
        changed = []
        for source in (x for x in _SOURCES if shares[x] == best):
            again = self._from(source, expected)
            wrong = again != values
            errors = [np.abs(x[wrong] - expected[wrong]) for x in (again, values)]
            wrong[wrong] = ~np.isclose(errors[0], errors[1], rtol=_TIE, atol=0)
            changed.append(rows_where(wrong))
            if not changed[-1]:
                break
        return min(changed, key=len)

    def rows_off_the_grid(self, expected: Floats, values: Floats, first_row: int) -> list[int] | None:
        if self._kind not in _GRIDS or not self.content:
            return None
        step, wrong = max(1, _CACHED_VALUES // expected.shape[1]), list[int]()
        sources: list[tuple[str, ...]] = [*((x,) for x in _SOURCES), ("F16", "Q8_0"), ("BF16", "Q8_0")]
        for start in range(0, len(expected), step):
            rows = slice(start, min(start + step, len(expected)))
            ends, missed = self._ends(self.content(slice(first_row + rows.start, first_row + rows.stop))), {}
            for source in sources:
                given = reduce(lambda each, kind: stored_as(kind, each), source, expected[rows])
                missed[source] = rows_where(off_the_nearest_step(given, values[rows], ends, _GRIDS[self._kind][0]))
                if not missed[source]:
                    break
            # The source that fits these rows best is tried first on the next ones.
            sources.insert(0, sources.pop(sources.index(min(missed, key=lambda each: len(missed[each])))))
            wrong += [start + row for row in missed[sources[0]]]
        return wrong

    def rows_out_of_order(self, expected: Floats, values: Floats) -> list[int]:
        return rows_where(out_of_order(expected, values)) if self._kind in _ORDERED else []

    def _ends(self, content: np.ndarray) -> tuple[Floats, Floats]:
        """The two ends of each run's grid: what it would read as with every bit of its steps cleared, and set."""
        _, first, last = _GRIDS[self._kind]
        blocks, ends = np.array(content).reshape(len(content), -1, _sizes(self._kind)[1]), []
        for byte in (0, 255):
            blocks[..., first:last] = byte
            ends.append(dequantize(blocks.reshape(content.shape), self._kind)[:, ::RUN])
        return ends[0], ends[1]

    def _from(self, source: str, rows: Floats) -> Floats:
        return self.rounded(GgmlType(source).rounded(rows))


def has_only_a_bound(kind: str, *, calibrated: bool) -> bool:
    """Whether a tensor can neither be quantized again nor be held to a test of its rounding."""
    is_guided = calibrated or kind.startswith("IQ1") or kind == "IQ2_XXS"
    return is_guided and kind not in (*CASTS, *_NEVER_CALIBRATED, *_GRIDS, *_ORDERED, *_LATTICES)


def block_of(kind: str) -> int:
    return _sizes(kind)[0]


def _sizes(kind: str) -> tuple[int, int]:
    """The weights in a block, and its bytes."""
    return tensor_types()[kind][1:]


def dequantize(content: np.ndarray, kind: str) -> Floats:
    """By the build's own function where there is one: it is several times as fast as the gguf package's."""
    (block, size), content = _sizes(kind), np.ascontiguousarray(content)
    if binding.has_build() and (function := binding.dequantizer(kind)):
        values = np.empty((*content.shape[:-1], content.shape[-1] // size * block), np.float32)
        function(content.ctypes.data, values.ctypes.data, values.size)
        return values
    if kind not in gguf.GGMLQuantizationType.__members__:
        raise NotImplementedError(kind)
    with np.errstate(all="ignore"):
        return np.asarray(gguf.quants.dequantize(content, gguf.GGMLQuantizationType[kind]))


def _needs_importance_matrix(kind: str) -> bool:
    return kind.startswith("IQ1") or bool(binding.library().ggml_quantize_requires_imatrix(tensor_types()[kind][0]))


def stored_as(kind: str, values: Floats) -> Floats:
    if kind in CASTS:
        return CASTS[kind].rounded(values)
    blocks = np.ascontiguousarray(values).reshape(-1, block_of(kind))
    return dequantize(gguf.quants.quantize(blocks, gguf.GGMLQuantizationType[kind]), kind).reshape(values.shape)
