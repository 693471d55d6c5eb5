"""Sorts the tensors that pair with nothing, on either side. None of them is passed over."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.core.finding import OUTPUT, Finding, checked, harmless, not_examined
from harness.golden.checksums import layer_of
from harness.golden.head import HEAD_MODULE
from harness.weights.comparison import TensorComparison, Unpaired
from harness.weights.source import Tensor

_FEWEST_VALUES = 8  # fewer are a constant of the graph


def sort_unpaired(
    lost: Sequence[TensorComparison], extra: Sequence[Tensor], paired: Sequence[str]
) -> Iterator[TensorComparison]:
    """`lost` has the reference's tensors that pair with nothing, `extra` the artifact's, and `paired` the others."""
    known = {kind_of(name) for name in paired}
    for tensor in lost:
        near = [x for x in extra if layer_of(x.name) in (layer_of(tensor.name), None) and not x.is_zero]
        has_a_double = any(x.size == tensor.size for x in near)
        is_alone = sum(kind_of(x.name) == kind_of(tensor.name) for x in lost) == 1
        has_room = 2 * sum(x.size for x in near) >= tensor.size
        if tensor.name.startswith(("pooler.", HEAD_MODULE)) and not has_a_double:
            yield replace(tensor, unpaired=Unpaired.LEFT_OUT)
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
    for tensor in tensors:
        if tensor.unpaired == Unpaired.UNREAD:
            yield not_examined(f"the reference's {tensor.name}", "the harness cannot find it in the artifact")
        elif tensor.unpaired == Unpaired.LEFT_OUT:
            yield harmless(f"the reference's {tensor.name}", "the artifact leaves that head to your code")
        elif tensor.unpaired == Unpaired.EXTRA and tensor.size < _FEWEST_VALUES:
            yield checked(f"tensor {tensor.name}", OUTPUT)
        elif tensor.unpaired == Unpaired.EXTRA:
            yield not_examined(f"tensor {tensor.name}", "it pairs with none of the reference's")


def kind_of(name: str) -> str:
    """The name without the number of its layer."""
    return re.sub(r"\.\d+\.", ".*.", name, count=1)
