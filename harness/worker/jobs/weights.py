"""Sets an artifact's tensors beside the reference's, and runs neither."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.reference.model import load_reference
from harness.trace.golden import load_golden
from harness.wire.jobs import CompareWeights
from harness.wire.messages import Context
from harness.worker.jobs.rounded import paired


def run(context: Context, job: CompareWeights) -> list[dict[str, Any]]:
    model = load_reference(job.path, load_golden(Path(job.golden)).facts, context, streamed=job.streamed).model
    return list(map(asdict, paired(job.artifact, model).comparisons(context.share_done)))
