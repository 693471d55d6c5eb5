"""Converts a reference with CTranslate2's own converter."""

import inspect
from pathlib import Path
from typing import Any

from ctranslate2.converters import TransformersConverter

from harness.errors import HarnessError
from harness.protocol import Unsupported
from harness.worker import trust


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
