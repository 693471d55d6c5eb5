"""One file for arrays and their description: safetensors, with JSON and a checksum in its header."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from harness.support.errors import HarnessError
from harness.support.files import write_atomically

Arrays = Mapping[str, NDArray[Any]]


class Damaged(Exception):
    """The file is not as it was written."""


def save(path: Path, *, version: int, description: Any, arrays: Arrays) -> None:
    write_atomically(path, as_bytes(version=version, description=description, arrays=arrays))


def as_bytes(*, version: int, description: Any, arrays: Arrays) -> bytes:
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    text = json.dumps(description, separators=(",", ":"))
    header = {"format": str(version), "description": text, "sha256": _checksum(text, arrays)}
    return safetensors.numpy.save(arrays, metadata=header)


def load(path: Path, *, version: int) -> tuple[int, Any, Arrays]:
    """The file's own format, which is `version` or an earlier one, and its contents."""
    try:
        with safetensors.safe_open(path, "np") as file:
            header = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        found, text, checksum = int(header["format"]), header["description"], header["sha256"]
    except (safetensors.SafetensorError, OSError, KeyError, ValueError, TypeError) as error:
        raise Damaged(f"it cannot be read ({error})") from error
    if found > version:
        raise HarnessError(f"{path} has format {found}, and this release reads up to {version}. Upgrade it.")
    if checksum != _checksum(text, arrays):
        raise Damaged("its checksum does not match")
    return found, json.loads(text), arrays


def _checksum(text: str, arrays: Arrays) -> str:
    total = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        total.update(f"{name} {array.dtype.str} {array.shape}".encode())
        total.update(array.tobytes())
    return total.hexdigest()
