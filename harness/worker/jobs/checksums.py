"""Adds the record of the weights to a golden that was recorded without it."""

from dataclasses import replace
from pathlib import Path

from harness.reference.model import load_reference
from harness.reference.recording.weights import describe_weights
from harness.trace.golden import load_golden, save_golden
from harness.wire.jobs import AddChecksums
from harness.wire.messages import Context


def run(context: Context, job: AddChecksums) -> None:
    golden = load_golden(Path(job.golden))
    model = load_reference(job.path, golden.facts, context, streamed=job.streamed).model
    weights = describe_weights(model, context.share_done)
    save_golden(replace(golden, weights=weights), context.folder / "golden.safetensors")
