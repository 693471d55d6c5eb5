"""Reads a GGUF file's header, and maps its tensors. `gguf.GGUFReader` takes seconds over a vocabulary."""

import math
import mmap
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.support.dtypes import QUANTIZED
from harness.support.errors import HarnessError
from harness.support.files import refuse_impostor
from harness.weights.finite import count_non_finite

MAGIC = b"GGUF"
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
ROPE_TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")  # settings, as tensors
STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")  # llama.cpp stops at the token of each
STALE_BUFFERS = (".attn.bias", ".attn.masked_bias")  # the causal masks of old GPT-2 checkpoints
_NEWER_TYPES = {"Q2_0": (42, 64, 18), "F8_E4M3": (43, 1, 1)}
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the types of token
_RANK = 4  # a type of pooling
STRING, ARRAY = 8, 9
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True, eq=False)
class GgufTensor:
    name: str
    type: str  # as ggml names it
    shape: tuple[int, ...]  # in numpy's order
    mapped: NDArray[np.uint8]

    @property
    def size(self) -> int:
        return self.mapped.size

    def content(self) -> NDArray[np.uint8]:
        """The bytes of each row."""
        return self.mapped.reshape(math.prod(self.shape[:-1]), -1)


@dataclass(frozen=True)
class Gguf:
    parts: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def vocabulary(self) -> list[str]:
        tokens: list[str] = self.metadata.get("tokenizer.ggml.tokens", [])
        if self.metadata.get("tokenizer.ggml.model") == "bert":
            # The converter marks the start of a word, where WordPiece marks its other pieces.
            kinds = self.token_types
            return [x if kinds[n] == CONTROL else x[1:] if x[:1] == "▁" else f"##{x}" for n, x in enumerate(tokens)]
        # In a SentencePiece vocabulary, the converter spells added tokens with real spaces.
        return [x.replace(" ", "▁") for x in tokens] if self.metadata.get("tokenizer.ggml.model") == "llama" else tokens

    @property
    def token_types(self) -> list[int]:
        given = list(self.metadata.get("tokenizer.ggml.token_type", []))
        return given + [NORMAL] * (len(self.metadata.get("tokenizer.ggml.tokens", [])) - len(given))

    @property
    def task(self) -> str:
        return "decoder" if self.metadata.get(f"{self.architecture}.attention.causal", True) else "encoder"

    @property
    def has_exact_gelu(self) -> bool:
        """Whether the architecture has the GELU of erf, which llama.cpp approximates by that of tanh."""
        return self.task == "encoder" or self.architecture in ("falcon", "gptneox", "mpt")

    @property
    def is_calibrated(self) -> bool:
        """Whether an importance matrix guided its quantizer."""
        return any(key.startswith("quantize.imatrix") for key in self.metadata)

    @property
    def has_experts(self) -> bool:
        return bool(self.metadata.get(f"{self.architecture}.expert_count"))

    @property
    def has_a_state(self) -> bool:
        """Whether some layers are recurrent."""
        return any(re.search(r"\.(ssm_|shortconv|time_mix)", name) for name in self.tensors)

    @property
    def has_a_classifier(self) -> bool:
        """Whether llama.cpp ranks with it. A file that names another pooling is an embedder."""
        return self.pooling == _RANK or (not self.pooling and any(name.startswith("cls.") for name in self.tensors))

    @property
    def pooling(self) -> int:
        return int(self.metadata.get(f"{self.architecture}.pooling_type", 0))

    @property
    def stored(self) -> list[str]:
        return sorted({FLOAT_TYPES.get(tensor.type, tensor.type) for tensor in self.tensors.values()})

    @property
    def production_dtype(self) -> str:
        """ggml rounds a product's other side to suit the weight's type. Even for float32 the cache is float16."""
        if set(self.stored) - set(FLOAT_TYPES.values()):
            return QUANTIZED
        return "bfloat16" if "bfloat16" in self.stored else "float16"

    def scale_of(self, tensor: GgufTensor) -> GgufTensor | None:
        """What llama.cpp multiplies this matrix's output by: one number, or one for each expert."""
        scale = self.tensors.get(tensor.name.removesuffix("weight") + "scale")
        count = tensor.shape[0] if len(tensor.shape) == 3 else 1
        # Gemma 4 has a learned tensor under that name.
        is_learned = self.architecture == "gemma4" and "down_exps" in tensor.name and tensor.type != "NVFP4"
        return scale if scale and scale.shape == (count,) and len(tensor.shape) > 1 and not is_learned else None

    def token(self, role: str) -> int | None:
        return self.metadata.get(f"tokenizer.ggml.{role}_token_id")


