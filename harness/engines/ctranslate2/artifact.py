"""A CTranslate2 folder as an artifact, and its weights."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from harness.artifact import Artifact, TokenizerSource, plain_difference
from harness.core.finding import Finding
from harness.core.roundings import AsArtifact
from harness.engines.ctranslate2 import whisper_folder
from harness.engines.ctranslate2.folder import ROPE_TABLES, Folder, read_folder
from harness.engines.ctranslate2.inventory import folder_items
from harness.golden.checksums import Checksums, layer_of, row_checksums
from harness.golden.declared import Declared
from harness.golden.golden import Facts, Golden
from harness.protocol import Loaded, Unsupported
from harness.support.errors import HarnessError
from harness.weights.finite import count_non_finite
from harness.weights.source import EVERY_ROW, ChecksummedSource, Rows, Tensor
from harness.weights.types import BUILT_IN, Encoded, Kernels

_WEIGHTS = ("/weight", "/bias", "/gamma", "/beta")
_MOST_SPECIAL_TOKENS = 3  # a start, an end and a language
ROLES = {"end": "eos_token", "start": "decoder_start_token", "bos": "bos_token", "unk": "unk_token"}
_ADDED = {"source_start": "bos", "source_end": "eos"}


class ConvertedFolder(Artifact):
    kernels_vary_with = ("saturates",)

    def __init__(self, path: Path, convert: Mapping[str, Any] | None = None) -> None:
        """`convert` has the options that it was made with, where they are known."""
        self.path, self.folder, self._convert = path, read_folder(path), convert or {}
        self._vocabulary = self.folder.vocabulary()

    def precisions(self, device: str) -> list[str]:
        if "int8" in self.folder.stored:
            return ["float32", "int8"]
        halves = [dtype for dtype in self.folder.stored if dtype.endswith("float16") and device == "cuda"]
        return ["float32", *halves[:1]]

    def contents(self) -> Loaded:
        folder, vocabulary = self.folder, self._vocabulary
        tokens, source = folder.special_tokens(), folder.vocabulary("source")
        special = {role: _index(vocabulary, tokens[key]) for role, key in ROLES.items() if tokens.get(key)}
        notes, settings, defects = [], {}, list[str]()
        if folder.task == "encoder":
            # Its config also names a BOS and an EOS token, which are defaults that nothing reads.
            special = {role: token for role, token in special.items() if role == "unk"}
        if folder.flag("decoder/start_from_zero_embedding"):
            special.pop("start", None)  # Marian's names one, and never reads it
        for role, name in _ADDED.items():
            if folder.adds_to_source(name):
                special[role] = _index(source, token := tokens.get(f"{name}_token"))
                notes.append(f"The engine adds {token} to each source itself, so send yours without.")
        if folder.task == "speech":
            settings = whisper_folder.settings(folder, vocabulary)
            defects += whisper_folder.defects(folder, vocabulary)
            notes += whisper_folder.notes(folder, vocabulary)
        if folder.binary_version >= 6 and not (folder.path / "config.json").exists():
            defects.insert(0, "the folder lacks the config.json that the converter wrote")
        return Loaded(
            computed="",
            stored=folder.stored,
            whole_bytes=sum(tensor.size for tensor in folder.tensors.values()),
            vocabulary=vocabulary,
            source_vocabulary=source if source != vocabulary else (),
            special_ids=special,
            settings=settings,
            notes=notes,
            defects=defects,
        )

    def tokenizers(self) -> list[TokenizerSource]:
        """The engine reads none. Its users take the reference's, or files that they have copied into the folder."""
        copied = [TokenizerSource("harness.tokenizer.base:CopiedTokenizer", self.path)]
        return [TokenizerSource(), *(copied if (self.path / "tokenizer.json").exists() else [])]

    def weights(self) -> ChecksummedSource:
        dtypes, stored = {tensor.dtype for tensor in self.folder.tensors.values() if tensor.shape}, self.folder.stored
        rounded_twice = self._convert.get("load_as_float16") and set(stored) - {"float16", "int8"}
        uncovered = {
            "int16 or AWQ": dtypes & {"int16", "int32"},
            "int8 from before CTranslate2 2.12": self.folder.binary_version < 5
            and "int8" in stored,  # it cut values off
            "float16 that was converted to another float type": rounded_twice,
        }
        for scheme in filter(uncovered.get, uncovered):
            raise Unsupported(f"goldens have no checksums for {scheme}")
        return FolderWeights(self.folder)

    def kernels(self, run: AsArtifact) -> Kernels:
        """Only a smoothed folder is read back. The noise of any other is the golden's."""
        if "bfloat16" in run.computed:
            raise Unsupported("the noise of a smoothed folder in bfloat16 is not simulated")
        return Kernels(in_float16="float16" in run.computed, in_int8="int8" in run.computed)

    def non_finite(self) -> dict[str, int]:
        tensors = self.folder.tensors
        counts = {name: count_non_finite(self.folder.content(name), x.dtype) for name, x in tensors.items() if x.size}
        return {name: count for name, count in counts.items() if count}

    def mixes_types(self) -> bool:
        weights = {name: x for name, x in self.folder.tensors.items() if x.shape and name.endswith(_WEIGHTS)}
        matrices = {x.dtype for name, x in weights.items() if len(x.shape) == 2 and name.endswith("/weight")}
        return len(matrices) > 1 or len({x.dtype for x in weights.values() if "float" in x.dtype}) > 1

    def may_hold(self, tower: str) -> bool:
        return False

    def items(self, reference: Declared, originals: Path | None) -> Iterable[Finding]:
        return folder_items(self.folder, reference, originals)

    def other_model(self, facts: Facts) -> str:
        folder = self.folder
        return plain_difference(facts, task=folder.task, width=folder.embedding_width, vocabulary=self._vocabulary)

    def check_prompts(self, golden: Golden) -> None:
        """A Translator answers a source of special tokens alone without running the model."""
        short = [entry for entry in golden.group("text") if len(entry.prompt) <= _MOST_SPECIAL_TOKENS]
        for entry in short if golden.facts.task == "encoder-decoder" else ():
            vocabulary, tokens = self.folder.vocabulary("source"), self.folder.special_tokens()
            pieces = [vocabulary[token] if token < len(vocabulary) else "" for token in entry.prompt]
            rest = pieces[1:] if pieces[0] == tokens.get("bos_token") else pieces
            if not rest or (len(rest) <= 2 and rest[0] == tokens.get("eos_token")):
                raise HarnessError(
                    f"{entry.name}, {json.dumps(entry.text, ensure_ascii=False)}, has only special tokens "
                    f"({' '.join(pieces)}), and CTranslate2 does not run the model on such a source. Remove it."
                )


