"""A GGUF file as an artifact."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import gguf

from harness.artifact import Artifact, TokenizerSource, plain_difference
from harness.core.finding import Finding
from harness.core.roundings import AsArtifact
from harness.engines.llama_cpp.file import FLOAT_TYPES, non_finite_in, read_gguf
from harness.engines.llama_cpp.inventory import file_items
from harness.engines.llama_cpp.kernels import GgmlKernels
from harness.engines.llama_cpp.mmproj import Mmproj, mmproj_beside
from harness.engines.llama_cpp.scaled import GRID_LEVELS
from harness.engines.llama_cpp.settings import LlamaSettings
from harness.engines.llama_cpp.weights import GgufWeights
from harness.golden.declared import Declared
from harness.golden.golden import Facts
from harness.images.prompts import VISION
from harness.protocol import Loaded
from harness.support.errors import HarnessError


class GgufModel(Artifact):
    has_own_rounding = is_read_quickly = True
    kernel_options, kernels_vary_with = ("cache_type_k", "cache_type_v", "flash_attention"), ("on_gpu",)

    def __init__(self, path: Path, mmproj: Path | None = None) -> None:
        self.path, self._file, self._mmproj = path, (file := read_gguf(path)), mmproj
        if file.architecture == "clip":
            raise HarnessError(
                f"{path} has only a vision tower. Give the text model's file, and this one as its mmproj."
            )
        if mmproj:
            Mmproj(mmproj)
        if (kind := file.metadata.get("general.type", "model")) != "model" or "token_embd.weight" not in file.tensors:
            what = "has no token embeddings (token_embd.weight)" if kind == "model" else f"is of the kind {kind!r}"
            raise HarnessError(f"{path} {what}, and only whole text models can be checked. Give the model's file.")
        self.is_held_to_activations = any(x.type in GRID_LEVELS and file.scale_of(x) for x in file.tensors.values())
        if "enc.output_norm.weight" in file.tensors:
            raise HarnessError(
                f"{path} is a {file.architecture} model, and llama.cpp is not checked on encoder-decoders."
            )

    def files(self) -> list[Path]:
        return self._file.parts

    def type_name(self) -> str:
        """The name that its quantizer gave it, or else the type that most of its bytes have."""
        names = {
            x.value: x.name.partition("_")[2] for x in gguf.LlamaFileType if x.name.startswith(("ALL_", "MOSTLY_"))
        }
        sizes = Counter[str]()
        for tensor in self._file.tensors.values():
            sizes[tensor.type] += tensor.size
        most, named = max(sizes, key=sizes.__getitem__), names.get(self._file.metadata.get("general.file_type", -1))
        return named if named and named not in FLOAT_TYPES and sizes.keys() - FLOAT_TYPES.keys() else most

    def precisions(self, device: str) -> list[str]:
        return ["float32", self._file.production_dtype]

    def contents(self) -> Loaded:
        special = {} if (end := self._file.token("eos")) is None or self._file.task == "encoder" else {"end": end}
        file, size = self._file, sum(tensor.size for tensor in self._file.tensors.values())
        return Loaded(
            computed="", stored=file.stored, whole_bytes=size, vocabulary=file.vocabulary, special_ids=special
        )

    def tokenizers(self) -> list[TokenizerSource]:
        return [TokenizerSource("harness.engines.llama_cpp.tokenizer:GgufTokenizer", self.path)]

    def weights(self) -> GgufWeights:
        return GgufWeights(self._file)

    def kernels(self, run: AsArtifact) -> GgmlKernels:
        return GgmlKernels(LlamaSettings(**run.options), run=run, gelu_by_tanh=self._file.has_exact_gelu)

    def non_finite(self) -> dict[str, int]:
        return non_finite_in(self._file)

    def other_model(self, facts: Facts) -> str:
        width = self._file.tensors["token_embd.weight"].shape[-1]
        task = (
            facts.task if (self._file.task, facts.task) == ("decoder", "encoder") else self._file.task
        )  # it can embed
        return plain_difference(facts, task=task, width=width, vocabulary=self._file.vocabulary)

    def may_hold(self, tower: str) -> bool:
        if tower == VISION:
            return bool(self._mmproj or mmproj_beside(self._file))
        return False  # an mmproj that takes audio says so among its own items

    def tower(self) -> Mmproj | None:
        return Mmproj(path) if (path := self._mmproj or mmproj_beside(self._file)) else None

    def items(self, reference: Declared, originals: Path | None) -> Iterable[Finding]:
        return file_items(self._file, reference)
