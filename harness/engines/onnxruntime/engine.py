"""What the coordinator knows of ONNX Runtime."""

from __future__ import annotations

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.engine import CONVERTER, Engine, extra_command
from harness.engines.onnxruntime.layout import graphs_in, layout_of
from harness.protocol import Loaded
from harness.support.errors import HarnessError
from harness.support.spelling import nearest
from harness.trace.golden import Golden
from harness.wire.shape import CUDA_CONTEXT, LIGHT_PROCESS, TORCH_PROCESS, Needs, Shape, bytes_of

if TYPE_CHECKING:
    from harness.case.schema import Variant
    from harness.cluster.task import Environment
    from harness.install.index import Index

# Optimum's exporter does not run under transformers 5, so it has an environment of its own.
EXPORTER, TRANSFORMERS = {"optimum-onnx": "0.1.0", "optimum": "2.1.0"}, "4.57.6"
# Each option's type, or its values.
_OPTIONS: dict[str, dict[str, Any]] = {
    "load": {
        "provider": str,
        "provider_options": dict,
        "session": dict,
        "threads": int,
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


class OnnxRuntimeEngine(Engine):
    """Reading a graph takes the extra, so that is imported where it is used."""

    title = "ONNX Runtime"
    package = "onnxruntime"
    variant_name = "onnx"
    dtypes = ("float32", "int8")
    tasks = ("decoder", "encoder-decoder", "encoder")
    backend = "harness.engines.onnxruntime.backend:OnnxRuntime"
    converter = "harness.engines.onnxruntime.converter:convert"
    weight_reader = "harness.engines.onnxruntime.weights:OnnxWeights"
    own_tokenizer = "harness.engines.onnxruntime.tokenizer:ExportedTokenizer"
    needs_torch = False

    def check_variant(self, variant: Variant) -> None:
        super().check_variant(variant)
        if variant.tp_plan is not None:
            raise ValueError("ONNX Runtime takes no `tp_plan`")
        for table, known in _OPTIONS.items():
            for key, value in getattr(variant, table).items():
                if key not in known:
                    hint = nearest(key, list(known)) if known else "The harness does the decoding."
                    raise ValueError(f"ONNX Runtime has no {table} option {key!r}. {hint}")
                if isinstance(known[key], tuple) and value not in known[key]:
                    raise ValueError(f"`{key}` is {value!r}. Choose from: {', '.join(known[key])}")
                if isinstance(known[key], type) and type(value) is not known[key]:
                    raise ValueError(f"`{key}` is {value!r}, and should be of type {known[key].__name__}")

    def lacks(self, variant: Variant | None = None) -> str:
        found = importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime")
        return "" if found else f"ONNX Runtime is not installed. Run: {extra_command('onnx')}."

    def storing(self, dtype: str) -> dict[str, Any]:
        return {"quantization": dtype} if dtype in _OPTIONS["convert"]["quantization"] else {}

    def files(self, path: Path) -> list[Path]:
        from harness.engines.onnxruntime import contents

        layout = layout_of(path)
        beside = map(
            layout.beside, ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")
        )
        return [*(file for graph in contents.graphs_of(layout) for file in graph.files), *filter(None, beside)]

    def recognises(self, path: Path) -> bool:
        return bool(graphs_in(path)) if path.is_dir() else path.suffix.lower() == ".onnx"

    def check_artifact(self, path: Path) -> None:
        if not importlib.util.find_spec("onnx"):
            raise HarnessError(self.lacks())
        from harness.engines.onnxruntime import contents

        contents.task_of(layout := layout_of(path))
        contents.contents(layout)

    def other_model(self, path: Path, golden: Golden) -> str:
        from harness.engines.onnxruntime import contents

        layout, facts = layout_of(path), golden.facts
        task, sizes = contents.task_of(layout), contents.matrix_sizes(layout)
        if (task, facts.task) == ("decoder", "encoder"):
            raise HarnessError(f"{path} gives a head's logits, and an encoder is checked by its last_hidden_state.")
        if task != facts.task:
            return f"it is of the kind {task}, and the reference is {facts.task}"
        if facts.embedding_width not in sizes and contents.runs_exactly(layout):
            return f"none of its matrices has the reference's width, {facts.embedding_width}"
        return ""

    def dtypes_for(self, path: Path, device: str) -> list[str]:
        self.check_artifact(path)
        from harness.engines.onnxruntime import contents

        production = contents.production_dtype(layout := layout_of(path))
        return list(dict.fromkeys(["float32", production])) if contents.runs_exactly(layout) else [production]

    def contents(self, path: Path) -> Loaded:
        from harness.engines.onnxruntime import contents

        return contents.contents(layout_of(path))

    def obstacle(self, shape: Shape, variant: Variant, ranks: int) -> str:
        return "ONNX Runtime runs in one process"

    def needs(self, shape: Shape, variant: Variant, dtype: str, ranks: int, device: str) -> Needs:
        weights = 2 * shape.parameters * bytes_of(dtype)  # the optimized graph, and the unoptimized beside it
        if device == "cuda":
            return Needs(LIGHT_PROCESS + CUDA_CONTEXT + weights // 2, CUDA_CONTEXT + weights)
        return Needs(LIGHT_PROCESS + weights)

    def conversion_needs(self, shape: Shape, variant: Variant) -> Needs:
        return Needs(TORCH_PROCESS + 12 * shape.parameters, disk=8 * shape.parameters)

    def environment(self, variant: Variant, base: Environment, role: str, index: Index) -> Environment:
        if role != CONVERTER or variant.python:
            return base
        from harness.install.index import CannotInstall
        from harness.matrix.environments import Installer
        from harness.matrix.versions import Pin

        try:
            older = Installer(index.wheels).environment([Pin("transformers", TRANSFORMERS)])
            # Without their dependencies: the installer would not know this torch, and fetch gigabytes of another.
            exporter = [str(index.installed(f"{name}-{x}", f"{name}=={x}")) for name, x in EXPORTER.items()]
        except CannotInstall as error:
            raise HarnessError(f"Optimum's exporter cannot be installed: {error}") from error
        versions = base.versions | EXPORTER | {"transformers": TRANSFORMERS}
        return replace(base, overlays=(*exporter, *older.overlays, *base.overlays), versions=versions)

    def first_variant(self, shape: Shape) -> str:
        return _FIRST_VARIANT if shape.task in self.tasks else ""
