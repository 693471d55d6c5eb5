"""What an engine adds to `explain`. The defaults are those of a user's bare backend."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.explain import ranks
from harness.explain.modules import first_module
from harness.explain.observations import Shrunk
from harness.explain.subject import Cause, Subject

Hypothesis = tuple[str, Callable[[Subject], Awaitable[Cause | None]]]


@dataclass(frozen=True)
class Workaround:
    change: str
    before: float  # the largest error, in nats
    after: float
    still_wrong: list[str]  # probes

    @property
    def works(self) -> bool:
        """The beams of one request are a batch, so a workaround for a fault of batches cannot help them."""
        return set(self.still_wrong) <= {"beam"}


@dataclass(frozen=True)
class Script:
    """A reproducer's template, which extends `reproducer.py.jinja`, with its own values and files."""

    template: Path
    values: dict[str, Any] = field(default_factory=dict)
    files: tuple[Path, ...] = ()


class Explainer:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def first_hypotheses(self) -> Iterator[Hypothesis]:
        """Causes that would bring about the patterns that every engine is searched for."""
        if self.subject.cell.ranks > 1:
            yield "a module that differs from the one-rank run", ranks.place_of_the_fault

    async def first_module(self, subject: Subject) -> Cause | None:
        return await first_module.by_inner_values(subject)

    def last_hypotheses(self) -> Iterator[Hypothesis]:
        yield from ()

    def workarounds(self) -> AsyncIterator[Workaround] | None:
        return None

    async def script(self, shrunk: Shrunk) -> Script:
        return Script(Path(__file__).with_name("backend.py.jinja"))
