"""What the coordinator knows of llama.cpp."""

import importlib.util
import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from harness.artifact import Artifact
from harness.core.parallel import Layout
from harness.core.shape import CUDA_CONTEXT, LIGHT_PROCESS, TORCH_PROCESS, Needs, Shape, bytes_of
from harness.engine import Converter, Engine, EngineOptions, Installation, NoOptions, OneProcess, UsualVariant
from harness.engines.llama_cpp import binding, builds, conda
from harness.engines.llama_cpp.file import (
    MAGIC,
    STALE_BUFFERS,
    GgufTensor,
    best_mmproj,
    is_an_mmproj,
    read_gguf,
    split_parts,
)
from harness.engines.llama_cpp.settings import LlamaSettings
from harness.install.environment import Environment
from harness.install.index import Index
from harness.support.dtypes import QUANTIZED, QUANTIZED_KEY
from harness.support.errors import HarnessError
from harness.support.files import digest, stamp
from harness.support.spelling import extra_command
from harness.weights.finite import stored_in

_STORED_FOR = {QUANTIZED_KEY: "Q8_0", "bfloat16": "BF16", "float16": "F16"}
_REPACKED = ("Q4_0", "Q4_K", "IQ4_NL", "MXFP4")  # with AVX2
_NO_MODEL = re.compile("mmproj|imatrix", re.I)
_COPIES_OF_LOGITS = 2  # the context's and ours
_CACHED_TOKENS = 1024  # over the contexts of the concurrent probe
_FIRST_VARIANT = """\
# A GGUF file on llama.cpp. float32 checks the graph exactly, and int8 the kernels that you run.
# [variants.gguf]
# backend = "llama.cpp"
# dtypes = ["float32", "int8"]
# convert = { quantization = "Q4_K_M" }   # or: path = "../model.gguf\""""


class LlamaCppInstallation(Installation):
    """llama.cpp is no Python package. Workers reach a build of it through a binding that is compiled for that build."""

    def check_options(self, options: EngineOptions) -> None:
        """It takes a `build`."""

    def lacks(self, options: EngineOptions) -> str:
        if not importlib.util.find_spec("gguf"):
            return f"Reading GGUF files takes the package gguf. Run: {extra_command('llama-cpp')}"
        return builds.lacks(options.build)

    def origin(self, options: EngineOptions, base: Environment) -> str:
        build = build_for(options, base)
        number = f" {build.version}" if build.version.isdigit() and int(build.version) else ""
        return f"The engine is llama.cpp{number}, from {build.origin}: {build.root}. {build.passed_over}".rstrip()

    def environment(self, options: EngineOptions, base: Environment) -> Environment:
        build = build_for(options, base)
        variables = {binding.BINDING: str(builds.compile_binding(build)), binding.BACKENDS: str(build.backends)}
        variables[binding.VISION_BINDING] = str(builds.compile_vision(build) or "")
        versions = base.versions | {self.package: build.version}
        return replace(base, versions=versions, variables=variables, build=digest([base.build, build.stamp]))

    def releases(self, index: Index, bounds: str = "") -> list[str]:
        return list(SpecifierSet(bounds).filter(conda.releases()))

    def install_build(self, version: str) -> dict[str, str]:
        return {builds.VARIABLE: str(conda.build(version))}


@dataclass(frozen=True)
class ConvertOptions:
    quantization: str = "F32"  # the build's own converter knows which there are


class LlamaCppConverter(Converter):
    function = "harness.engines.llama_cpp.converter:convert"

    def storing(self, dtype: str) -> dict[str, Any]:
        return {"quantization": _STORED_FOR[dtype]} if dtype in _STORED_FOR else {}

    def options_for(self, artifact: Artifact, dtypes: Sequence[str]) -> dict[str, Any]:
        return {"quantization": artifact.type_name()}

    def preparation(self, reference: Path) -> str:
        names = (name for file in reference.glob("*.safetensors") for name, *_ in stored_in(file))
        if any(name.endswith(STALE_BUFFERS) for name in names):
            return (
                f"First drop its tensors that end in {' or '.join(STALE_BUFFERS)}: the converter refuses those masks."
            )
        return ""

    def type_name(self, options: Mapping[str, Any]) -> str:
        return str(options.get("quantization", "F32")).upper()

    def needs(self, shape: Shape, options: EngineOptions) -> Needs:
        """The script streams the tensors into a file. One that is to be quantized keeps the checkpoint's type."""
        kind = self.type_name(options.convert)
        each = {"F32": 4, "F16": 2, "BF16": 2}.get(kind, bytes_of(shape.checkpoint_dtype) + 1)
        return Needs(TORCH_PROCESS + 8 * shape.largest_tensor, disk=each * shape.parameters)

    def environment(self, options: EngineOptions, base: Environment, index: Index) -> Environment:
        script = builds.converter_of(build_for(options, base), index)
        beside = [file for name in ("conversion", "gguf-py") for file in sorted((script.parent / name).rglob("*.py"))]
        runtime = LlamaCppEngine.installation.environment(options, base)  # its library quantizes
        variables = runtime.variables | {binding.CONVERTER_SCRIPT: str(script)}
        return replace(runtime, variables=variables, build=digest([runtime.build, stamp([script, *beside])]))


