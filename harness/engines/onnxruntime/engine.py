"""What the coordinator knows of ONNX Runtime."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from harness.artifact import Artifact, small_files_beside
from harness.core.parallel import Layout
from harness.core.shape import CUDA_CONTEXT, LIGHT_PROCESS, TORCH_PROCESS, Needs, Shape, bytes_of
from harness.engine import Converter, Engine, EngineOptions, Installation, NoOptions, OneProcess, UsualVariant
from harness.engines.onnxruntime.layout import graphs_by_model, graphs_in
from harness.install.environment import Environment
from harness.install.index import CannotInstall, Index
from harness.install.layers import Pin, layered
from harness.support.dtypes import QUANTIZED_KEY
from harness.support.errors import HarnessError
from harness.support.spelling import extra_command

# Optimum's exporter does not run under transformers 5, so it has an environment of its own.
EXPORTER, TRANSFORMERS = {"optimum-onnx": "0.1.0", "optimum": "2.1.0"}, "4.57.6"
_FIRST_VARIANT = """\
# An ONNX export on ONNX Runtime.
# [variants.onnx]
# backend = "onnxruntime"
# path = "../onnx/model.onnx"   # without it, Optimum exports the reference"""


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    provider: str | None = None
    provider_options: dict[str, Any] | None = None
    session: dict[str, Any] | None = None
    threads: int | None = None
    fold_constants: bool | None = None
    optimization: Literal["none", "basic", "extended", "all"] | None = None


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    quantization: Literal["int8", "float16"] | None = None
    cache: bool | None = None
    opset: int | None = None


class OptimumExporter(Converter):
    function = "harness.engines.onnxruntime.converter:convert"
    tool = f"optimum-onnx {EXPORTER['optimum-onnx']}"

    def storing(self, dtype: str) -> dict[str, Any]:
        return {"quantization": dtype} if dtype in ("int8", "float16") else {}

    def needs(self, shape: Shape, options: EngineOptions) -> Needs:
        return Needs(TORCH_PROCESS + 12 * shape.parameters, disk=8 * shape.parameters)

    def environment(self, options: EngineOptions, base: Environment, index: Index) -> Environment:
        if options.python:
            return base
        try:
            older = layered(base, [Pin("transformers", TRANSFORMERS)], index)
            # Without their dependencies: the installer would not know this torch, and fetch gigabytes of another.
            exporter = [str(index.installed(f"{name}-{x}", f"{name}=={x}")) for name, x in EXPORTER.items()]
        except CannotInstall as error:
            raise HarnessError(f"Optimum's exporter cannot be installed: {error}") from error
        overlays, versions = (*exporter, *older.overlays), older.versions | EXPORTER
        return replace(older, overlays=overlays, versions=versions, imports=("optimum.exporters.onnx.__main__",))


class OnnxRuntimeInstallation(Installation):
    def lacks(self, options: EngineOptions) -> str:
        found = importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime")
        return "" if found else f"ONNX Runtime is not installed. Run: {extra_command('onnx')}"

    def environment(self, options: EngineOptions, base: Environment) -> Environment:
        return replace(base, imports=("onnx",))  # it takes half a second


class OnnxRuntimeEngine(Engine):
    title = "ONNX Runtime"
    tasks = ("decoder", "encoder-decoder", "encoder")
    backend = "harness.engines.onnxruntime.backend:OnnxRuntime"
    explainer = "harness.engines.onnxruntime.explainer:OnnxExplainer"
    fixer = "harness.engines.onnxruntime.fixer:ExportFixer"
    converter = OptimumExporter()
    searches_beams, runs_files_as_stored = False, True
    sharding = OneProcess(title)
    installation = OnnxRuntimeInstallation("onnxruntime", imports=("onnx",))
    usual = UsualVariant("onnx", ("float32", QUANTIZED_KEY))
    takes_tp_plan = False
    tables = {"load": LoadOptions, "convert": ConvertOptions, "decode": NoOptions}  # the harness does the decoding

    def recognises(self, path: Path) -> bool:
        return bool(graphs_in(path)) if path.is_dir() else path.suffix.lower() == ".onnx"

    def models_among(self, files: Sequence[str]) -> dict[str, list[str]]:
        models = {}
        for first, graphs in graphs_by_model(files).items():
            folder = Path(first).parent
            places = [first, str(folder)] if folder.name == "onnx" else [first]
            data = [x for x in files if x.startswith(tuple(graphs)) and x not in graphs]  # such as model.onnx_data
            models[first] = [*graphs, *data, *(x for place in places for x in small_files_beside(place, files))]
        return models

    def open(self, path: Path, options: EngineOptions) -> Artifact:
        if not importlib.util.find_spec("onnx"):
            raise HarnessError(self.installation.lacks(options))
        from harness.engines.onnxruntime.artifact import Export  # it takes the extra

        return Export(path)

    def needs(self, shape: Shape, options: EngineOptions, dtype: str, layout: Layout, device: str) -> Needs:
        weights = 2 * shape.parameters * bytes_of(dtype)  # the optimized graph, and the unoptimized beside it
        if not options.load.get("fold_constants", True):
            weights = min(weights, 2 * self._stored_bytes(shape, options) + 8 * shape.largest_tensor)
        if device == "cuda":
            return Needs(LIGHT_PROCESS + CUDA_CONTEXT + weights // 2, CUDA_CONTEXT + weights)
        return Needs(LIGHT_PROCESS + weights)

    def low_memory_options(self, options: EngineOptions) -> dict[str, Any]:
        return {} if "fold_constants" in options.load else {"fold_constants": False}

    def _stored_bytes(self, shape: Shape, options: EngineOptions) -> int:
        if options.path:
            return sum(file.stat().st_size for file in self.open(Path(options.path), options).files())
        return shape.parameters * bytes_of(str(options.convert.get("quantization", "float32")))

    def first_variant(self, shape: Shape) -> str:
        return _FIRST_VARIANT if shape.task in self.tasks else ""
