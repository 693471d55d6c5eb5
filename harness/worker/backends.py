"""Finds a backend by its name, and holds it to the protocol."""

import importlib
from collections.abc import Sequence
from typing import Any

from harness import registry
from harness.protocol import Load, Loaded, Unsupported
from harness.support.errors import BrokenLibrary, HarnessError
from harness.wire.failures import describe_error

_MODES = ("forward", "cached", "prefill")


def find(name: str, needs: tuple[str, ...] = ()) -> Any:
    engine = registry.find(name)
    if ":" not in (target := engine.backend):
        if name not in (installed := registry.registered_backends()):
            known = ", ".join([*registry.engines(), *installed])
            raise HarnessError(f"There is no backend {name!r}. Use one of {known}, or write module:Class.")
        target = installed[name]
    module, _, attribute = target.partition(":")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        if not engine.package and not isinstance(error, ImportError | AttributeError):
            raise
        # A mistyped `module:Class` is the case's fault, whatever release is being tested.
        mistyped = isinstance(error, AttributeError) or getattr(error, "name", None) == module.partition(".")[0]
        if mistyped and not engine.package:
            raise HarnessError(
                f"The backend {name!r} does not import: {error}. Install it, or put it beside the case file."
            ) from error
        raise BrokenLibrary(f"the backend {name!r} does not import: {describe_error(error)}") from error
    if missing := [m for m in ("describe", *needs) if not callable(getattr(found, m, None))]:
        raise HarnessError(f"The backend {name!r} lacks {', '.join(missing)}. See harness.protocol.")
    return found


def lacks_cuda(backend: Any) -> str:
    """Why the backend cannot use a GPU here, by its optional `lacks_cuda()`."""
    return str(backend.lacks_cuda()) if hasattr(backend, "lacks_cuda") else ""


def check(backend: Any, loaded: Loaded, load: Load) -> None:
    if not isinstance(loaded, Loaded) or not loaded.modes or not set(loaded.modes) <= set(_MODES):
        raise HarnessError(f"A backend's describe() returns a Loaded, whose modes are among {', '.join(_MODES)}.")
    for name in ("vocabulary", "source_vocabulary", "stored", "split_layers", "notes", "defects"):
        values = getattr(loaded, name)
        if isinstance(values, str) or not isinstance(values, Sequence) or not all(isinstance(x, str) for x in values):
            raise HarnessError(f"A backend's describe() gives `{name}` as a list of strings.")
    # Engines fall back silently. Only int8's choice of a float type for the rest is no fallback.
    own = load.dtype != "float32" and any(x.name == loaded.computed for x in getattr(backend, "precisions", ()))
    if loaded.computed != load.dtype and not own and not (load.dtype == "int8" and loaded.computed.startswith("int8_")):
        raise Unsupported(f"asked for {load.dtype}, the backend computes in {loaded.computed}")
