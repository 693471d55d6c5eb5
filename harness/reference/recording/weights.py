"""Describes each of the reference's tensors, for the weights link."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from harness.reference.weights import ModelWeights, Slot
from harness.trace.checksums import PLUS_ONE, Weight, is_expected, project_rows, row_checksums, summary_of, sums_of
from harness.trace.sketch import Floats
from harness.weights.source import EVERY_ROW
from harness.weights.types import BUILT_IN, FLOAT16

_BLOCK = 1 << 16  # values rounded at once, so that they stay in the CPU's cache
_POSITION_OFFSET = 2  # BART, OPT and RoBERTa count positions from here


def describe_weights(model: Any, tick: Callable[[], None]) -> list[Weight]:
    weights, described = ModelWeights(model), list[Weight]()
    for tensor in dict.fromkeys(weights.tensors.values()):
        tick()
        slot, rows = weights.slots[tensor.name], tensor.read(EVERY_ROW)
        expected = slot.is_parameter and is_expected(tensor.name, rows)  # engines compute buffers anew
        described += _describe(slot, rows, _forms(tensor.name, len(rows), model.config), expected=expected)
        if rows.ndim == 1 and model.config.model_type.startswith("t5gemma"):
            for loaded in (rows, FLOAT16.rounded(rows)):
                described += _describe(slot, loaded + 1, {PLUS_ONE: EVERY_ROW}, expected=expected)
    return described


def _forms(name: str, rows: int, config: Any) -> dict[str, slice]:
    """The stretches of a tensor that converters store."""
    forms = {"": EVERY_ROW}
    if "position" in name and rows > _POSITION_OFFSET:
        forms["from the offset"] = slice(_POSITION_OFFSET, None)
    if config.model_type == "marian" and rows in (config.vocab_size, config.decoder_vocab_size):
        forms["without padding"] = slice(-1)
    if "gate_up_proj" in name:
        forms |= {"first half": slice(rows // 2), "second half": slice(rows // 2, None)}
    return forms


def _describe(slot: Slot, rows: Floats, forms: dict[str, slice], *, expected: bool) -> Iterator[Weight]:
    step = max(1, _BLOCK // rows[0].size)
    blocks = [rows[start : start + step] for start in range(0, len(rows), step)]
    halves = [x for x in ("float16", "bfloat16") if all(np.array_equal(BUILT_IN[x].rounded(y), y) for y in blocks)]
    checksums = {}
    for storage, kind in BUILT_IN.items():
        if storage.partition("+")[0] in halves and "+" in storage:
            continue  # the same as without the half precision
        if rows.ndim > 1 or kind.name != "int8":
            checksums[storage] = np.concatenate([row_checksums(*kind.encoded(block)) for block in blocks])
    projected = np.concatenate([project_rows(block) for block in blocks])
    for form, stretch in forms.items():
        norm, projections = summary_of(projected[stretch])
        yield Weight(
            name=slot.name,
            rows=len(projected[stretch]),
            width=rows.shape[1] if rows.ndim > 1 else 0,
            form=form,
            quantized=slot.is_quantized,
            expected=expected,
            lossless=tuple(halves),
            sums={storage: sums_of(each[stretch]) for storage, each in checksums.items()},
            norm=norm,
            projections=projections,
        )
