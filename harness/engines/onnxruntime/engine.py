"""What the coordinator knows of ONNX Runtime."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.artifact import Artifact, small_files_beside
from harness.engine import Converter, Engine, EngineOptions, Installation, OneProcess, UsualVariant
from harness.engines.onnxruntime.layout import graphs_by_model, graphs_in
from harness.install.environment import Environment
from harness.install.index import CannotInstall, Index
from harness.install.layers import Pin, layered
from harness.support.errors import HarnessError
from harness.support.spelling import extra_command, nearest
from harness.wire.shape import CUDA_CONTEXT, LIGHT_PROCESS, TORCH_PROCESS, Needs, Shape, bytes_of

# Optimum's exporter does not run under transformers 5, so it has an environment of its own.
EXPORTER, TRANSFORMERS = {"optimum-onnx": "0.1.0", "optimum": "2.1.0"}, "4.57.6"
# Each option's type, or its values.
_OPTIONS: dict[str, dict[str, Any]] = {
    "load": {
        "provider": str,
        "provider_options": dict,
        "session": dict,
        "threads": int,
        "fold_constants": bool,
        "optimization": ("none", "basic", "extended", "all"),
    },
    "convert": {"quantization": ("int8", "float16"), "cache": bool, "opset": int},
    "decode": {},
}
_FIRST_VARIANT = """\
# An ONNX export on ONNX Runtime.
# [variants.onnx]
# backend = "onnxruntime"
# path = "../onnx/model.onnx"   # without it, Optimum exports the reference"""


class OptimumExporter(Converter):
    function = "harness.engines.onnxruntime.converter:convert"

    def storing(self, dtype: str) -> dict[str, Any]:
        return {"quantization": dtype} if dtype in _OPTIONS["convert"]["quantization"] else {}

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
        return replace(older, overlays=(*exporter, *older.overlays), versions=older.versions | EXPORTER)


class OnnxRuntimeInstallation(Installation):
    def lacks(self, options: EngineOptions) -> str:
        found = importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime")
        return "" if found else f"ONNX Runtime is not installed. Run: {extra_command('onnx')}"


class OnnxRuntimeEngine(Engine):
    title = "ONNX Runtime"
    tasks = ("decoder", "encoder-decoder", "encoder")
    backend = "harness.engines.onnxruntime.backend:OnnxRuntime"
    converter = OptimumExporter()
    searches_beams = False
    sharding = OneProcess(title)
    installation = OnnxRuntimeInstallation("onnxruntime", imports=("onnx",))
    usual = UsualVariant("onnx", ("float32", "int8"))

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

    def check_options(self, options: EngineOptions) -> None:
        if options.tp_plan is not None:
            raise ValueError("ONNX Runtime takes no `tp_plan`")
        for table, known in _OPTIONS.items():
            for key, value in getattr(options, table).items():
                if key not in known:
                    hint = nearest(key, list(known)) if known else "The harness does the decoding."
                    raise ValueError(f"ONNX Runtime has no {table} option {key!r}. {hint}")
                if isinstance(known[key], tuple) and value not in known[key]:
                    raise ValueError(f"`{key}` is {value!r}. Choose from: {', '.join(known[key])}")
                if isinstance(known[key], type) and type(value) is not known[key]:
                    raise ValueError(f"`{key}` is {value!r}, and should be of type {known[key].__name__}")

    def needs(self, shape: Shape, options: EngineOptions, dtype: str, ranks: int, device: str) -> Needs:
        weights = 2 * shape.parameters * bytes_of(dtype)  # the optimized graph, and the unoptimized beside it
        if not options.load.get("fold_constants", True):
            weights = min(weights, 2 * self._stored_bytes(shape, options) + 8 * shape.largest_tensor)
        if device == "cuda":
            return Needs(LIGHT_PROCESS + CUDA_CONTEXT + weights // 2, CUDA_CONTEXT + weights)
        return Needs(LIGHT_PROCESS + weights)

    def leaner(self, options: EngineOptions) -> dict[str, Any]:
        return {} if "fold_constants" in options.load else {"fold_constants": False}

    def _stored_bytes(self, shape: Shape, options: EngineOptions) -> int:
        if options.path:
            return sum(file.stat().st_size for file in self.open(Path(options.path), options).files())
        return shape.parameters * bytes_of(str(options.convert.get("quantization", "float32")))

    def first_variant(self, shape: Shape) -> str:
        return _FIRST_VARIANT if shape.task in self.tasks else ""
