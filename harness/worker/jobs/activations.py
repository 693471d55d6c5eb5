"""The reference's largest activation in each module, in the order in which they run."""

from pathlib import Path

from harness.probes.client import client_for
from harness.reference.activations import watching_activations
from harness.reference.model import load_reference
from harness.trace.golden import load_golden
from harness.wire.jobs import WatchActivations
from harness.wire.messages import Context


def run(context: Context, job: WatchActivations) -> list[tuple[str, float]]:
    recorded = load_golden(Path(job.golden))
    reference = load_reference(job.path, recorded.facts, context, streamed=job.streamed)
    with watching_activations(reference.model) as largest:
        for _ in client_for(reference, recorded).by_group(recorded.entries):
            context.progress("explaining")
    return list(largest.items())
