"""The rules of `harness.protocol`, each tried on a loaded backend."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness.backends import lookup
from harness.backends.capabilities import check_declared
from harness.backends.client import Misshapen, client_for, one_each, output_of
from harness.core.failures import describe_error
from harness.core.step import Context, step
from harness.core.trace import Output
from harness.golden.golden import Entry, Golden, GoldenFiles
from harness.instances.backend.instance import Loading
from harness.protocol import Search, Unsupported

_LIMIT = 3


@step
def check_conformance(context: Context, loading: Loading, files: GoldenFiles) -> dict[str, str]:
    """Each rule of the protocol, and how the backend breaks it, if it does."""
    backend_class, load = loading.backend_and_load(context, golden := files.load())
    backend = backend_class(load)
    lookup.check(backend, backend.describe(), load)
    check_declared(backend)
    results = {}
    for rule, check in _Rules(backend, golden).in_order():
        context.progress("checking")
        try:
            results[rule] = check()
        except Unsupported:
            continue  # which any method may say
        except Exception as error:
            results[rule] = str(error) if isinstance(error, Misshapen) else describe_error(error)
    lookup.close(backend)
    return results


class _Rules:
    """Each check returns how the rule is broken, or nothing."""

    def __init__(self, backend: Any, golden: Golden) -> None:
        self._backend, self._task, self._client = backend, golden.facts.task, client_for(backend, golden)
        self._loaded, self._ends = backend.describe(), golden.facts.end_ids
        self._entries = [
            replace(entry, token_types=[]) for entry in golden.group("random")
        ]  # not all engines take them

    def in_order(self) -> Iterator[tuple[str, Callable[[], str]]]:
        for mode in self._loaded.modes:
            yield f"One answer a request, of its shape and in its place ({mode})", partial(self._order, mode)
        yield "Requests are left as they were", self._untouched
        yield "An answer outlasts the next call", self._not_reused
        if self._task != "encoder":
            yield "Output stops at the limit, or with an EOS token", self._limit
        if self._task in ("decoder", "encoder-decoder"):
            yield "Output stops at a given EOS token, and includes it", self._given_end
        if self._task != "encoder":
            yield "Beam search gives a score", self._beam
        yield "describe() never changes", lambda: "" if self._backend.describe() == self._loaded else "it did"

    def _answers(self, entries: Sequence[Entry], mode: str = "") -> list[Any]:
        return [rows for _, rows in self._client.answers(entries, mode or self._loaded.modes[0])]

    def _order(self, mode: str) -> str:
        """The longest first, and then last: engines sort a batch by length, and have to sort it back."""
        entries = self._entries[::-1]
        alone = [np.array(self._answers([entry], mode)[0]) for entry in entries]
        for order in (slice(None), slice(None, None, -1)):
            for entry, own, answer in zip(
                entries[order], alone[order], self._answers(entries[order], mode), strict=True
            ):
                alike = [other for other in alone if other.shape == answer.shape]
                if min(alike, key=lambda other: np.abs(other - answer).mean()) is not own:
                    return f"the answer in the place of {entry.name} is another request's"
        return ""

    def _untouched(self) -> str:
        entries = copy.deepcopy(self._entries)
        self._answers(entries)
        same = all((a.prompt, a.target) == (b.prompt, b.target) for a, b in zip(entries, self._entries, strict=True))
        return "" if same else "a prompt or a target was changed"

    def _not_reused(self) -> str:
        first, other = self._entries[0], replace(self._entries[0], prompt=self._entries[0].prompt[::-1])
        (answer,) = self._answers([first])
        kept = np.array(answer)
        self._answers([self._entries[1] if self._task == "speech" else other])
        return "" if np.array_equal(answer, kept, equal_nan=True) else "its buffer was written to again"

    def _generate(self, entries: Sequence[Entry], search: Search) -> list[Output]:
        if self._task == "speech":
            found = self._backend.transcribe([self._client.request(replace(x, target=[])) for x in entries], search)
        else:
            found = self._backend.generate([entry.prompt for entry in entries], search)
        return [output_of(entry, generation, search) for entry, generation in one_each(entries, found)]

    def _limit(self) -> str:
        for output in self._generate(self._entries, Search(max_new_tokens=_LIMIT)):
            count = len(output.tokens)
            if count > _LIMIT or (count < _LIMIT and not set(output.tokens[-1:]) & set(self._ends)):
                return f"{count} tokens came back for a limit of {_LIMIT}"
        return ""

    def _given_end(self) -> str:
        (first,) = self._generate(self._entries[-1:], Search(max_new_tokens=1))
        (output,) = self._generate(self._entries[-1:], Search(max_new_tokens=_LIMIT, end_id=first.tokens[0]))
        return "" if output.tokens == first.tokens else f"{output.tokens} came back, and should be {first.tokens}"

    def _beam(self) -> str:
        (output,) = self._generate(self._entries[:1], Search(max_new_tokens=_LIMIT, beams=2))
        return "" if output.score is not None and output.score <= 0 else f"the score is {output.score}"
