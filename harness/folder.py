"""Reads a CTranslate2 folder without loading it. Only `model.bin` says how weights are stored."""

import contextlib
import math
import shutil
import struct
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from harness.errors import HarnessError
from harness.files import read_json, write_json

_DTYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")
_TASKS = {
    "TransformerSpec": "encoder-decoder",
    "TransformerDecoderSpec": "decoder",
    "TransformerEncoderSpec": "encoder",
    "WhisperSpec": "speech",
}
_OLDEST_BINARY_VERSION = 4  # the first that names each tensor's type


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    offset: int
    size: int


@dataclass(frozen=True)
class Folder:
    path: Path
    spec: str
    tensors: dict[str, Tensor]
    config: dict[str, Any]

    @property
    def task(self) -> str:
        return _TASKS.get(self.spec, self.spec)

    @property
    def stored(self) -> tuple[str, ...]:
        """The types of the weights. Scalars and quantization scales are float32 in every folder."""
        return tuple(
            sorted(
                {
                    tensor.dtype
                    for name, tensor in self.tensors.items()
                    if tensor.shape and tensor.dtype != "int32" and not name.endswith("_scale")
                }
            )
        )

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def embedding_width(self) -> int:
        name = min(name for name in self.tensors if "/embeddings" in name and name.endswith("/weight"))
        return self.tensors[name].shape[-1]

    def content(self, name: str) -> NDArray[np.uint8]:
        """A tensor's bytes, mapped and not read."""
        tensor = self.tensors[name]
        return np.memmap(self.path / "model.bin", np.uint8, "r", tensor.offset, tensor.size)

    def flag(self, name: str) -> bool:
        return name in self.tensors and bool(self.content(name).any())

    def adds_to_source(self, token: str) -> bool:
        """Whether the engine itself adds "bos" or "eos" to each source. Old folders say so in model.bin."""
        return bool(self.config.get(f"add_source_{token}")) or self.flag(f"with_source_{token}")

    def vocabulary(self, side: str = "target") -> list[str]:
        for stem in ("vocabulary", "shared_vocabulary", f"{side}_vocabulary"):
            if (path := self.path / f"{stem}.json").exists():
                return list(read_json(path))
            if (path := self.path / f"{stem}.txt").exists():
                return path.read_bytes().decode().removesuffix("\n").split("\n")
        raise HarnessError(f"{self.path} has no vocabulary file. Copy the whole folder, or convert again.")


def read_folder(path: Path) -> Folder:
    if not path.is_dir():
        raise HarnessError(f"There is no folder {path}. Give the folder that the converter wrote.")
    weights = path / "model.bin"
    if not weights.is_file():
        raise HarnessError(
            f"{path} is not a CTranslate2 folder: it has no model.bin. Give the folder that the converter wrote."
        )
    try:
        with weights.open("rb") as file:
            spec, tensors = _read_index(file)
    except (struct.error, ValueError, IndexError) as error:
        raise HarnessError(f"{weights} is cut short or damaged. Copy it again, or convert the model again.") from error
    config = path / "config.json"
    return Folder(path, spec, tensors, read_json(config) if config.exists() else {})


def with_config(folder: Folder, changes: Mapping[str, Any], destination: Path) -> Path:
    """The folder with other values in its config.json. Its other files are linked, not copied."""
    write_json(destination / "config.json", folder.config | dict(changes))
    for path in folder.path.resolve().iterdir():
        if path.name != "config.json":
            (destination / path.name).symlink_to(path)
    return destination


@contextlib.contextmanager
def without_added_tokens(folder: Folder) -> Iterator[Path]:
    """The folder, set to add nothing to a source. Prompts have their special tokens, and random ids need none."""
    if not (added := [token for token in ("bos", "eos") if folder.adds_to_source(token)]):
        yield folder.path
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = with_config(folder, {f"add_source_{token}": False for token in added}, Path(scratch))
        if flags := [name for token in added if folder.flag(name := f"with_source_{token}")]:
            (path / "model.bin").unlink()
            with Path(shutil.copyfile(folder.path / "model.bin", path / "model.bin")).open("r+b") as file:
                for name in flags:
                    file.seek(folder.tensors[name].offset)
                    file.write(bytes(folder.tensors[name].size))
        yield path


def _read_index(file: BinaryIO) -> tuple[str, dict[str, Tensor]]:
    def number(code: str) -> int:
        return int(struct.unpack(code, file.read(struct.calcsize(code)))[0])

    def text() -> str:
        return file.read(number("<H"))[:-1].decode()

    if number("<I") < _OLDEST_BINARY_VERSION:
        raise ValueError("unknown binary version")
    spec, _revision = text(), number("<I")
    tensors = {}
    for _ in range(number("<I")):
        name = text()
        shape = tuple(number("<I") for _ in range(number("<B")))
        dtype, size = _DTYPES[number("<B")], number("<I")
        tensors[name] = Tensor(shape, dtype, file.tell(), size)
        file.seek(size, 1)
    number("<I")  # the count of aliases follows the last tensor, unless the file was cut
    return spec, tensors
