"""What the coordinator knows of CTranslate2."""

import importlib.metadata
import os
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from harness.artifact import Artifact, small_files_beside
from harness.core.parallel import Layout
from harness.core.shape import CUDA_CONTEXT, LIGHT_PROCESS, TORCH_PROCESS, Needs, Shape, bytes_of
from harness.engine import Converter, Engine, EngineOptions, Installation, UsualVariant
from harness.engines.ctranslate2.artifact import ConvertedFolder
from harness.engines.ctranslate2.folder import read_folder
from harness.engines.ctranslate2.sharding import TensorParallel

_FIRST_VARIANT = """\
# ct2: the reference converted to CTranslate2, as you would ship it.
[variants.ct2]
backend = "ctranslate2"
dtypes = ["float32", "int8"]   # float32 finds the smallest faults; add what production computes in
tensor_parallel = true         # also split it, with --ranks N; on the CPU where there are fewer GPUs
# path = "../my-conversion"    # check this folder, and not a fresh conversion"""


class CTranslate2Converter(Converter):
    function = "harness.engines.ctranslate2.converter:convert"
    imports = ("ctranslate2.converters",)
    file_options = ("vmap", "activation_scales")

    def storing(self, dtype: str) -> dict[str, Any]:
        return {"quantization": dtype}

    def serving(self, dtypes: Sequence[str]) -> dict[str, Any]:
        return {}  # the engine rounds as it loads

    def options_for(self, artifact: Artifact, dtypes: Sequence[str]) -> dict[str, Any]:
        stored = read_folder(artifact.path).stored
        return {"quantization": "_".join(sorted(stored, key=lambda dtype: dtype != "int8"))}

    def needs(self, shape: Shape, options: EngineOptions) -> Needs:
        """It holds the whole model, and beside it the layers that it fuses or rounds."""
        stored = shape.parameters * _stored_bytes(shape, options)
        return Needs(TORCH_PROCESS + shape.parameters * bytes_of(shape.checkpoint_dtype) + stored // 2, disk=stored)


class CTranslate2Installation(Installation):
    def cuda_requirements(self, version: str) -> list[str]:
        release = Version(version).release
        cuda = "cu11" if release < (4,) else "cu12"
        requirements = [f"nvidia-cublas-{cuda}"]
        if release < (4, 6, 3):
            requirements.append(f"nvidia-cudnn-{cuda}=={8 if release < (4, 5) else 9}.*")
        if release >= (4, 1):
            requirements.append("nvidia-nccl-cu12")
        return requirements

    def known_faults(self, version: str) -> Iterator[str]:
        for fault in tomllib.loads(Path(__file__).with_name("gpu_faults.toml").read_text())["faults"]:
            if version in SpecifierSet(fault["versions"]):
                yield f"ctranslate2 {version} has a known GPU fault: {fault['note']} ({fault['link']})."


class CTranslate2Engine(Engine):
    title = "CTranslate2"
    backend = "harness.engines.ctranslate2.backend:CTranslate2"
    explainer = "harness.engines.ctranslate2.explainer:CTranslate2Explainer"
    fixer = "harness.engines.ctranslate2.fixer:FolderFixer"
    converter = CTranslate2Converter()
    cutter = "harness.engines.ctranslate2.cutting:cut_down"
    sharding = TensorParallel()
    installation = CTranslate2Installation("ctranslate2")
    usual = UsualVariant("ct2", ("float32", "float16", "int8"))
    takes_tp_plan = False

    def recognises(self, path: Path) -> bool:
        return (path / "model.bin").is_file()

    def models_among(self, files: Sequence[str]) -> dict[str, list[str]]:
        return {x: [x, *small_files_beside(x, files)] for x in files if Path(x).name == "model.bin"}

    def path_of(self, file: Path) -> Path:
        return file.parent

    def open(self, path: Path, options: EngineOptions) -> ConvertedFolder:
        return ConvertedFolder(path, options.convert)

    def needs(self, shape: Shape, options: EngineOptions, dtype: str, layout: Layout, device: str) -> Needs:
        held = shape.held(layout.ranks, lambda name: ".*." in name)
        weights = held * bytes_of(dtype)
        # It reads the weights as they are stored, and converts them once they are all in.
        staged = weights if options.path else max(weights, held * _stored_bytes(shape, options))
        if device == "cuda":
            return Needs(LIGHT_PROCESS + CUDA_CONTEXT + staged, CUDA_CONTEXT + weights)
        return Needs(LIGHT_PROCESS + (max(staged, 2 * weights) if _packs_weights(options) else staged))

    def first_variant(self, shape: Shape) -> str:
        return _FIRST_VARIANT


def cpu_is_intel() -> bool:
    return "GenuineIntel" in Path("/proc/cpuinfo").read_text()


def _stored_bytes(shape: Shape, options: EngineOptions) -> int:
    return bytes_of(str(options.convert.get("quantization") or shape.checkpoint_dtype))


def _packs_weights(options: EngineOptions) -> bool:
    """From 4.8.0, CTranslate2 repacks the weights for MKL, and holds both copies until the last is done."""
    installed = [found.version for found in importlib.metadata.distributions(name="ctranslate2")]
    if options.python or not installed or Version(installed[0]).release < (4, 8):
        return False
    env, on = os.environ | {name: str(value) for name, value in options.env.items()}, ("1", "true", "TRUE")
    mkl = env["CT2_USE_MKL"] in on if env.get("CT2_USE_MKL") else cpu_is_intel()
    return mkl and env.get("CT2_PACKED_GEMM", "1") in on
