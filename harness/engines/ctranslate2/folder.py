"""Reads a CTranslate2 folder without loading it. Only `model.bin` says how weights are stored."""

import contextlib
import shutil
import struct
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from harness.support.errors import HarnessError
from harness.support.files import read_json, refuse_impostor, write_json

_DTYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")
_TASKS = {
    **dict.fromkeys(("TransformerSpec", "TransformerBase", "TransformerBig"), "encoder-decoder"),
    "TransformerDecoderSpec": "decoder",
    "TransformerEncoderSpec": "encoder",
    "WhisperSpec": "speech",
}
_BINARY_VERSIONS = range(2, 100)  # the first has no name for its kind of model, and a larger number is not one
_DTYPES_BY_SIZE = {4: "float32", 2: "int16", 1: "int8"}  # before binary version 4
ROPE_TABLES = ("rotary_scaling_long_factor", "rotary_scaling_short_factor")  # settings, as tensors
_DEFAULT_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@dataclass(frozen=True)
class FolderTensor:
    shape: tuple[int, ...]
    dtype: str
    offset: int
    size: int


@dataclass(frozen=True)
class Folder:
    path: Path
    spec: str
    tensors: dict[str, FolderTensor]
    config: dict[str, Any]
    binary_version: int
    aliases: dict[str, str]  # other names of its tensors

    @property
    def task(self) -> str:
        return _TASKS.get(self.spec, self.spec)

    @property
    def weights(self) -> list[str]:
        """The names of its tensors, without settings, special tokens and quantization scales."""
        return [name for name, x in self.tensors.items() if x.shape and not name.endswith(("_scale", "_token"))]

    @property
    def stored(self) -> tuple[str, ...]:
        return tuple(sorted({self.tensors[name].dtype for name in self.weights} - {"int32"}))

    @property
    def embedding_width(self) -> int:
        name = min(name for name in self.tensors if "/embeddings" in name and name.endswith("/weight"))
        return self.tensors[name].shape[-1]

    def content(self, name: str) -> NDArray[np.uint8]:
        """A tensor's bytes, mapped and not read."""
        tensor = self.tensors[name]
        return np.memmap(self.path / "model.bin", np.uint8, "r", tensor.offset, tensor.size)

    def scalar(self, name: str) -> Any:
        dtype = self.tensors[name].dtype.replace("bfloat", "uint") if name in self.tensors else None
        return self.content(name).view(dtype)[0] if dtype else None

    def flag(self, name: str) -> bool:
        return name in self.tensors and bool(self.content(name).any())

    def adds_to_source(self, token: str) -> bool:
        """Whether the engine itself adds "bos" or "eos" to each source. Old folders say so in model.bin."""
        return bool(self.config.get(f"add_source_{token}")) or self.flag(f"with_source_{token}")

    def special_tokens(self) -> dict[str, str | None]:
        """The special tokens, by the keys of config.json. Folders from before 3.0 have them in model.bin."""
        if self.binary_version >= 6:
            return {key: value for key, value in self.config.items() if key.endswith("_token")}
        tokens: dict[str, str | None] = {
            key: self.content(key).tobytes().decode() if key in self.tensors else default
            for key, default in _DEFAULT_TOKENS.items()
        }
        if self.task == "encoder-decoder":
            starts_with_bos = "with_target_bos" not in self.tensors or self.flag("with_target_bos")
            start = "bos_token" if starts_with_bos else "eos_token"
            tokens["decoder_start_token"] = None if self.flag("user_decoder_start_tokens") else tokens[start]
        return tokens

    def vocabulary_file(self, side: str = "target") -> Path:
        """The one that the engine reads."""
        stems = ("shared_vocabulary", f"{side}_vocabulary") if self.task == "encoder-decoder" else ("vocabulary",)
        for path in filter(Path.exists, (self.path / f"{stem}.{kind}" for stem in stems for kind in ("json", "txt"))):
            return path
        raise HarnessError(f"{self.path} lacks its {side} vocabulary. Copy the whole folder, or convert again.")

    def vocabulary(self, side: str = "target") -> list[str]:
        if (path := self.vocabulary_file(side)).suffix == ".json":
            tokens = read_json(path)
            if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
                raise HarnessError(f"{path} is not a list of tokens. Copy it again, or convert the model again.")
            return tokens
        refuse_impostor(path)
        lines = path.read_bytes().decode(errors="replace").removesuffix("\n").split("\n")
        # A token may itself end in a carriage return, so only a file in which all do is from Windows.
        return [line[:-1] for line in lines] if all(line.endswith("\r") for line in lines) else lines


def read_folder(path: Path) -> Folder:
    if not path.is_dir():
        raise HarnessError(f"There is no folder {path}. Give the folder that the converter wrote.")
    weights = path / "model.bin"
    if not weights.is_file():
        raise HarnessError(
            f"{path} is not a CTranslate2 folder: it has no model.bin. Give the folder that the converter wrote."
        )
    refuse_impostor(weights)
    try:
        with weights.open("rb") as file:
            version, spec, tensors, aliases = _read_index(file)
    except (struct.error, ValueError, LookupError) as error:
        raise HarnessError(f"{weights} is cut short or damaged. Copy it again, or convert the model again.") from error
    config = read_json(path / "config.json") if (path / "config.json").exists() else {}
    if not isinstance(config, dict):
        raise HarnessError(f"{path / 'config.json'} is not a JSON object. Copy it again, or convert the model again.")
    return Folder(path, spec, tensors, config, version, aliases)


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


def _read_index(file: BinaryIO) -> tuple[int, str, dict[str, FolderTensor], dict[str, str]]:
    def number(code: str) -> int:
        return int(struct.unpack(code, file.read(struct.calcsize(code)))[0])

    def text() -> str:
        return file.read(number("<H"))[:-1].decode()

    if (version := number("<I")) not in _BINARY_VERSIONS:
        raise ValueError("unknown binary version")
    spec, _revision = text(), number("<I")
    tensors = {}
    for _ in range(number("<I")):
        name = text()
        shape = tuple(number("<I") for _ in range(number("<B")))
        code, count = number("<B"), number("<I")
        dtype, size = (_DTYPES[code], count) if version >= 4 else (_DTYPES_BY_SIZE[code], code * count)
        tensors[name] = FolderTensor(shape, dtype, file.tell(), size)
        file.seek(size, 1)
    return version, spec, tensors, {text(): text() for _ in range(number("<I") if version >= 3 else 0)}
