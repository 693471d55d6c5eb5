"""Reads the matrices of a quantized checkpoint. A format's own library dequantizes wherever it runs on a CPU."""

import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from harness.golden.sketch import Floats
from harness.support.errors import HarnessError
from harness.weights import schemes
from harness.weights.grids import FP8, WHOLE, GridType, by_groups, integers, table
from harness.weights.schemes import Format, Scheme
from harness.weights.source import Rows, Tensor

Parts = dict[str, Any]  # one module's tensors, by the rest of their names
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of 8 outputs lies
# bitsandbytes rounds the scales to 8 bits after it has used them. This is its widest step, as a share of their range.
_NESTED_STEP = 2.0**-6
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class QuantizedMatrix:
    tensor: Tensor
    fault: str  # how it is not what the config says


@dataclass(frozen=True, eq=False)
class _Stored:
    shape: tuple[int, int]
    kind: GridType
    whole: Callable[[], Any]
    bits: int


def take_quantized(stored: dict[str, Any], scheme: Scheme) -> Iterator[QuantizedMatrix]:
    """Takes each quantized module's parts out of a checkpoint's tensors."""
    scheme.check_installed()
    marks, read = _READERS[type(scheme)]
    modules: dict[str, Parts] = {name[: name.index(x)]: {} for name in stored for x in marks if x in name}
    for name in list(stored):
        module = name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]
        if module in modules and not name.endswith(".bias"):
            modules[module][name.removeprefix(f"{module}.")] = stored.pop(name)
    for module, parts in modules.items():
        declared = scheme.format_of(module)
        try:
            matrix = read(parts, declared, scheme)
            kind = _with_inputs(replace(matrix.kind, moves=scheme.moves), declared, parts)
        except (LookupError, ValueError, RuntimeError, ArithmeticError) as error:
            raise HarnessError(f"The tensors of {module} are not those of {scheme.name} ({error!r}).") from error
        stored |= {f"{module}.{name}": x for name, x in parts.items()}  # what the reader has not taken
        tensor = Tensor(name=f"{module}.weight", shape=matrix.shape, type=kind, read=functools.partial(_rows, matrix))
        yield QuantizedMatrix(tensor, _unlike_the_config(matrix, kind, declared, scheme))


def _rows(matrix: _Stored, rows: Rows) -> Floats:
    with _ONE_AT_A_TIME:
        return _dequantized(matrix)[rows]


@functools.lru_cache(1)
def _dequantized(matrix: _Stored) -> Floats:
    return np.asarray(matrix.whole().float().contiguous().numpy())


def _with_inputs(kind: GridType, declared: Format | None, parts: Parts) -> GridType:
    if not (declared and declared.inputs):
        return kind
    names = [name for name in ("input_scale", "activation_scale") if name in parts and parts[name].numel() == 1]
    if not (declared.is_static and names):
        return replace(kind, inputs=declared.inputs)
    scale, zero = float(parts.pop(names[0])), float(parts.pop("input_zero_point", 0))
    return replace(kind, inputs=replace(declared.inputs, scale=scale, zero=zero))


def _unlike_the_config(matrix: _Stored, kind: GridType, declared: Format | None, scheme: Scheme) -> str:
    if not declared:
        return "is quantized, and quantization_config lists it among the layers that are not"
    if matrix.bits != declared.bits or (kind.levels is FP8) != declared.is_float:
        return f"is stored as {kind.name}, and quantization_config says {declared.bits} bits"
    if declared.is_static and not (kind.inputs and kind.inputs.scale is not None):
        return "has no input scale, and quantization_config says that it is stored"
    if isinstance(scheme, schemes.BitsAndBytes):
        return (
            ""
            if matrix.bits == 8 or kind.name == scheme.name
            else f"is {kind.name}, and quantization_config says {scheme.name}"
        )
    sides = [
        [min(side or size, size) for side, size in zip(x, matrix.shape, strict=True)]
        for x in (kind.group, declared.group)
    ]
    if sides[0] != sides[1]:
        return "has a scale for each {} × {} weights, and quantization_config says {} × {}".format(*sides[0], *sides[1])
    if declared.symmetric and not kind.symmetric:
        return "has zero points, and quantization_config says that it is symmetric"
    return (
        "has no zero points, and quantization_config says that it has" if _lacks_zeros(kind, declared, scheme) else ""
    )


def _lacks_zeros(kind: GridType, declared: Format, scheme: Scheme) -> bool:
    return isinstance(scheme, schemes.CompressedTensors) and kind.symmetric and not declared.symmetric


