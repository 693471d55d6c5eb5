"""Converts a reference with CTranslate2's own converter."""

import inspect
import shutil
from pathlib import Path
from typing import Any

from ctranslate2.converters import TransformersConverter

from harness.engines.ctranslate2.whisper_folder import FEATURES, TOKENIZER
from harness.protocol import Unsupported
from harness.support import trust
from harness.support.errors import HarnessError
from harness.support.files import read_json, write_json
from harness.tokenizer.tokenizing import load_tokenizer


def convert(source: Path, destination: Path, options: dict[str, Any]) -> None:
    writing = {key: options.pop(key) for key in ("quantization", "vmap") if key in options}
    known = list(inspect.signature(TransformersConverter).parameters)[1:]
    if unknown := sorted(set(options) - set(known)):
        raise HarnessError(
            f"The converter has no option {unknown[0]!r}. `convert` takes: quantization, vmap, {', '.join(known)}."
        )
    if trust.remote_code:
        options["trust_remote_code"] = True
    try:
        TransformersConverter(str(source), **options).convert(str(destination), **writing)
    except (NotImplementedError, ValueError) as error:
        if "not a valid quantization" in str(error):
            raise HarnessError(f"{error}.") from error
        if isinstance(error, NotImplementedError) or "No conversion is registered" in str(error):
            raise Unsupported(f"the converter refuses it: {str(error).split(' (supported')[0]}") from error
        raise
    if read_json(source / "config.json").get("model_type") == "whisper":
        _add_what_faster_whisper_reads(source, destination)


def _add_what_faster_whisper_reads(source: Path, destination: Path) -> None:
    for name in (TOKENIZER, FEATURES):
        if (source / name).exists():
            shutil.copyfile(source / name, destination / name)
    if not (destination / TOKENIZER).exists():
        load_tokenizer(str(source)).backend_tokenizer.save(str(destination / TOKENIZER))
    if not (destination / FEATURES).exists():
        write_json(destination / FEATURES, {"feature_size": read_json(source / "config.json").get("num_mel_bins", 80)})
