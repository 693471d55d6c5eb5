"""The dtypes that a cell can compute in, and how people spell them."""

import re

from harness.support.spelling import nearest

DTYPES = ("float32", "float16", "bfloat16", "int8", "int8_float32", "int8_float16", "int8_bfloat16")
AS_SERVED = "served"  # the dtype of a running server's cell, until the server has been asked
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


def precision_name(file_type: str, dtype: str) -> str:
    """A cell's precision for people. "int8" is only the key of the cell that runs a quantized file as it is."""
    if not file_type:
        return dtype
    return (
        file_type
        if dtype in ("int8", AS_SERVED) or _ALIASES.get(file_type.lower()) == dtype
        else f"{file_type} in {dtype}"
    )
