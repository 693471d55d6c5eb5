"""Describes each of the reference's tensors, for the weights link."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device

from harness.reference import rounding
from harness.trace.checksums import PLUS_ONE, Weight, layer_of, project_rows, row_checksums, summary_of, sums_of
from harness.weights.types import BUILT_IN

_BLOCK = 1 << 20  # values rounded at once
_POSITION_OFFSET = 2  # BART, OPT and RoBERTa count positions from here


def describe_weights(model: Any, tick: Callable[[], None]) -> list[Weight]:
    described: list[Weight] = []
    for name, module, tensor in list(rounding.stored_tensors(model)):
        tick()
        with align_module_device(module):  # brings in a weight that is offloaded
            rows = rounding.as_rows(module, getattr(module, name.rpartition(".")[2]).data).float().cpu()
            # Converters leave out heads and a vision tower, and compute tables anew.
            in_a_layer = layer_of(name) is not None and "vision" not in name
            expected = in_a_layer and isinstance(tensor, torch.nn.Parameter) and bool(rows.any())
            known = {"name": name, "quantized": rounding.is_quantized(module, name), "expected": expected}
            described += _describe(rows, _forms(name, len(rows), model.config), known)
            if rows.ndim == 1 and model.config.model_type.startswith("t5gemma"):
                for loaded in (rows, rows.half().float()):
                    described += _describe(loaded + 1, {PLUS_ONE: slice(None)}, known)
    return described


def _forms(name: str, rows: int, config: Any) -> dict[str, slice]:
    """The stretches of a tensor that converters store."""
    forms = {"": slice(None)}
    if "position" in name and rows > _POSITION_OFFSET:
        forms["from the offset"] = slice(_POSITION_OFFSET, None)
    if config.model_type == "marian" and rows in (config.vocab_size, config.decoder_vocab_size):
        forms["without padding"] = slice(-1)
    if "gate_up_proj" in name:
        forms |= {"first half": slice(rows // 2), "second half": slice(rows // 2, None)}
    return forms


def _describe(rows: Any, forms: dict[str, slice], known: dict[str, Any]) -> Iterator[Weight]:
    blocks = rows.split(max(1, _BLOCK // rows[0].numel()))
    halves = [name for name in ("float16", "bfloat16") if all(BUILT_IN[name].rounded("", x).equal(x) for x in blocks)]
    checksums = {}
    for name, storage in BUILT_IN.items():
        if name.partition("+")[0] in halves and "+" in name:
            continue  # the same as without the half precision
        if rows.ndim > 1 or not storage.only_matrices:
            checksums[name] = np.concatenate([_checksums(*storage.encoded(block)) for block in blocks])
    projected = np.concatenate([project_rows(block.numpy()) for block in blocks])
    for form, stretch in forms.items():
        norm, projections = summary_of(projected[stretch])
        yield Weight(
            **known,
            rows=len(projected[stretch]),
            width=rows.shape[1] if rows.ndim > 1 else 0,
            form=form,
            lossless=tuple(halves),
            sums={name: sums_of(each[stretch]) for name, each in checksums.items()},
            norm=norm,
            projections=projections,
        )


def _checksums(values: Any, scales: Any) -> Any:
    content = values.contiguous().view(torch.int16) if values.dtype == torch.bfloat16 else values
    return row_checksums(content.numpy(), None if scales is None else scales.numpy())
