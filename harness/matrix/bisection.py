"""Finds the first release at which the verdicts change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

State = TypeVar("State")


@dataclass(frozen=True)
class Boundary:
    before: str
    after: str
    untested: list[str]  # between the two: the change may be in any of them


def first_change(releases: Sequence[str], test: Callable[[str], State | None]) -> Boundary | None:
    """`test` is remembered by the caller, and gives nothing for a release that cannot be tested.

    Where the ends differ it halves the range, and so assumes one change. Where they are alike,
    a fault may have come and gone, and only trying each release in turn finds that.
    """
    left = list(releases)
    for end in (0, -1):
        while left and test(left[end]) is None:
            left.pop(end)
    if len(left) < 2:
        return None
    start = test(left[0])
    if start == test(left[-1]):
        changed = next((x for x in left if test(x) not in (None, start)), None)
        if changed is None:
            return None
        left = [x for x in left[: left.index(changed) + 1] if test(x) is not None][-2:]
    while len(left) > 2:
        middle = len(left) // 2
        if (state := test(left[middle])) is None:
            del left[middle]
        else:
            left = left[middle:] if state == start else left[: middle + 1]
    before, after = left
    return Boundary(before, after, list(releases[releases.index(before) + 1 : releases.index(after)]))


def carrier(before: State, after: State, new_runtime: State | None, new_converter: State | None) -> str:
    """The role that carries the change, told from two crossed pairs: a new runtime, and a new converter."""
    by_runtime = new_runtime == after or new_converter == before
    by_converter = new_converter == after or new_runtime == before
    if by_runtime != by_converter:
        return f"The {'runtime' if by_runtime else 'converter'} carries the change."
    if by_runtime:
        either = new_runtime == after
        return "Converter and runtime each carry the change." if either else "It takes both converter and runtime."
    return "Converter and runtime could not be told apart."
