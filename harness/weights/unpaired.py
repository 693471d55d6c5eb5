"""Sorts the tensors that pair with nothing, on either side. None of them is passed over."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.core.finding import OUTPUT, Finding, checked, not_examined, out_of_scope
from harness.golden.checksums import layer_of
from harness.golden.head import HEAD_MODULE
from harness.weights.comparison import TensorComparison, Unpaired
from harness.weights.source import Tensor

_FEWEST_VALUES = 8  # fewer are a constant of the graph
NO_POOLER = "the reference has no pooler, so converters make up a random one"
_IN_FLOAT32 = "Convert it again from the reference. If that has the same layout, check an unquantized file first."


def sort_unpaired(
    lost: Sequence[TensorComparison], extra: Sequence[Tensor], paired: Sequence[str]
) -> Iterator[TensorComparison]:
    """`lost` has the reference's tensors that pair with nothing, `extra` the artifact's, and `paired` the others."""
    known = {kind_of(name) for name in paired}
    # An artifact may leave a head to its caller. One that has the head's last layer needs those before it too.
    of_head = sorted(name for name in (*paired, *(x.name for x in lost)) if name.startswith(HEAD_MODULE))
    optional = ("pooler.",) if of_head and of_head[-1] in paired else ("pooler.", HEAD_MODULE)
    for tensor in lost:
        near = [x for x in extra if layer_of(x.name) in (layer_of(tensor.name), None) and not x.is_zero]
        has_a_double = any(x.size == tensor.size for x in near)
        is_alone = sum(kind_of(x.name) == kind_of(tensor.name) for x in lost) == 1
        has_room = 2 * sum(x.size for x in near) >= tensor.size
        if tensor.name.startswith(optional) and not has_a_double:
            yield replace(tensor, unpaired=Unpaired.LEFT_OUT)
        elif tensor.name.startswith(HEAD_MODULE) and not has_a_double:
            yield tensor
        elif tensor.size == 1 and layer_of(tensor.name) is not None and kind_of(tensor.name) not in known:
            yield replace(tensor, unpaired=Unpaired.UNREAD)  # converters turn such numbers into settings
        elif has_room and kind_of(tensor.name) not in known and not (has_a_double and is_alone):
            # A layout is the same in every layer, where damage is not.
            coarsest = max((x.type for x in near), key=lambda kind: kind.bound)
            yield replace(tensor, unpaired=Unpaired.UNREAD, dtype=coarsest.name, bound=coarsest.bound)
        else:
            yield tensor
    for stored in extra:
        yield TensorComparison(name=stored.name, rows=stored.rows, width=stored.width, unpaired=Unpaired.EXTRA)


def items_of(tensors: Sequence[TensorComparison]) -> Iterator[Finding]:
    yield checked("the weights", "weights")
    for kind in dict.fromkeys(kind_of(tensor.name) for tensor in tensors if tensor.rearranged):
        yield checked(f"the converter's order of the values in {kind}", OUTPUT)
    has_a_pooler = any(x.name.startswith("pooler.") and x.unpaired != Unpaired.EXTRA for x in tensors)
    unread = [tensor for tensor in tensors if tensor.unpaired == Unpaired.UNREAD]
    for tensor in tensors:
        if tensor.unpaired == Unpaired.UNREAD:
            yield _unpaired(f"the reference's {tensor.name}", "the harness cannot find it in the artifact", tensor)
        elif tensor.unpaired == Unpaired.LEFT_OUT:
            yield out_of_scope(_part_of(tensor.name), "the artifact leaves that to your code")
        elif tensor.unpaired == Unpaired.UNUSED:
            yield out_of_scope(f"tensor {tensor.name}", "the reference has it too, and its model does not read it")
        elif tensor.unpaired == Unpaired.EXTRA and tensor.size < _FEWEST_VALUES:
            yield checked(f"tensor {tensor.name}", OUTPUT)
        elif tensor.unpaired == Unpaired.EXTRA and "pooler" in tensor.name and not has_a_pooler:
            yield out_of_scope(f"tensor {tensor.name}", NO_POOLER)
        elif tensor.unpaired == Unpaired.EXTRA:
            gap = _unpaired(f"tensor {tensor.name}", "it pairs with none of the reference's", tensor)
            # It may be one of the reference's in another layout. What an artifact adds may act on any input.
            is_a_layout = any(
                layer_of(x.name) in (layer_of(tensor.name), None) or layer_of(tensor.name) is None for x in unread
            )
            yield gap if is_a_layout else replace(gap, in_doubt="")


def _unpaired(name: str, reason: str, tensor: TensorComparison) -> Finding:
    gap = not_examined(name, reason, advice=_IN_FLOAT32, gap="unpaired-tensors")
    return replace(gap, in_doubt=name if acts_on_every_token(tensor.name) else "")


def acts_on_every_token(name: str) -> bool:
    """Only such a tensor is cleared by right output. Inputs reach few experts, few rows of a table, and no head."""
    is_of_patches = name.endswith("embeddings.position_embeddings")  # every image takes all of its rows
    return is_of_patches or not re.search(
        rf"expert|_exps|embed_tokens|(word|token|position)_emb|wte|wpe|shared\.|pooler|{HEAD_MODULE}", name
    )


def _part_of(name: str) -> str:
    return "the reference's pooler" if name.startswith("pooler.") else "the reference's head"


def kind_of(name: str) -> str:
    """The name without the number of its layer."""
    return re.sub(r"\.\d+\.", ".*.", name, count=1)
