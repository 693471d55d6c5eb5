"""One module for each job of `harness.wire.jobs`."""

from collections.abc import Callable
from typing import Any, TypeVar

from harness.wire.messages import Context, Job

R = TypeVar("R")


def runs(kind: type[Job[R]]) -> Callable[[Callable[[Context, Any], R]], Callable[[Context, Any], R]]:
    """Marks a module's `run`, so that mypy holds what it returns to what the job promises."""
    return lambda function: function
