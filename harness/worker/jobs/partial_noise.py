"""Measures the noise of rounding only those weights that a folder stores rounded.

A converter renames, fuses and transposes tensors, so they are recognised by their rows' values.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.folder import Folder, read_folder
from harness.trace import store
from harness.trace.golden import load_golden
from harness.trace.noise import measure_noise
from harness.worker import rounding
from harness.worker.asking import asker_for
from harness.worker.backends.transformers import load_reference
from harness.worker.job import Context

_SAME = 3e-7  # relative: float32's last places


def run(context: Context, *, path: str, golden: str, converted: str, dtypes: list[str]) -> None:
    recorded, folder = load_golden(Path(golden)), read_folder(Path(converted))
    arrays: dict[str, Any] = {}
    for dtype in dtypes:
        reference = load_reference(path, recorded.facts, context)
        asker = asker_for(reference, recorded, lambda: context.progress("measuring"))
        with rounding.stored_as(reference.model, dtype, partial(_is_among, _stored_marks(folder, dtype), dtype)):
            differences, overturned = asker.differences(recorded.entries)
        noise = measure_noise(differences, [entry.group for entry in recorded.entries], overturned)
        arrays |= {f"{dtype}/by_sequence": noise.by_sequence, f"{dtype}/by_slice": noise.by_slice}
    store.save(context.folder / "output", version=1, description=dtypes, arrays=arrays)


def _stored_marks(folder: Folder, dtype: str) -> Any:
    def values(name: str) -> Any:
        tensor = folder.tensors[name]
        return torch.from_numpy(np.array(folder.content(name))).view(getattr(torch, tensor.dtype)).view(tensor.shape)

    names = [name for name, tensor in folder.tensors.items() if tensor.dtype == dtype and tensor.shape]
    if dtype == "int8":
        marks = [values(f"{name}_scale").double() for name in names if f"{name}_scale" in folder.tensors]
    else:
        marks = [_row_sums(values(name)) for name in names]
    return torch.cat(marks).sort().values


def _row_sums(rows: Any) -> Any:
    return rows.reshape(len(rows), -1).abs().sum(1, dtype=torch.float64)


def _is_among(stored: Any, dtype: str, rows: Any) -> bool:
    """Most of the weight's rows have a mark that the folder has too: an int8 row's scale, or another's sum."""
    rows = rows.cpu().reshape(len(rows), -1)
    own = 127 / rows.abs().amax(1).double() if dtype == "int8" else _row_sums(rows.to(getattr(torch, dtype)))
    above = stored[torch.searchsorted(stored, own * (1 - _SAME)).clamp(max=len(stored) - 1)]
    return bool(((above - own).abs() <= _SAME * own).double().mean() > 0.5)
