"""A reader for each scheme's tensors. A format's own library dequantizes wherever it does so on a CPU, in float32."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from harness.golden.sketch import Floats
from harness.weights.grids import E2M1, FP4, FP8, WHOLE, GridType, by_groups, integers, microscaled, table, unsigned
from harness.weights.schemes.base import Format, Scheme
from harness.weights.schemes.compressed import MXFP4, NVFP4, PACKED, UNPACKED, CompressedTensors
from harness.weights.schemes.mlx import Mlx
from harness.weights.schemes.modelopt import ModelOpt
from harness.weights.schemes.native import AutoRound, BitsAndBytes, NativeAwq, NativeFp8, NativeGptq
from harness.weights.source import Rows

Parts = dict[str, Any]  # one module's tensors, by the rest of their names. A reader takes out those that it uses.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of 8 outputs lies
# bitsandbytes rounds the scales to 8 bits after it has used them. This is its widest step, as a share of their range.
_NESTED_STEP = 2.0**-6
_MLX_SLACK = 2.0**-7  # it rounds a group's scale and bias to bfloat16 after it has used them


@dataclass(frozen=True, eq=False)
class Stored:
    shape: tuple[int, int]
    kind: GridType
    whole: Callable[[], Any]
    bits: int
    layout: str = ""  # as a `Format` names it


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


def _compressed_tensors(parts: Parts, declared: Format | None, scheme: Scheme) -> Stored:
    if "weight_packed" in parts and parts["weight_packed"].dtype == torch.uint8:
        divisor, scales = parts.pop("weight_global_scale", None), parts.pop("weight_scale")
        layout = MXFP4 if scales.dtype == torch.uint8 else "FP4 with no global scale" if divisor is None else NVFP4
        matrix = _fp4(parts.pop("weight_packed"), scales, 1 if divisor is None else 1 / divisor, declared)
        return replace(matrix, layout=layout)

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

    return Stored((rows, columns), kind, whole, bits, UNPACKED if packed is None else PACKED)


def _fp8(parts: Parts, declared: Format | None, scheme: Scheme) -> Stored:
    name = "weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"
    steps, scales = parts.pop("weight"), parts.pop(name)
    if not steps.is_floating_point():
        raise ValueError(f"its weights are {steps.dtype}")
    kind = _grid(FP8, steps.shape, _from_exponents(scales) if scales.dtype == torch.uint8 else scales, None, declared)
    return Stored(tuple(steps.shape), kind, lambda: _times_scales(kind, steps), 8, f"FP8 with a {name}")


def _fp4(packed: Any, scales: Any, whole_scale: Any, declared: Format | None) -> Stored:
    """Two values a byte, the first in its low bits. MXFP4 has its scales as exponents, and NVFP4 in FP8."""
    is_mx, shape = scales.dtype == torch.uint8, (len(packed), 2 * packed.shape[1])
    scales = _from_exponents(scales) if is_mx else scales.float() * whole_scale
    kind = _grid(microscaled(FP4) if is_mx else FP4, shape, scales, None, declared)

    def whole() -> Any:
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
        return _times_scales(kind, torch.tensor(E2M1)[codes.int()])

    return Stored(shape, kind, whole, 4)


def _from_exponents(scales: Any) -> Any:
    return torch.exp2(scales.float() - 127)


def _modelopt(parts: Parts, declared: Format | None, scheme: Scheme) -> Stored:
    if parts["weight"].dtype != torch.uint8:
        return _fp8(parts, declared, scheme)
    return _fp4(parts.pop("weight"), parts.pop("weight_scale"), parts.pop("weight_scale_2"), declared)


def _mlx(parts: Parts, declared: Format | None, scheme: Scheme) -> Stored:
    """Each row is one stream of bits, the lowest first. A weight is its value times a scale, plus a bias."""
    content, scales = parts.pop("weight").view(torch.uint8), parts.pop("scales")
    group = (declared.group if declared else (1, scheme.config["group_size"]))[1]
    if "biases" not in parts:
        is_nvfp4 = 2 * content.shape[1] == 16 * scales.shape[1]
        return _fp4(content, scales.view(torch.float8_e4m3fn) if is_nvfp4 else scales, 1, declared)
    shape = len(content), group * scales.shape[1]
    bits, rest = divmod(8 * content.shape[1], shape[1])
    if rest or not 1 < bits <= 8:
        raise ValueError(f"its rows are not whole groups of {group}")
    zeros = torch.nan_to_num(-parts.pop("biases").float() / scales.float(), 0, 0, 0)
    kind = replace(_grid(unsigned(bits), shape, scales, zeros, declared), symmetric=False, slack=_MLX_SLACK)

    def whole() -> Any:
        each = np.unpackbits(content.numpy(), axis=1, bitorder="little").reshape(*shape, bits)
        return _times_scales(kind, torch.from_numpy(np.packbits(each, axis=-1, bitorder="little")[..., 0]))

    return Stored(shape, kind, whole, bits)


def _auto_round(parts: Parts, declared: Format | None, scheme: Scheme) -> Stored:
    assert isinstance(scheme, AutoRound)
    return (_awq if scheme.layout == "awq" else _gptq)(parts, declared, scheme)


def _unpacked(words: Any, bits: int) -> Any:
    """The unsigned values of each int32, lowest bits first, on a new last axis."""
    return ((words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)) & (1 << bits) - 1).to(torch.int16)


def _gptq(parts: Parts, declared: Format | None, scheme: Scheme) -> Stored:
    assert isinstance(scheme, NativeGptq | AutoRound)
    words, zeros, scales, groups = (
        parts.pop("qweight"),
        parts.pop("qzeros"),
        parts.pop("scales"),
        parts.pop("g_idx", None),
    )
    bits = 32 * zeros.shape[1] // words.shape[1]
    if bits not in (2, 4, 8):
        raise ValueError(f"its values have {bits} bits")
    shape, middle = (words.shape[1], 32 * len(words) // bits), 1 << bits - 1
    # The first layout stores each zero point less one.
    zeros = (_unpacked(zeros, bits).flatten(1).T + (scheme.layout == "gptq")) % (1 << bits) - middle
    kind = _grid(integers(bits), shape, scales.T, zeros, declared, groups if scheme.config.get("desc_act") else None)
    return Stored(shape, kind, lambda: _times_scales(kind, _unpacked(words.T, bits).flatten(1) - middle), bits)


def _awq(parts: Parts, declared: Format | None, scheme: Scheme) -> Stored:
    def unpacked(words: Any) -> Any:
        return _unpacked(words, 4)[..., _AWQ_ORDER].flatten(1).T - 8

    words, zeros, scales = parts.pop("qweight"), parts.pop("qzeros"), parts.pop("scales")
    kind = _grid(integers(4), shape := (8 * words.shape[1], len(words)), scales.T, unpacked(zeros), declared)
    return Stored(shape, kind, lambda: _times_scales(kind, unpacked(words)), 4)


def _bitsandbytes(parts: Parts, declared: Format | None, scheme: Scheme) -> Stored:
    from bitsandbytes import functional

    steps = parts.pop("weight")
    if "SCB" in parts:
        largest, _ = parts.pop("SCB"), parts.pop("weight_format", None)
        kind = _grid(integers(8), steps.shape, largest / 127, None, declared)
        return Stored(tuple(steps.shape), kind, lambda: functional.int8_vectorwise_dequant(steps, largest), 8)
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
    return Stored((rows, columns), kind, lambda: functional.dequantize_4bit(steps, state), 4)


# For each scheme: what the name of a quantized module's tensor has in it, and the reader.
READERS: dict[type[Scheme], tuple[tuple[str, ...], Callable[[Parts, Format | None, Scheme], Stored]]] = {
    CompressedTensors: ((".weight_scale",), _compressed_tensors),
    NativeFp8: ((".weight_scale",), _fp8),
    NativeGptq: ((".qweight",), _gptq),
    NativeAwq: ((".qweight",), _awq),
    AutoRound: ((".qweight",), _auto_round),
    BitsAndBytes: ((".weight.absmax", ".SCB"), _bitsandbytes),
    ModelOpt: ((".weight_scale",), _modelopt),
    Mlx: ((".scales",), _mlx),
}