@cache
def tensor_types() -> dict[str, tuple[int, int, int]]:
    """Each type's number, the weights in a block, and its bytes. The gguf package lags behind llama.cpp."""
    from gguf import GGML_QUANT_SIZES

    return _NEWER_TYPES | {kind.name: (int(kind), block, size) for kind, (block, size) in GGML_QUANT_SIZES.items()}


def parts_of(path: Path) -> list[Path]:
    """A file, any part of a split one, or a folder that has one model."""
    if path.is_dir():
        models = sorted({parts_of(file)[0] for file in path.glob("*.gguf") if not is_an_mmproj(file.name)})
        if len(models) != 1:
            names = f": {', '.join(model.name for model in models)}" if models else ""
            raise HarnessError(f"{path} has {len(models)} GGUF models{names}. Name one file.")
        return parts_of(models[0])
    return split_parts(path)


def is_an_mmproj(name: str) -> bool:
    return "mmproj" in name.rpartition("/")[2].lower()


def best_mmproj(model: str, names: Sequence[str]) -> str:
    """The one that is named most like the model, and of equals the one in F16, which publishers recommend."""

    def likeness(name: str) -> tuple[int, bool]:
        words, own = (set(re.split(r"[-./]", each.lower())) for each in (model, name))
        return len(words & own), "f16" in own

    return max(names, key=likeness)


def non_finite_in(file: Gguf) -> dict[str, int]:
    floats = [tensor for tensor in file.tensors.values() if tensor.type in FLOAT_TYPES]
    return {x.name: count for x in floats if (count := count_non_finite(x.content().ravel(), FLOAT_TYPES[x.type]))}


def split_parts(path: Path) -> list[Path]:
    if not (part := _PART.search(path.name)):
        return [path]
    stem, count = path.name[: part.start()], max(int(part[2]), 1)
    return [path.with_name(f"{stem}-{number:05}-of-{part[2]}.gguf") for number in range(1, count + 1)]


def read_gguf(path: Path) -> Gguf:
    parts = parts_of(path)
    fix = "Copy every part of the split model." if len(parts) > 1 else "Give the file that the converter wrote."
    if missing := [part for part in parts if not part.is_file()]:
        raise HarnessError(f"There is no file {missing[0]}. {fix}")
    headers = [_header(part) for part in parts]
    metadata, tensors = headers[0][0], {x.name: x for _, own in headers for x in own}
    if metadata.get("split.count", 0) > len(parts):
        raise HarnessError(f"{parts[0]} is one of {metadata['split.count']} parts. Keep the names that they came with.")
    return Gguf(parts, metadata, tensors)


def _header(path: Path) -> tuple[dict[str, Any], list[GgufTensor]]:
    refuse_impostor(path)
    with path.open("rb") as file:
        if file.read(4) != MAGIC:
            raise HarnessError(f"{path} is not a GGUF file. Give the file that the converter wrote.")
        cursor = Cursor(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    sizes, tensors = {code: (kind, block, size) for kind, (code, block, size) in tensor_types().items()}, []
    try:
        if (version := cursor.number("I")) not in (2, 3):
            raise HarnessError(f"{path} has GGUF version {version}, or is big-endian. Convert the model again.")
        count, keys = cursor.number("Q"), cursor.number("Q")
        metadata = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(keys)}
        listed: list[tuple[Any, ...]] = [
            (cursor.text(), [cursor.number("Q") for _ in range(cursor.number("I"))], *map(cursor.number, "IQ"))
            for _ in range(count)
        ]
        start = cursor.at + -cursor.at % metadata.get("general.alignment", 32)
        for name, axes, code, offset in listed:
            if code not in sizes:
                raise HarnessError(f"{path} stores {name} in type {code}, which the harness does not know.")
            kind, block, block_bytes = sizes[code]
            size = math.prod(axes) // block * block_bytes
            if not 0 < size <= len(cursor.content) - start - offset:
                raise ValueError("a tensor ends past the file's end")
            mapped = np.frombuffer(cursor.content, np.uint8, size, start + offset)
            tensors.append(GgufTensor(name, kind, tuple(reversed(axes)), mapped))
    except (struct.error, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise HarnessError(f"{path} is cut short or damaged. Copy it again, or convert the model again.") from error
    return metadata, tensors


class Cursor:
    def __init__(self, content: mmap.mmap) -> None:
        self.content, self.at = content, len(MAGIC)

    def number(self, code: str) -> Any:
        (value,) = struct.unpack_from(f"<{code}", self.content, self.at)
        self.at += struct.calcsize(f"<{code}")
        return value

    def text(self) -> str:
        length = self.number("Q")
        self.at += length
        return self.content[self.at - length : self.at].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == STRING:
            return self.text()
        if kind != ARRAY:
            return self.number(NUMBERS[kind])
        inner, count = self.number("I"), self.number("Q")
        return [self.value(inner) for _ in range(count)]
