"""Puts a `Routing` behind llama.cpp's routers. Its graph shows only ids, so each is first traced to its request."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.golden.routes import Routing, token_terms
from harness.golden.sketch import Ids

# It takes a graph's tokens, with a width of 0, and then each router's experts, which it may change.
WATCHER = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int32), ctypes.c_int, ctypes.c_int)
TOKEN, POSITION, SEQUENCE, IS_OUTPUT = range(4)  # the columns of a batch


class RouteWatcher:
    """Follows the batches of one context, which llama.cpp cuts into graphs of at most `most_tokens`."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens, self._callback = most_tokens, WATCHER(self._watch)
        self._last_keys: dict[int, int] = {}  # by sequence

    def for_batch(self, batch: Ids, routing: Routing) -> Any:
        keys = []
        terms = token_terms(batch[:, TOKEN], batch[:, POSITION]).tolist()
        for term, (position, sequence) in zip(terms, batch[:, [POSITION, SEQUENCE]].tolist(), strict=True):
            keys.append(((self._last_keys[sequence] if position else 0) + term) % (1 << 64))
            self._last_keys[sequence] = keys[-1]
        self._batch, self._routing, self._rows = batch, routing, routing.rows_of(np.array(keys, np.uint64))
        self._waiting: Ids = np.arange(len(batch))
        self._running: Ids = self._waiting[:0]
        self._router = 0
        return self._callback

    def _watch(self, values: Any, width: int, count: int) -> None:
        if self._routing.lost:
            return
        if not width:
            self._begin(np.ctypeslib.as_array(values, (count,)))
            return
        # The last layer takes only the tokens whose logits are wanted.
        items = (
            self._running if count == len(self._running) else self._running[self._batch[self._running, IS_OUTPUT] > 0]
        )
        if len(items) != count:
            self._routing.lost = "a router takes only some of the tokens"
            return
        experts = np.ctypeslib.as_array(values, (count, width))
        experts[:] = self._routing.take(self._rows[items], self._router, experts)
        self._router += 1

    def _begin(self, tokens: Ids) -> None:
        for items in self._cuts():
            if np.array_equal(self._batch[items, TOKEN], tokens):
                self._waiting, self._running, self._router = np.setdiff1d(self._waiting, items), items, 0
                return
        self._routing.lost = "llama.cpp cuts a batch in a way that the harness does not know"

    def _cuts(self) -> Iterator[Ids]:
        """The next tokens in order; or, for a model with a state, equally many of each of the first sequences."""
        yield self._waiting[: self._most_tokens]
        numbers = self._batch[self._waiting, SEQUENCE]
        sequences = [self._waiting[numbers == number] for number in dict.fromkeys(numbers.tolist())]
        for count in range(len(sequences), 0, -1):
            length = min(self._most_tokens // count, *map(len, sequences[:count]))
            yield np.concatenate([sequence[:length] for sequence in sequences[:count]])
