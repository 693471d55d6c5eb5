"""The steps that make an artifact: an engine's converter, and its cutter."""

import pkgutil
from pathlib import Path
from typing import Any

from harness.core.failures import describe_error
from harness.core.roundings import Address
from harness.core.step import Context, step
from harness.support.errors import BrokenLibrary


@step
def convert(context: Context, converter: str, options: dict[str, Any], source: str) -> None:
    """Converts the reference into the folder `model`. `source` identifies it, and the files that the options name."""
    context.progress("converting")
    try:
        # By name, as a converter may pass over a failed import of either.
        import torch  # noqa: F401
        import transformers  # noqa: F401

        function = pkgutil.resolve_name(converter)
    except Exception as error:
        raise BrokenLibrary(f"the converter does not import: {describe_error(error)}") from error
    function(Path(context.reference_path), context.output / "model", dict(options))


@step
def cut_artifact(context: Context, cutter: str, artifact: Address, layers: int) -> None:
    """Writes the artifact's first layers into the folder `model`."""
    context.progress("cutting")
    pkgutil.resolve_name(cutter)(Path(artifact.path), layers, context.output / "model")
