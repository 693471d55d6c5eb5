"""Compares an artifact's tensors with the reference's. The reference is run only for a calibrated scheme."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness.artifact import open_address
from harness.backends.client import BackendClient, client_for
from harness.core.roundings import Address
from harness.core.step import Context
from harness.golden.golden import Entry, Golden
from harness.golden.noise import position_errors
from harness.golden.routes import Routing
from harness.reference.inputs_seen import watching_inputs
from harness.reference.model import load_reference
from harness.reference.rounded import paired
from harness.reference.weights import reading_from
from harness.weights.by_name import NamedPairs
from harness.weights.calibrated import settle_calibration
from harness.weights.comparison import TensorComparison, Unpaired
from harness.weights.smoothed_folders import SmoothedPairs

_PROMPTS = 32
_SAME_OUTPUT = 0.01  # nats. Scales that cancel leave float32's own error, and one that does not moves far more.


def compare_tensors(context: Context, golden: Golden, artifact: Address, *, is_merged: bool) -> list[TensorComparison]:
    reference = load_reference(context, golden.facts, lazily=True)
    client, pairs = client_for(reference, golden, context.progress), paired(artifact, reference.model)
    prompts = golden.group("text")[:_PROMPTS] if golden.positions else []
    with watching_inputs(reference.model) as seen:
        client.differences(prompts if open_address(artifact).is_held_to_activations else [])
    if isinstance(pairs, NamedPairs):
        pairs.is_merged = is_merged
    compared = settle_calibration(list(pairs.comparisons(context.share_done, seen)))
    unused = [x for x in compared if x.unpaired == Unpaired.EXTRA and x.name in reference.model.unexpected_keys]
    compared = [x for x in compared if x not in unused]
    # A trained head is compared under other names, or has an item of its own.
    compared += [] if golden.facts.head else [replace(x, unpaired=Unpaired.UNUSED) for x in unused]
    if isinstance(pairs, NamedPairs | SmoothedPairs) and prompts:
        compared += _scales_that_do_not_cancel(pairs, client, golden, prompts)
    return compared


def _scales_that_do_not_cancel(
    pairs: NamedPairs | SmoothedPairs, client: BackendClient, golden: Golden, prompts: list[Entry]
) -> Iterator[TensorComparison]:
    """A fault, if the scales that smoothing moved between layers change the output. Modifies the reference in place."""
    if not (smoothed := pairs.smoothed_reference()).tensors:
        return
    with reading_from(smoothed, client.backend.model), client.routed_by(Routing(golden.routes)):
        error = np.concatenate([position_errors(each) for each in client.differences(prompts)[0]]).max()
    if not error <= _SAME_OUTPUT:
        fault = f"has scales moved between layers that do not cancel: they alone move the output by {error:.2g}"
        yield TensorComparison(name="the checkpoint", rows=1, width=1, fault=fault)
