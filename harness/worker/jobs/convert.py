"""Converts a reference with CTranslate2's own converter."""

import inspect
from typing import Any

from harness.errors import BrokenLibrary, HarnessError
from harness.protocol import Unsupported
from harness.worker import trust
from harness.worker.job import Context, describe_error


def run(context: Context, *, path: str, options: dict[str, Any]) -> None:
    context.progress("converting")
    try:
        # By name, as the converter passes over a failed import of either.
        import torch  # noqa: F401
        import transformers  # noqa: F401
        from ctranslate2.converters import TransformersConverter
    except Exception as error:
        raise BrokenLibrary(f"the converter does not import: {describe_error(error)}") from error
    writing = {key: options.pop(key) for key in ("quantization", "vmap") if key in options}
    known = list(inspect.signature(TransformersConverter).parameters)[1:]
    if unknown := sorted(set(options) - set(known)):
        raise HarnessError(
            f"The converter has no option {unknown[0]!r}. `convert` takes: quantization, vmap, {', '.join(known)}."
        )
    if trust.remote_code:
        options["trust_remote_code"] = True
    try:
        TransformersConverter(path, **options).convert(str(context.folder / "model"), **writing)
    except (NotImplementedError, ValueError) as error:
        if "not a valid quantization" in str(error):
            raise HarnessError(f"{error}.") from error
        if isinstance(error, NotImplementedError) or "No conversion is registered" in str(error):
            raise Unsupported(f"the converter refuses it: {str(error).split(' (supported')[0]}") from error
        raise
