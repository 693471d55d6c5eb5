"""Describes each of the reference's tensors, for the weights link."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from harness.golden.checksums import (
    PLUS_ONE,
    Checksums,
    Weight,
    is_expected,
    project_rows,
    row_checksums,
    summary_of,
    sums_of,
)
from harness.golden.sketch import Floats
from harness.reference.weights import ModelWeights, Slot
from harness.support.blocks import map_blocks
from harness.weights.merges import OF_MERGE
from harness.weights.source import EVERY_ROW, Tensor, by_share_done
from harness.weights.types import BUILT_IN, FLOAT16

_HALVES = ("float16", "bfloat16")
_BLOCK = 1 << 18  # values rounded at once, so that they stay in the CPU's cache
_POSITION_OFFSET = 2  # BART, OPT and RoBERTa count positions from here


def describe_weights(model: Any, share_done: Callable[[float], None]) -> list[Weight]:
    weights, described = ModelWeights(model), list[Weight]()
    tensors = list(dict.fromkeys(weights.tensors.values()))
    for tensor in by_share_done(tensors, share_done):
        slot = weights.slots[tensor.name]
        forms = _forms(tensor.name, tensor.rows, model.config)
        described += _describe(slot, tensor, forms)
        for merge, merged in tensor.half_merges.items():
            described += _describe(slot, merged, {f"{merge}{OF_MERGE}{form}": x for form, x in forms.items()})
        if not tensor.width and model.config.model_type.startswith("t5gemma"):
            for loaded in (rows := tensor.read(EVERY_ROW), FLOAT16.rounded(rows)):
                shifted = replace(tensor, read=(loaded + 1).__getitem__)
                own = _describe(slot, shifted, {PLUS_ONE: EVERY_ROW})
                described += [replace(x, expected=described[-1].expected) for x in own]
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


class _BlockRecord(NamedTuple):
    halves: list[str]  # the half precisions that keep it exactly
    checksums: dict[str, Checksums]
    projected: Floats


def _record(rows: Floats) -> _BlockRecord:
    halves = [x for x in _HALVES if np.array_equal(BUILT_IN[x].rounded(rows), rows)]
    checksums: dict[str, Checksums] = {}
    for storage, kind in BUILT_IN.items():
        if rows.ndim > 1 or kind.name != "int8":
            is_known = _is_plain_int8(storage, halves)
            checksums[storage] = checksums["int8"] if is_known else row_checksums(*kind.encoded(rows))
    return _BlockRecord(halves, checksums, project_rows(rows))


def _is_plain_int8(storage: str, halves: list[str]) -> bool:
    return "+" in storage and storage.partition("+")[0] in halves


def _describe(slot: Slot, tensor: Tensor, forms: dict[str, slice]) -> Iterator[Weight]:
    blocks = map_blocks(lambda rows: _record(tensor.read(rows)), tensor.rows, tensor.width, _BLOCK)
    halves = [x for x in _HALVES if all(x in block.halves for block in blocks)]
    storages = [x for x in blocks[0].checksums if not _is_plain_int8(x, halves)]
    checksums = {x: np.concatenate([block.checksums[x] for block in blocks]) for x in storages}
    projected = np.concatenate([block.projected for block in blocks])
    for form, stretch in forms.items():
        norm, projections = summary_of(projected[stretch])
        yield Weight(
            name=slot.name,
            rows=len(projected[stretch]),
            width=tensor.width,
            form=form,
            quantized=slot.is_quantized,
            expected=slot.is_parameter and is_expected(tensor.name, projected),  # engines compute buffers anew
            lossless=tuple(halves),
            sums={storage: sums_of(each[stretch]) for storage, each in checksums.items()},
            norm=norm,
            projections=projections,
        )
