"""Sets an artifact's tensors beside the reference's. Only for a calibrated scheme does it run the reference."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from harness.artifact import open_address
from harness.probes.client import BackendClient, client_for
from harness.reference.inputs_seen import watching_inputs
from harness.reference.model import load_reference
from harness.reference.weights import reading_from
from harness.trace.golden import Entry, Golden, load_golden
from harness.trace.noise import position_errors
from harness.trace.routes import Routing
from harness.weights.by_name import NamedPairs
from harness.weights.calibrated import settle_calibration
from harness.weights.comparison import TensorComparison
from harness.wire.jobs import CompareWeights
from harness.wire.messages import Context
from harness.worker.jobs.rounded import paired

_PROMPTS = 32
_SAME_OUTPUT = 0.01  # nats. Scales that cancel leave float32's own error, and one that does not moves far more.


def run(context: Context, job: CompareWeights) -> list[dict[str, Any]]:
    golden = load_golden(Path(job.golden))
    reference = load_reference(job.path, golden.facts, context, streamed=job.streamed)
    client, pairs = client_for(reference, golden, lambda: context.progress("")), paired(job.artifact, reference.model)
    prompts = golden.group("text")[:_PROMPTS] if golden.positions else []
    with watching_inputs(reference.model) as seen:
        client.differences(prompts if open_address(job.artifact).is_held_to_activations else [])
    if isinstance(pairs, NamedPairs):
        pairs.is_merged = job.is_merged
    compared = settle_calibration(list(pairs.comparisons(context.share_done, seen)))
    if isinstance(pairs, NamedPairs) and prompts:
        compared += _scales_that_do_not_cancel(pairs, client, golden, prompts)
    return list(map(asdict, compared))


def _scales_that_do_not_cancel(
    pairs: NamedPairs, client: BackendClient, golden: Golden, prompts: list[Entry]
) -> Iterator[TensorComparison]:
    """It spoils the reference's weights."""
    if not (smoothed := pairs.smoothed_reference()).tensors:
        return
    with reading_from(smoothed, client.backend.model), client.routed_by(Routing(golden.routes)):
        error = np.concatenate([position_errors(each) for each in client.differences(prompts)[0]]).max()
    if not error <= _SAME_OUTPUT:
        fault = f"has scales moved between layers that do not cancel: they alone move the output by {error:.2g}"
        yield TensorComparison(name="the checkpoint", rows=1, width=1, fault=fault)