class FolderWeights(ChecksummedSource):
    """The tensors of model.bin, mapped and not read."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._file = folder, np.memmap(folder.path / "model.bin", np.uint8, "r")

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        names = (name for name in self._folder.weights if not name.endswith(ROPE_TABLES))
        return {name: self._tensor(name) for name in names if self._folder.tensors[name].size}

    def checksums(self, tensor: Tensor) -> Checksums:
        return row_checksums(*self._encoded(tensor.name, EVERY_ROW))

    def smoothable(self) -> Iterator[tuple[str, str]]:
        for norm in (name for name in self.tensors if name.endswith("/layer_norm/gamma")):
            if (matrix := norm.replace("layer_norm/gamma", "linear_0/weight")) in self.tensors:
                yield norm, matrix

    def near(self, wanted: Tensor) -> Iterable[Tensor]:
        return [x for x in self.tensors.values() if layer_of(x.name) == layer_of(wanted.name)]

    def _tensor(self, name: str) -> Tensor:
        kind, shape = BUILT_IN[self._folder.tensors[name].dtype], self._array(name).shape
        return Tensor(name=name, shape=shape, type=kind, read=lambda rows: kind.decoded(*self._encoded(name, rows)))

    def _encoded(self, name: str, rows: Rows) -> Encoded:
        is_int8 = self._folder.tensors[name].dtype == "int8"
        return self._array(name)[rows], self._array(f"{name}_scale")[rows] if is_int8 else None

    def _array(self, name: str) -> np.ndarray:
        tensor = self._folder.tensors[name]
        content = np.asarray(self._file[tensor.offset :][: tensor.size]).view(tensor.dtype.replace("bfloat", "uint"))
        return content.reshape(tensor.shape[0], -1) if len(tensor.shape) > 1 else content


def _index(vocabulary: list[str], token: str | None) -> int:
    return vocabulary.index(token) if token is not None and token in vocabulary else -1