class LlamaCppEngine(Engine):
    title = "llama.cpp"
    tasks = ("decoder", "encoder")
    backend = "harness.engines.llama_cpp.backend:LlamaCpp"
    fixer = "harness.engines.llama_cpp.fixer:GgufFixer"
    converter = LlamaCppConverter()
    searches_beams, runs_files_as_stored = False, True
    sharding = OneProcess(title)
    installation = LlamaCppInstallation("llama-cpp", imports=("gguf",))
    usual = UsualVariant("gguf", ("float32", QUANTIZED_KEY))
    takes_tp_plan, takes_mmproj = False, True
    tables: Mapping[str, type] = {
        "load": LlamaSettings,
        "convert": ConvertOptions,
        "decode": NoOptions,
    }  # samplers are not the model

    def recognises(self, path: Path) -> bool:
        if path.is_file():
            with path.open("rb") as file:  # Ollama's have no suffix
                return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC
        return path.suffix.lower() == ".gguf" or any(path.glob("*.gguf"))

    def models_among(self, files: Sequence[str]) -> dict[str, list[str]]:
        whole = [x for x in files if x.lower().endswith(".gguf") and not _NO_MODEL.search(x.rpartition("/")[2])]
        models = {str(parts[0]): list(map(str, parts)) for parts in (split_parts(Path(name)) for name in whole)}
        for first, parts in models.items():
            beside = [
                x for x in files if is_an_mmproj(x) and x.endswith(".gguf") and Path(x).parent == Path(first).parent
            ]
            parts += [best_mmproj(first, beside)] if beside else []
        return models

    def name_of_a_copy(self, path: Path) -> str:
        return path.name if path.is_file() and len(split_parts(path)) == 1 else path.stem

    def open(self, path: Path, options: EngineOptions) -> Artifact:
        if not importlib.util.find_spec("gguf"):
            raise HarnessError(self.installation.lacks(options))
        from harness.engines.llama_cpp.artifact import GgufModel  # it takes the extra

        return GgufModel(path, Path(options.mmproj) if options.mmproj else None)

    def needs(self, shape: Shape, options: EngineOptions, dtype: str, layout: Layout, device: str) -> Needs:
        """The file is mapped, and takes no memory but for what is repacked."""
        working = LIGHT_PROCESS + _COPIES_OF_LOGITS * shape.logits_bytes + _CACHED_TOKENS * shape.cache_bytes_a_token
        if dtype == "float32":
            return Needs(working)
        weights = repacked = shape.parameters * bytes_of(dtype)
        if options.path and Path(options.path).exists():
            tensors = read_gguf(Path(options.path)).tensors.values()
            weights, repacked = sum(x.size for x in tensors), sum(x.size for x in tensors if _is_repacked(x))
        if device == "cuda":
            return Needs(working + CUDA_CONTEXT, CUDA_CONTEXT + weights)
        if not builds.is_at_hand(options.build):
            return Needs(working + repacked)
        backends = build_for(options, Environment()).backends
        repacks = dtype == QUANTIZED and options.load.get("repack", LlamaSettings.repack) and builds.repacks(backends)
        # BLAS takes the whole output layer in float32.
        widened = 4 * shape.vocabulary * shape.width if any(backends.glob("libggml-blas*")) else 0
        return Needs(working + widened + (repacked if repacks else 0))

    def low_memory_options(self, options: EngineOptions) -> dict[str, Any]:
        return {} if "repack" in options.load else {"repack": False}

    def first_variant(self, shape: Shape) -> str:
        return _FIRST_VARIANT if shape.task in self.tasks else ""


def _is_repacked(tensor: GgufTensor) -> bool:
    kinds = _REPACKED if platform.machine() == "x86_64" else (tensor.type,)
    return tensor.type in kinds and tensor.name != "token_embd.weight"


def build_for(options: EngineOptions, base: Environment) -> builds.Build:
    return builds.find_build(options.build, base.variables.get(builds.VARIABLE) or os.environ.get(builds.VARIABLE))
