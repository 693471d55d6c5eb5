"""The reference's largest activation in each module, in the order in which they run."""

from pathlib import Path

from harness.trace.golden import load_golden
from harness.worker import rounding
from harness.worker.asking import asker_for
from harness.worker.backends.transformers import load_reference
from harness.worker.job import Context


def run(context: Context, *, path: str, golden: str) -> list[tuple[str, float]]:
    recorded = load_golden(Path(golden))
    reference = load_reference(path, recorded.facts, context)
    with rounding.watching_activations(reference.model) as largest:
        for _ in asker_for(reference, recorded).by_group(recorded.entries):
            context.progress("explaining")
    return list(largest.items())
