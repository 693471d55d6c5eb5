"""Measures the noise of rounding only those weights that a folder stores rounded.

A converter renames, fuses and transposes tensors, so they are recognised by their rows' values.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.jobs import MeasurePartialNoise
from harness.messages import Context
from harness.trace import store
from harness.trace.golden import load_golden
from harness.trace.noise import measure_noise
from harness.worker import rounding
from harness.worker.client import client_for
from harness.worker.jobs import runs
from harness.worker.reference.model import load_reference

_SAME = 3e-7  # relative: float32's last places


@runs(MeasurePartialNoise)
def run(context: Context, job: MeasurePartialNoise) -> None:
    golden, (dtypes, marks) = load_golden(Path(job.golden)), store.load(Path(job.marks), version=1)
    arrays: dict[str, Any] = {}
    for dtype in dtypes:
        reference = load_reference(job.path, golden.facts, context)
        client = client_for(reference, golden, lambda: context.progress("measuring"))
        stored = torch.tensor(marks[dtype]).double().sort().values
        with rounding.stored_as(reference.model, dtype, partial(_is_among, stored, dtype)):
            differences, overturned = client.differences(golden.entries)
        noise = measure_noise(differences, [entry.group for entry in golden.entries], overturned)
        arrays |= {f"{dtype}/by_sequence": noise.by_sequence, f"{dtype}/by_slice": noise.by_slice}
    store.save(context.folder / "noise.safetensors", version=1, description=dtypes, arrays=arrays)


def _row_sums(rows: Any) -> Any:
    return rows.reshape(len(rows), -1).abs().sum(1, dtype=torch.float64)


def _is_among(stored: Any, dtype: str, rows: Any) -> bool:
    """Most of the weight's rows have a mark that the folder has too: an int8 row's scale, or another's sum."""
    rows = rows.cpu().reshape(len(rows), -1)
    own = 127 / rows.abs().amax(1).double() if dtype == "int8" else _row_sums(rows.to(getattr(torch, dtype)))
    above = stored[torch.searchsorted(stored, own * (1 - _SAME)).clamp(max=len(stored) - 1)]
    return bool(((above - own).abs() <= _SAME * own).double().mean() > 0.5)
