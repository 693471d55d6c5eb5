"""Which files make up an export. It takes no package."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.support.errors import HarnessError

_ROLES = ("encoder_model", "decoder_model_merged", "decoder_with_past_model", "decoder_model", "model")
# transformers.js keeps each precision beside the others: model.onnx, model_quantized.onnx, model_fp16.onnx.
_NAME = re.compile(rf"({'|'.join(_ROLES)})(_.+)?\.onnx")


@dataclass(frozen=True)
class Layout:
    main: Path  # the only graph, or the decoder's first pass
    encoder: Path | None = None
    with_past: Path | None = None  # the decoder's later passes, where they have a graph of their own

    @property
    def graphs(self) -> list[Path]:
        return [path for path in (self.encoder, self.main, self.with_past) if path]

    def beside(self, name: str) -> Path | None:
        """A file of the Hugging Face folder that the export is, or lies in."""
        folder = self.main.parent
        places = [folder, folder.parent] if folder.name == "onnx" else [folder]
        return next((place / name for place in places if (place / name).exists()), None)


def graphs_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))


def graphs_by_model(files: Sequence[str]) -> dict[str, list[str]]:
    """Sorts a repository's graphs into models, each under its first file. A merged decoder makes the others spare."""
    models: dict[object, list[str]] = {}
    for file in sorted(map(Path, files)):
        if file.suffix == ".onnx":
            named = _NAME.fullmatch(file.name)
            models.setdefault((file.parent, named[2]) if named and named[1] != "model" else file, []).append(str(file))
    merged = [
        [x for x in own if "encoder_model" in x or "_merged" in x] if "_merged" in "".join(own) else own
        for own in models.values()
    ]
    return {own[0]: own for own in merged}


def layout_of(path: Path) -> Layout:
    if path.is_dir():
        return layout_of(_usual(path))
    if not path.is_file():
        raise HarnessError(f"There is no file {path}. Give the export's .onnx file, or its folder.")
    if not (named := _NAME.fullmatch(path.name)) or named[1] == "model":
        return Layout(path)
    found = {x: file for x in _ROLES if (file := path.with_name(f"{x}{named[2] or ''}.onnx")).is_file()}
    encoder = found.get("encoder_model")
    wants_merged = named[1] in ("encoder_model", "decoder_model_merged")
    if "decoder_model_merged" in found and (wants_merged or "decoder_model" not in found):
        return Layout(found["decoder_model_merged"], encoder, path if named[1] == "decoder_with_past_model" else None)
    if "decoder_model" not in found:
        raise HarnessError(f"{path} is part of a model, and there is no decoder_model{named[2] or ''}.onnx beside it.")
    return Layout(found["decoder_model"], encoder, found.get("decoder_with_past_model"))


def _usual(folder: Path) -> Path:
    """The unquantized model, or the only one."""
    models: dict[str, Path] = {}
    for file in graphs_in(folder)[::-1]:
        named = _NAME.fullmatch(file.name)
        models.setdefault((named[2] or "") if named else file.name, file)
    if "" not in models and len(models) != 1:
        names = f": {', '.join(sorted(file.name for file in models.values()))}" if models else ""
        raise HarnessError(f"{folder} has {len(models)} ONNX models{names}. Name one file.")
    return models.get("") or next(iter(models.values()))
