"""Runs the reference on an artifact's rows in the order in which an engine would take them.

The weights link accepts any order that all layers share, as converters reorder rows. A wrong one shows only here.
"""

import re
from collections.abc import Iterator

import numpy as np

from harness.backends.client import client_for
from harness.core.roundings import AsArtifact
from harness.core.step import Context
from harness.explain.observations import Tried
from harness.explain.weight_patterns import row_order
from harness.golden.golden import Golden
from harness.golden.sketch import Ids
from harness.reference.model import load_reference
from harness.reference.rounded import paired
from harness.reference.weights import reading_from
from harness.weights.by_value import PairedSource
from harness.weights.source import EVERY_ROW, Tensor, WeightSource
from harness.weights.unpaired import kind_of

_ROTATED = re.compile(r"\.[qk]_proj\.")
_SAME_ROW = 1e-6


def with_each_order(context: Context, golden: Golden, names: list[str], weights: AsArtifact) -> list[Tried]:
    """RoPE pairs a head's rows by halves in some engines, and as neighbours in others."""
    reference = load_reference(context, golden.facts)
    client, pairs = client_for(reference, golden, context.progress), paired(weights.artifact, reference.model)
    if not isinstance(pairs, PairedSource):
        return []
    config = reference.config.get_text_config()
    head = getattr(config, "head_dim", None) or config.hidden_size // getattr(config, "num_attention_heads", 1)
    stored = {name: x for name in pairs.tensors if (x := pairs.in_stored_order(name))}
    firsts = {kind_of(name): name for name in reversed(stored) if stored[name].width}
    orders = {
        kind: _order(pairs.tensors[name], stored[name]) for kind, name in firsts.items() if _may_move(pairs, name)
    }
    tried = []
    for interleaves in (False, True):

        def expected(name: str, interleaves: bool = interleaves) -> Ids:
            rows = stored[name].rows
            return _interleaved(rows, rows // head) if interleaves and _ROTATED.search(name) else np.arange(rows)

        if wrong := [(x, y) for x, y in orders.items() if y is not None and (y != expected(firsts[x])).any()]:
            source = WeightSource()
            source.tensors = dict(pairs.tensors) | {
                name: x.taking(expected(name).argsort()) for name, x in stored.items() if _may_move(pairs, name)
            }
            with reading_from(source, reference.model):
                answers = client.by_group([golden[name] for name in names])
                sketches = {entry.name: client.sketch(entry, rows).values for entry, rows in answers}
            said = [_described(kind, order, expected(firsts[kind])) for kind, order in wrong]
            tried.append(Tried("; ".join(said), sketches))
    return tried


def _may_move(pairs: PairedSource, name: str) -> bool:
    return bool(_ROTATED.search(name)) or pairs.is_rearranged(name)


def _order(read_back: Tensor, stored: Tensor) -> Ids | None:
    return row_order(read_back.read(EVERY_ROW), stored.read(EVERY_ROW), _SAME_ROW, np.arange(stored.rows))


def _interleaved(rows: int, heads: int) -> Ids:
    """For each stored row, the reference's."""
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def _described(kind: str, order: Ids, expected: Ids) -> str:
    own, right = (next(_names_of(x), "in another order") for x in (order, expected))
    return f"{kind} has its rows {own}, and the engine takes them to be {right}"


def _names_of(order: Ids) -> Iterator[str]:
    if (order == np.arange(rows := len(order))).all():
        yield "in the reference's order"
    for heads in range(1, rows // 2):
        if rows % (2 * heads) == 0 and (order == _interleaved(rows, heads)).all():
            yield f"permuted for {heads} heads"
