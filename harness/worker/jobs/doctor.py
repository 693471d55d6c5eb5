"""Whether a backend's library imports, and whether it can use the GPU."""

from harness.wire.jobs import TryBackend
from harness.wire.messages import Context
from harness.worker import backends


def run(context: Context, job: TryBackend) -> str:
    found = backends.find(job.backend)
    return backends.lacks_cuda(found) if context.device == "cuda" else ""
