"""Sets an artifact's tensors beside the reference's, and runs neither."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.artifact import open_address
from harness.reference.model import load_reference
from harness.reference.recording.weights import describe_weights
from harness.reference.weights import ModelWeights
from harness.trace.golden import load_golden
from harness.weights.by_checksum import compare_by_checksum
from harness.weights.by_value import PairedSource
from harness.weights.source import ChecksummedSource
from harness.wire.jobs import CompareWeights
from harness.wire.messages import Context


def run(context: Context, job: CompareWeights) -> list[dict[str, Any]]:
    model = load_reference(job.path, load_golden(Path(job.golden)).facts, context).model
    source, tensors = open_address(job.artifact).weights(), []
    if isinstance(source, ChecksummedSource):
        weights = describe_weights(model, lambda: context.progress("reading weights"))
        return list(map(asdict, compare_by_checksum(source, weights)[0]))
    assert source
    for tensor in PairedSource(ModelWeights(model).untied_parameters(), source, model.config).comparisons():
        tensors.append(asdict(tensor))
        context.progress("reading weights")
    return tensors
