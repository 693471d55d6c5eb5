"""Says how the tokens around an engine's images differ from the reference's."""

import itertools
from collections.abc import Callable, Sequence

from harness.images.prompts import PATCH
from harness.support.spelling import quoted

_SHOWN = 3  # tokens


def other_layout(expected: Sequence[int], actual: Sequence[int], text_of: Callable[[list[int]], str]) -> str:
    """The first difference, in words that go on from "it". It is empty where there is none."""
    if list(actual) == list(expected):
        return ""
    at = next(
        (n for n, (x, y) in enumerate(zip(expected, actual, strict=False)) if x != y), min(map(len, (expected, actual)))
    )

    def shown(ids: Sequence[int]) -> str:
        runs = itertools.groupby(ids, key=PATCH.__eq__)
        return quoted("".join("[image]" if is_image else text_of(list(run)) for is_image, run in runs))

    return (
        f"gives the model {len(actual):,} tokens where the reference gives {len(expected):,}: after "
        f"{shown(expected[max(0, at - _SHOWN) : at])} it has {shown(actual[at : at + _SHOWN])}, and the reference "
        f"{shown(expected[at : at + _SHOWN])}"
    )


def without_sizes(ids: Sequence[int]) -> list[int]:
    """The ids with one position for each run of embeddings, and with a row of them that repeats only once."""
    runs = [(PATCH,) if is_image else tuple(run) for is_image, run in itertools.groupby(ids, key=PATCH.__eq__)]
    kept: list[tuple[int, ...]] = []
    for run in runs:
        kept.append(run)
        if kept[-2:] == kept[-4:-2]:
            del kept[-2:]
    return [token for run in kept for token in run]
