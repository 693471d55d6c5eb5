"""Whether a backend's library imports, and whether it can use the GPU."""

from harness.worker import backends
from harness.worker.job import Context


def run(context: Context, *, backend: str) -> str:
    found = backends.find(backend)
    return backends.lacks_cuda(found) if context.device == "cuda" else ""
