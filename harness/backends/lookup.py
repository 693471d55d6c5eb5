"""Finds a backend by its name, and holds it to the protocol."""

import importlib
import importlib.metadata
from collections.abc import Sequence
from typing import Any

from harness.core.failures import describe_error
from harness.core.roundings import BackendName
from harness.core.step import Context, step
from harness.protocol import Load, Loaded, Precision, Unsupported
from harness.support.dtypes import dtype_name
from harness.support.errors import BrokenLibrary, HarnessError

BACKEND_ENTRY_POINTS = "harness.backends"
_MODES = ("forward", "cached", "prefill", "chunked")


def find(backend: BackendName, needs: tuple[str, ...] = ()) -> Any:
    name, is_users = backend.name, not backend.location
    if ":" not in (target := backend.location or name):
        registered = {point.name: point.value for point in importlib.metadata.entry_points(group=BACKEND_ENTRY_POINTS)}
        if name not in registered:
            known = ", ".join([*backend.engines, *registered])
            raise HarnessError(f"There is no backend {name!r}. Use one of {known}, or write module:Class.")
        target = registered[name]
    module, _, attribute = target.partition(":")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        if is_users and not isinstance(error, ImportError | AttributeError):
            raise
        # A mistyped `module:Class` is the case's fault, whatever release is being tested.
        mistyped = isinstance(error, AttributeError) or getattr(error, "name", None) == module.partition(".")[0]
        if is_users and mistyped:
            raise HarnessError(
                f"The backend {name!r} does not import: {error}. Install it, or put it beside the case file."
            ) from error
        raise BrokenLibrary(f"the backend {name!r} does not import: {describe_error(error)}") from error
    missing = [method for method in ("describe", *needs) if not callable(getattr(found, method, None))]
    if missing and not hasattr(found, "__getattr__"):
        raise HarnessError(f"The backend {name!r} lacks {', '.join(missing)}. See harness.protocol.")
    return found


def lacks_cuda(backend: Any) -> str:
    """Why the backend cannot use a GPU here, by its optional `lacks_cuda()`."""
    return str(backend.lacks_cuda()) if hasattr(backend, "lacks_cuda") else ""


def precisions(backend: Any) -> dict[str, Precision]:
    return {precision.name: precision for precision in getattr(backend, "precisions", ())}


def check(backend: Any, loaded: Loaded, load: Load) -> None:
    if not isinstance(loaded, Loaded) or not loaded.modes or not set(loaded.modes) <= set(_MODES):
        raise HarnessError(f"A backend's describe() returns a Loaded, whose modes are among {', '.join(_MODES)}.")
    for name in ("vocabulary", "source_vocabulary", "stored", "split_layers", "notes", "defects"):
        values = getattr(loaded, name)
        if isinstance(values, str) or not isinstance(values, Sequence) or not all(isinstance(x, str) for x in values):
            raise HarnessError(f"A backend's describe() gives `{name}` as a list of strings.")
    for name in ("layers", "experts"):
        if not isinstance(values := getattr(loaded, name), list | tuple) or not all(type(x) is int for x in values):
            raise HarnessError(f"A backend's describe() gives `{name}` as a list of integers.")
    # Engines fall back silently. Only int8's choice of a float type for the rest is no fallback.
    own = load.dtype != "float32" and loaded.computed in precisions(backend)
    asked, computed = dtype_name(load.dtype), dtype_name(loaded.computed)
    if computed != asked and not own and not (asked == "int8" and computed.startswith("int8_")):
        raise Unsupported(f"asked for {asked}, the backend computes in {computed}")


def close(backend: Any) -> None:
    """Calls the backend's optional `close()`."""
    if hasattr(backend, "close"):
        backend.close()


@step
def try_backend(context: Context, backend: BackendName) -> str:
    """Imports a backend. Returns why it cannot use the GPU, if it cannot."""
    found = find(backend)
    return lacks_cuda(found) if context.device == "cuda" else ""
