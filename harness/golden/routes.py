"""The experts that an MoE gives each token, and a run that is made to take the same ones.

A token is known by a key of itself and all before it, so a route is found in any batch, chunk or step.
"""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.golden.parts import Part
from harness.golden.sketch import Floats, Ids

Keys = NDArray[np.uint64]


def token_terms(tokens: Any, positions: Any) -> Keys:
    """A token's key is the sum of these terms up to it. Stored goldens depend on them."""
    mixed = (np.asarray(positions, np.uint64) << np.uint64(32)) + np.asarray(tokens, np.uint64) + np.uint64(1)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(factor)
    return np.asarray(mixed)


def keys_of(tokens: Any, mask: Any = None) -> Keys:
    """Takes one sequence, or a batch and its mask. Padding has the key 0."""
    is_text = np.ones(np.shape(tokens), bool) if mask is None else np.asarray(mask, bool)
    terms = token_terms(tokens, np.maximum(is_text.cumsum(axis=-1) - 1, 0))
    return np.asarray((terms * is_text).cumsum(axis=-1, dtype=np.uint64) * is_text)


@dataclass(frozen=True, eq=False)
class Routes:
    keys: Keys
    experts: Ids  # [tokens, routers, experts of a token], in the order of their numbers
    margins: Floats  # [tokens, routers]: how far the router's scores are from giving another route
    layers: Ids  # each router's

    @cached_property
    def rows(self) -> dict[int, int]:
        return {key: row for row, key in enumerate(self.keys.tolist())}

    def margins_of(self, tokens: list[int]) -> Floats:
        return self.margins[[self.rows[key] for key in keys_of(tokens).tolist()]]


ROUTES = Part[Routes]("routes", Routes, with_entries=True)  # None for a dense model


class Routing:
    """Stands between a model's routers and its experts. A token that it has seen is sent the same way again.

    It holds each router's own choice to the expected one, and if it `follows` those, sends the token that way.
    """

    def __init__(self, expected: Routes | None = None, *, follows: bool = True) -> None:
        self.expected, self._follows = expected, follows
        self._rows: dict[int, int] = dict(expected.rows) if expected else {}
        self._experts: list[Ids] = []  # by router, with -1 for a token that it has not seen
        self._margins: list[Floats] = []
        self._layers: dict[int, int] = {}
        self._lock = threading.Lock()
        routers = len(expected.layers) if expected else 0
        self.compared, self.turned = np.zeros(routers, int), 0  # choices, and those that were not the expected ones
        self.overturned = np.zeros(routers)  # the largest expected margin among those
        self.moved = np.zeros(routers)  # the most that a margin has moved, where the model gives its own
        self.unlike = ""  # how the model's routers are not the expected ones
        self.lost = ""  # why tokens could not be told apart

    def rows_of(self, keys: Keys) -> Ids:
        with self._lock:
            return np.array([self._rows.setdefault(key, len(self._rows)) for key in keys.ravel().tolist()], int)

    def routers_before(self, layer: int) -> int:
        """A later stage of a pipeline starts in the middle of the expected routes."""
        return int((self.expected.layers < layer).sum()) if self.expected else 0

    def take(self, rows: Ids, router: int, own: Ids, margins: Floats | None = None, layer: int = 0) -> Ids:
        """Takes the experts that a router chose for these tokens, and gives those that they are to go to."""
        with self._lock:
            chosen, self._layers[router] = np.sort(own, axis=1), layer
            if self.expected and not self._compare(self.expected, rows, router, chosen, margins):
                return own
            experts, kept = self._tables(router, own.shape[1])
            new = experts[rows, 0] < 0
            experts[rows[new]], kept[rows[new]] = chosen[new], np.inf if margins is None else margins[new]
            return np.where((experts[rows] == chosen).all(axis=1, keepdims=True), own, experts[rows])

    def routes(self) -> Routes | None:
        """Those that the tokens took. There are none unless each router has given every token as many experts."""
        keys = np.array(list(self._rows), np.uint64)
        if self.lost or len({experts.shape[1] for experts in self._experts}) != 1:
            return None
        experts, margins = (np.stack([x[: len(keys)] for x in own], 1) for own in (self._experts, self._margins))
        seen, narrowest = (experts >= 0).all(axis=(1, 2)) & (keys != 0), np.min_scalar_type(experts.max())
        return Routes(keys[seen], experts[seen].astype(narrowest), margins[seen], np.array([*self._layers.values()]))

    def _compare(self, expected: Routes, rows: Ids, router: int, chosen: Ids, margins: Floats | None) -> bool:
        _, routers, count = expected.experts.shape
        if router >= routers:
            self.unlike = f"it routes in more layers than the reference's {routers}"
        elif chosen.shape[1] != count:
            self.unlike = f"it gives each token {chosen.shape[1]} of the experts, and the reference gives it {count}"
        if self.unlike:
            return False
        known = rows < len(expected.keys)
        turned, due = (
            (chosen[known] != expected.experts[rows[known], router]).any(axis=1),
            expected.margins[rows[known], router],
        )
        self.compared[router] += len(turned)
        self.turned += int(turned.sum())
        self.overturned[router] = due[turned].max(initial=self.overturned[router])
        if margins is not None:
            moved = np.abs(np.where(turned, -margins[known], margins[known]) - due)
            self.moved[router] = moved.max(initial=self.moved[router])
        return True

    def _tables(self, router: int, count: int) -> tuple[Ids, Floats]:
        """The router's experts and margins, with a row for each token."""
        while (added := len(self._experts)) <= router:
            given = self.expected if self._follows else None
            self._experts.append(given.experts[:, added].astype(int) if given else np.zeros((0, count), int))
            self._margins.append(given.margins[:, added].copy() if given else np.zeros(0, np.float32))
        if len(self._experts[router]) < len(self._rows):
            more = 2 * len(self._rows) - len(self._experts[router])
            self._experts[router] = np.pad(self._experts[router], ((0, more), (0, 0)), constant_values=-1)
            self._margins[router] = np.pad(self._margins[router], (0, more))
        return self._experts[router], self._margins[router]
