"""The reference's largest activation in each module, in the order in which they run."""

from pathlib import Path

from harness.jobs import WatchActivations
from harness.messages import Context
from harness.trace.golden import load_golden
from harness.worker import rounding
from harness.worker.client import client_for
from harness.worker.jobs import runs
from harness.worker.reference.model import load_reference


@runs(WatchActivations)
def run(context: Context, job: WatchActivations) -> list[tuple[str, float]]:
    recorded = load_golden(Path(job.golden))
    reference = load_reference(job.path, recorded.facts, context)
    with rounding.watching_activations(reference.model) as largest:
        for _ in client_for(reference, recorded).by_group(recorded.entries):
            context.progress("explaining")
    return list(largest.items())
