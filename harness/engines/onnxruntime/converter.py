"""Exports a reference with Optimum, and quantizes the export with ONNX Runtime's own tools."""

import shutil
from pathlib import Path
from typing import Any

from optimum.exporters.onnx import main_export

from harness.protocol import Unsupported
from harness.reference import architecture
from harness.support import trust

_TASKS = {
    "decoder": "text-generation-with-past",
    "encoder-decoder": "text2text-generation-with-past",
    "encoder": "feature-extraction",
}
_REFUSALS = ("custom or unsupported architecture", "doesn't support task", "only supports the tasks")
_BY_HEAD = {
    "TokenClassification": "token-classification",
    "QuestionAnswering": "question-answering",
    "ImageClassification": "image-classification",
}


def convert(source: Path, destination: Path, options: dict[str, Any]) -> None:
    config = architecture.config_in(str(source))
    task = _BY_HEAD.get(architecture.head_of(config)) or _TASKS[architecture.task_of(config)]
    quantization = options.pop("quantization", None)
    if not options.pop("cache", True):
        task = task.removesuffix("-with-past")
    try:
        main_export(
            str(source),
            destination,
            task=task,
            dtype="fp32",
            library_name="transformers",
            do_validation=False,
            # Merging the decoders would hide their weights from the quantizer, inside an If.
            no_post_process=True,
            trust_remote_code=trust.remote_code,
            **options,
        )
    except ValueError as error:
        if any(refusal in str(error) for refusal in _REFUSALS):
            raise Unsupported(f"the exporter refuses it: {str(error).partition('. ')[0]}") from error
        raise
    for graph in sorted(destination.glob("*.onnx")) if quantization else ():
        (_to_int8 if quantization == "int8" else _to_float16)(graph, rounded := destination / "rounded" / graph.name)
        for old in destination.glob(f"{graph.name}*"):
            old.unlink()
        for new in rounded.parent.iterdir():
            shutil.move(new, destination)
        rounded.parent.rmdir()


def _to_int8(graph: Path, result: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    result.parent.mkdir()
    large = any(graph.parent.glob(f"{graph.name}?data"))
    # Without VNNI, products of 8-bit weights saturate. 7 bits, with a scale for each output, are safe on every CPU.
    quantize_dynamic(graph, result, per_channel=True, reduce_range=True, use_external_data_format=large)


def _to_float16(graph: Path, result: Path) -> None:
    import onnx
    from onnxruntime.transformers.onnx_model import OnnxModel

    result.parent.mkdir()
    model = OnnxModel(onnx.load(graph))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(result), use_external_data_format=any(graph.parent.glob(f"{graph.name}?data")))
