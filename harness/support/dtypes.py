"""The dtypes that a cell can compute in, and how people spell them."""

import re

from harness.support.spelling import nearest

DTYPES = ("float32", "float16", "bfloat16", "int8", "int8_float32", "int8_float16", "int8_bfloat16")
# Two precisions that are no dtypes.
QUANTIZED = "quantized"  # a quantized file, computed with its engine's own kernels for its types
AS_SERVED = "served"  # whatever a running server computes in, until it has been asked
QUANTIZED_KEY = "int8"  # how case files, test ids and reports spell `QUANTIZED`
_ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
}


def parse_dtype(text: str) -> str:
    parts = text.strip().lower().removeprefix("torch.").split("_")
    dtype = "_".join(_ALIASES.get(part, part) for part in parts)
    if re.match(r"[it]?q\d", dtype):
        raise ValueError(f"{text!r} is a file's type, and no dtype. To run a quantized file as it is, write int8.")
    if dtype not in DTYPES:
        raise ValueError(f"{text!r} is not a dtype. {nearest(text, DTYPES)}")
    return dtype


def dtype_name(precision: str) -> str:
    """A precision as users spell it under `dtypes`."""
    return QUANTIZED_KEY if precision == QUANTIZED else precision


def precision_name(file_type: str, precision: str) -> str:
    """A cell's precision for people, such as "Q4_K_M" or "Q4_K_M in float32"."""
    if not file_type:
        return "as served" if precision == AS_SERVED else dtype_name(precision)
    is_as_stored = precision in (QUANTIZED, AS_SERVED) or _ALIASES.get(file_type.lower()) == precision
    return file_type if is_as_stored else f"{file_type} in {precision}"
