"""Checks that a converted or sharded model is still the same model.

The names here and in `harness.protocol` are public. All other modules may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from harness.support.errors import HarnessError
from harness.support.platforms import require_linux

if TYPE_CHECKING:
    from harness.results import Cell, Results, check, load_results, run_cases

__all__ = ["Cell", "HarnessError", "Results", "check", "load_results", "run_cases"]


def __getattr__(name: str) -> Any:
    """Late, because the command and the pytest plugin import this package too, and must start fast."""
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    require_linux()
    return getattr(importlib.import_module("harness.results"), name)