def _grid(
    levels: Any, shape: tuple[int, int], scales: Any, zeros: Any, declared: Format | None, groups: Any = None
) -> GridType:
    """The groups follow from the scales' shape. Only where the last one may be short does it take the config."""
    scales = scales.float().reshape(len(scales) if scales.ndim else 1, -1).numpy()
    sides = []
    for size, count, side in zip(shape, scales.shape, declared.group if declared else (0, 0), strict=True):
        sides.append(WHOLE if count == 1 < size else side if side and -(-size // side) == count else -(-size // count))
    columns = np.arange(shape[1]) // (sides[1] or shape[1]) if groups is None else groups.numpy()
    zeros = zeros.float().reshape(scales.shape).numpy() if zeros is not None and zeros.any() else None
    return GridType(
        levels, (sides[0], sides[1]), zeros is None, by_groups(scales, zeros, shape[0], (sides[0], sides[1]), columns)
    )


def _times_scales(kind: GridType, steps: Any) -> Any:
    scales, zeros = kind.scales(slice(None))
    return torch.from_numpy((steps.float().numpy() - zeros) * scales)


def _compressed_tensors(parts: Parts, declared: Format | None, scheme: Scheme) -> _Stored:
    from compressed_tensors.compressors import unpack_from_int32
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    scales, zeros, groups = (
        parts.pop("weight_scale"),
        parts.pop("weight_zero_point", None),
        parts.pop("weight_g_idx", None),
    )
    packed = parts.pop("weight_packed", None)
    steps = parts.pop("weight") if packed is None else None
    rows, columns = parts.pop("weight_shape").tolist() if steps is None else steps.shape
    bits = round(32 * packed.shape[1] / columns) if steps is None else declared.bits if declared else 8
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpack_from_int32(zeros, bits, scales.shape, packed_dim=0)
    kind = _grid(
        FP8 if steps is not None and steps.is_floating_point() else integers(bits),
        (rows, columns),
        scales,
        zeros,
        declared,
        groups,
    )

    def whole() -> Any:
        values = unpack_from_int32(packed, bits, torch.Size((rows, columns))) if steps is None else steps
        if groups is not None or kind.group[0] > 1:
            return _times_scales(kind, values)  # its releases differ on reordered groups, and on blocks that are short
        strategy = "group" if kind.group[1] else "channel" if kind.group[0] else "tensor"
        arguments = QuantizationArgs(strategy=strategy, group_size=kind.group[1] or None)
        return dequantize(values.float(), scales.float(), None if kind.symmetric else zeros, arguments)

    return _Stored((rows, columns), kind, whole, bits)


def _fp8(parts: Parts, declared: Format | None, scheme: Scheme) -> _Stored:
    steps, scales = (
        parts.pop("weight"),
        parts.pop("weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"),
    )
    kind = _grid(FP8, steps.shape, scales, None, declared)
    return _Stored(tuple(steps.shape), kind, lambda: _times_scales(kind, steps), 8)


def _unpacked(words: Any, bits: int) -> Any:
    """The unsigned values of each int32, lowest bits first, on a new last axis."""
    return ((words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)) & (1 << bits) - 1).to(torch.int16)


def _gptq(parts: Parts, declared: Format | None, scheme: Scheme) -> _Stored:
    assert isinstance(scheme, schemes.NativeGptq)
    words, zeros, scales, groups = (
        parts.pop("qweight"),
        parts.pop("qzeros"),
        parts.pop("scales"),
        parts.pop("g_idx", None),
    )
    bits = 32 * zeros.shape[1] // words.shape[1]
    shape, middle = (words.shape[1], 32 * len(words) // bits), 1 << bits - 1
    # The first layout stores each zero point less one.
    zeros = (_unpacked(zeros, bits).flatten(1).T + (scheme.layout == "gptq")) % (1 << bits) - middle
    kind = _grid(integers(bits), shape, scales.T, zeros, declared, groups if scheme.config.get("desc_act") else None)
    return _Stored(shape, kind, lambda: _times_scales(kind, _unpacked(words.T, bits).flatten(1) - middle), bits)


def _awq(parts: Parts, declared: Format | None, scheme: Scheme) -> _Stored:
    def unpacked(words: Any) -> Any:
        return _unpacked(words, 4)[..., _AWQ_ORDER].flatten(1).T - 8

    words, zeros, scales = parts.pop("qweight"), parts.pop("qzeros"), parts.pop("scales")
    kind = _grid(integers(4), shape := (8 * words.shape[1], len(words)), scales.T, unpacked(zeros), declared)
    return _Stored(shape, kind, lambda: _times_scales(kind, unpacked(words)), 4)


def _bitsandbytes(parts: Parts, declared: Format | None, scheme: Scheme) -> _Stored:
    from bitsandbytes import functional

    steps = parts.pop("weight")
    if "SCB" in parts:
        largest, _ = parts.pop("SCB"), parts.pop("weight_format", None)
        kind = _grid(integers(8), steps.shape, largest / 127, None, declared)
        return _Stored(tuple(steps.shape), kind, lambda: functional.int8_vectorwise_dequant(steps, largest), 8)
    state = functional.QuantState.from_dict(
        {name: parts.pop(name) for name in list(parts) if name.startswith("weight.")}, "cpu"
    )
    scale_step, (rows, columns) = 0.0, state.shape
    if state.nested:
        scale_step = _NESTED_STEP * float(state.state2.absmax.max())
        state.absmax = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
    state.nested, state.dtype, largest = False, torch.float32, state.absmax.float().numpy()

    def scales(own: Rows) -> tuple[Floats, float]:
        return largest[(np.arange(rows)[own, None] * columns + np.arange(columns)) // state.blocksize], 0

    kind = GridType(table(state.quant_type.upper(), state.code.tolist()), (1, state.blocksize), True, scales)
    kind = replace(kind, scale_step=scale_step)
    return _Stored((rows, columns), kind, lambda: functional.dequantize_4bit(steps, state), 4)


# For each scheme: what the name of a quantized module's tensor has in it, and the reader.
_READERS: dict[type[Scheme], tuple[tuple[str, ...], Callable[[Parts, Format | None, Scheme], _Stored]]] = {
    schemes.CompressedTensors: ((".weight_scale",), _compressed_tensors),
    schemes.NativeFp8: ((".weight_scale",), _fp8),
    schemes.NativeGptq: ((".qweight",), _gptq),
    schemes.NativeAwq: ((".qweight",), _awq),
    schemes.BitsAndBytes: ((".weight.absmax", ".SCB"), _bitsandbytes),
}
