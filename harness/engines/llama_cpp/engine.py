"""What the coordinator knows of llama.cpp."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.engine import CONVERTER, Engine, extra_command
from harness.engines.llama_cpp import binding
from harness.engines.llama_cpp.file import FLOAT_TYPES, MAGIC, parts_of, read_gguf
from harness.engines.llama_cpp.settings import read_settings
from harness.protocol import Loaded
from harness.support.errors import HarnessError
from harness.trace.golden import Golden
from harness.trace.sketch import vocabulary_digests
from harness.weights.checkpoint import count_non_finite
from harness.wire.shape import CUDA_CONTEXT, LIGHT_PROCESS, TORCH_PROCESS, Needs, Shape, bytes_of

if TYPE_CHECKING:
    from harness.case.schema import Variant
    from harness.cluster.task import Environment
    from harness.install.index import Index

_STORED_FOR = {"int8": "Q8_0", "bfloat16": "BF16", "float16": "F16"}


class LlamaCppEngine(Engine):
    """Workers import this too, so what only the coordinator has is imported where it is used."""

    title = "llama.cpp"
    package = "llama-cpp"
    variant_name = "gguf"
    dtypes = ("float32", "int8")
    tasks = ("decoder",)
    backend = "harness.engines.llama_cpp.backend:LlamaCpp"
    converter = "harness.engines.llama_cpp.converter:convert"
    weight_reader = "harness.engines.llama_cpp.weights:GgufWeights"
    own_tokenizer = "harness.engines.llama_cpp.tokenizer:GgufTokenizer"
    needs_torch = False
    takes_a_build = True

    def check_variant(self, variant: Variant) -> None:
        super().check_variant(variant)
        read_settings(variant.load)
        if variant.decode or variant.tp_plan is not None:
            raise ValueError("llama.cpp takes no `decode` and no `tp_plan`: its samplers are not part of the model")
        if unknown := variant.convert.keys() - {"quantization"}:
            raise ValueError(f"llama.cpp's `convert` takes only `quantization`, and not {min(unknown)!r}")

    def lacks(self, variant: Variant | None = None) -> str:
        from harness.engines.llama_cpp import builds

        has_build = (
            (variant and variant.build) or os.environ.get(builds.VARIABLE) or importlib.util.find_spec("llama_cpp")
        )
        if not has_build:
            return f"llama.cpp is not installed. Run: {extra_command('llama-cpp')}, or set {builds.VARIABLE}."
        return "" if importlib.util.find_spec("gguf") else "Reading GGUF files takes a package. Run: pip install gguf"

    def storing(self, dtype: str) -> dict[str, Any]:
        return {"quantization": _STORED_FOR[dtype]} if dtype in _STORED_FOR else {}

    def files(self, path: Path) -> list[Path]:
        return parts_of(path)

    def recognises(self, path: Path) -> bool:
        if path.is_file():
            with path.open("rb") as file:  # Ollama's have no suffix
                return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC
        return path.suffix.lower() == ".gguf" or any(path.glob("*.gguf"))

    def check_artifact(self, path: Path) -> None:
        if not importlib.util.find_spec("gguf"):
            raise HarnessError(self.lacks())
        file = read_gguf(path)
        if (kind := file.metadata.get("general.type", "model")) != "model" or "token_embd.weight" not in file.tensors:
            what = "has no token embeddings" if kind == "model" else f"is of the kind {kind!r}"
            raise HarnessError(f"{path} {what}, and only whole text generators can be checked. Give the model's file.")
        if (
            file.metadata.get(f"{file.architecture}.attention.causal") is False
            or "enc.output_norm.weight" in file.tensors
        ):
            raise HarnessError(f"{path} is a {file.architecture} model, and llama.cpp is checked only on decoders.")

    def other_model(self, path: Path, golden: Golden) -> str:
        file, facts = read_gguf(path), golden.facts
        if facts.task != "decoder":
            return f"it is of the kind decoder, and the reference is {facts.task}"
        if (width := file.tensors["token_embd.weight"].shape[-1]) != facts.embedding_width:
            return f"its width is {width}, and the reference's is {facts.embedding_width}"
        alike = set(vocabulary_digests(file.vocabulary, facts.tokens)) & set(facts.vocabulary)
        if alike or abs(len(file.vocabulary) - facts.tokens) <= facts.tokens // 100:
            return ""
        return f"it has another vocabulary, of {len(file.vocabulary):,} tokens against {facts.tokens:,}"

    def dtypes_for(self, path: Path, device: str) -> list[str]:
        self.check_artifact(path)
        return ["float32", read_gguf(path).production_dtype]

    def contents(self, path: Path) -> Loaded:
        file = read_gguf(path)
        special = {} if (end := file.token("eos")) is None else {"end": end}
        return Loaded(computed="", stored=file.stored, vocabulary=file.vocabulary, special_ids=special)

    def notes_on(self, path: Path, config: Mapping[str, Any]) -> list[str]:
        file = read_gguf(path)
        key = f"{file.architecture}.context_length"
        longest = config.get("max_position_embeddings") or config.get("n_positions")
        if not longest or (length := file.metadata.get(key, longest)) >= longest:
            return []
        return [f"{key} is {length:,}, and the reference takes {longest:,} tokens. llama.cpp's tools default to it."]

    def non_finite(self, path: Path) -> dict[str, int]:
        floats = [tensor for tensor in read_gguf(path).tensors.values() if tensor.type in FLOAT_TYPES]
        return {x.name: count for x in floats if (count := count_non_finite(x.content().ravel(), FLOAT_TYPES[x.type]))}

    def obstacle(self, shape: Shape, variant: Variant, ranks: int) -> str:
        return "llama.cpp runs in one process"

    def needs(self, shape: Shape, variant: Variant, dtype: str, ranks: int, device: str) -> Needs:
        weights = shape.parameters * bytes_of(dtype)
        if device == "cuda" and dtype != "float32":
            return Needs(LIGHT_PROCESS + CUDA_CONTEXT, CUDA_CONTEXT + weights)
        return Needs(LIGHT_PROCESS + weights, disk=weights if dtype == "float32" else 0)

    def conversion_needs(self, shape: Shape, variant: Variant) -> Needs:
        """The script streams the tensors into a float32 file."""
        return Needs(2 * TORCH_PROCESS + 12 * shape.largest_tensor, disk=5 * shape.parameters)

    def environment(self, variant: Variant, base: Environment, role: str, index: Index) -> Environment:
        from harness.engines.llama_cpp import builds

        build = builds.find_build(
            variant.build or base.variables.get(builds.VARIABLE) or os.environ.get(builds.VARIABLE)
        )
        variables = {binding.BINDING: str(builds.compile_binding(build)), binding.LIBRARIES: str(build.libraries)}
        if role == CONVERTER:
            variables[binding.CONVERTER_SCRIPT] = str(builds.converter_of(build, index))
        return replace(base, versions=base.versions | {self.package: build.version}, variables=variables)

    def releases(self) -> list[str]:
        from harness.engines.llama_cpp import builds

        return builds.conda_releases()

    def install(self, version: str) -> dict[str, str]:
        from harness.engines.llama_cpp import builds

        return {builds.VARIABLE: str(builds.conda_build(version))}

    def first_variant(self, shape: Shape) -> str:
        return _FIRST_VARIANT if shape.task in self.tasks else ""


_FIRST_VARIANT = """\
# A GGUF file on llama.cpp. float32 checks the graph exactly, and int8 the kernels that you run.
# [variants.gguf]
# backend = "llama.cpp"
# dtypes = ["float32", "int8"]
# convert = { quantization = "Q4_K_M" }   # or: path = "../model.gguf\""""
