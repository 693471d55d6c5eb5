"""Finds stored weights that are NaN or infinite. Quantizing at load absorbs them, so only the file shows them."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors
from numpy.typing import NDArray

from harness.support.errors import HarnessError
from harness.support.files import read_table

_BLOCK = 1 << 18  # values, so that a block stays in the CPU's cache
# A type's word, and the bits of its exponent: numpy has no bfloat16.
_EXPONENTS = {"float32": ("<u4", 0x7F800000), "float16": ("<u2", 0x7C00), "bfloat16": ("<u2", 0x7F80)}
_SAFETENSORS_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def count_non_finite(content: NDArray[np.uint8], dtype: str) -> int:
    if dtype not in _EXPONENTS:
        return 0
    word, exponent = _EXPONENTS[dtype]
    words = np.asarray(content).view(word)
    blocks = (words[start : start + _BLOCK] for start in range(0, len(words), _BLOCK))
    return sum(int(np.count_nonzero(block & exponent == exponent)) for block in blocks)


def non_finite_in_safetensors(path: Path) -> dict[str, int]:
    """The count of non-finite values by tensor, in a file or in all the files of a folder."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path] if path.suffix == ".safetensors" else []
    stored = (tensor for file in files for tensor in stored_in(file))
    counts = {name: count_non_finite(content, _SAFETENSORS_TYPES.get(dtype, "")) for name, dtype, content in stored}
    return {name: count for name, count in counts.items() if count}


def half_precision_of(folder: Path) -> str | None:
    """The half precision that transformers loads a checkpoint in: the config's, or else that of its first tensor."""
    config = read_table(folder / "config.json")
    if not (dtype := config.get("dtype") or config.get("torch_dtype")):
        kinds = (kind for file in sorted(folder.glob("*.safetensors")) for _, kind, _ in stored_in(file))
        dtype = {"F16": "float16", "BF16": "bfloat16"}.get(next((x for x in kinds if x in ("F32", "F16", "BF16")), ""))
    return dtype if dtype in ("float16", "bfloat16") else None


def is_cut_short(path: Path) -> bool:
    """Whether a safetensors file is shorter than its header says."""
    try:
        with safetensors.safe_open(path, "numpy"):
            return False
    except safetensors.SafetensorError as error:
        return "incomplete metadata" in str(error).lower() or "MetadataIncompleteBuffer" in str(error)


def stored_in(path: Path) -> Iterator[tuple[str, str, NDArray[np.uint8]]]:
    """The name, type and mapped bytes of each tensor in a safetensors file."""
    content = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    try:
        header = json.loads(content[8:start].tobytes())
    except ValueError as error:
        raise HarnessError(f"{path} is not a safetensors file, or is cut short. Copy it again.") from error
    for name, tensor in header.items():
        if name != "__metadata__":
            first, last = tensor["data_offsets"]
            yield name, tensor["dtype"], content[start + first : start + last]
