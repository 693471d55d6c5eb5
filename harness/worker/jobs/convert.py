"""Converts a reference with an engine's converter."""

import pkgutil
from pathlib import Path

from harness.support.errors import BrokenLibrary
from harness.wire.failures import describe_error
from harness.wire.jobs import Convert
from harness.wire.messages import Context


def run(context: Context, job: Convert) -> None:
    context.progress("converting")
    try:
        # By name, as a converter may pass over a failed import of either.
        import torch  # noqa: F401
        import transformers  # noqa: F401

        convert = pkgutil.resolve_name(job.converter)
    except Exception as error:
        raise BrokenLibrary(f"the converter does not import: {describe_error(error)}") from error
    convert(Path(job.path), context.folder / "model", dict(job.options))
