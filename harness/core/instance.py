"""An instance: a running model, with the capabilities that checks can use."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from harness.core.failures import Failure
from harness.core.finding import Finding, Probe
from harness.core.step import Context
from harness.core.trace import ProbeRun, Trace
from harness.golden.golden import Golden
from harness.protocol import Generation, Loaded, Search

T = TypeVar("T")


class TextGeneration(Protocol):
    """The capability to continue token ids. A backend for text has it, and so does a server that takes ids."""

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> Sequence[Generation]: ...


@dataclass(frozen=True, kw_only=True)
class RankUsage:
    """What one rank of a model held, and how long it took. Reports store these fields under these names."""

    load_peak_bytes: int = 0  # growth of anonymous memory while loading
    resident_bytes: int = 0  # PSS after the first probe
    device_bytes: int | None = None
    gpu: str | None = None
    load_seconds: float = 0
    probe_seconds: float = 0  # in the engine
    curve: list[tuple[float, int]] = field(default_factory=list)  # seconds, anonymous bytes
    log: str = ""


@dataclass(frozen=True, kw_only=True)
class RankState(RankUsage):
    loaded: Loaded


@dataclass(frozen=True, kw_only=True)
class Observed:
    """All that a worker, or all of a cell's workers together, saw of an instance."""

    offers: frozenset[type] = frozenset()
    traces: Sequence[Trace] = ()  # one for each worker that asked it
    ranks: Sequence[RankState] = ()  # its own, or all of those behind a server
    details: Sequence[object] = ()  # for `Evidence.get`
    findings: Sequence[Finding] = ()  # notes on how it ran, or why it could not be asked
    failure: Failure | None = None  # of a worker
    log: str = ""
    seconds: float = 0
    device: str = ""  # where that is not the planned one
    server: str = ""  # the kind of server that answered
    requests: int = 0
    file_type: str = ""  # of its weights, where only the instance can tell
    stored: Sequence[str] = ()  # the types that its weights were rounded to
    versions: Mapping[str, str] = field(default_factory=dict)  # of the libraries that ran the model
    imported: Mapping[str, str] = field(default_factory=dict)  # those of the first worker's libraries


class InstanceFailed(Exception):
    """The instance cannot be asked any further, and has itself found out why."""

    def __init__(self, observed: Observed) -> None:
        self.observed = observed


class Instance:
    """A capability is a class or a protocol. The instance has an object for each one that it offers.

    This class itself offers nothing, like a rank that only holds its place for a server.
    """

    saves_time = False  # the model is large, so checks leave out the requests that cost most and show least

    def __init__(self, context: Context, capabilities: Mapping[type, object]) -> None:
        self.context, self.capabilities = context, capabilities
        self.runs: dict[str, ProbeRun] = {}  # of the probes that it has been asked so far

    def find(self, capability: type[T]) -> T | None:
        found: Any = self.capabilities.get(capability)
        return found  # type: ignore[no-any-return]

    def __getitem__(self, capability: type[T]) -> T:
        """A capability that the check lists in its `needs`."""
        found = self.find(capability)
        assert found is not None, f"the instance does not offer {capability.__name__}"
        return found

    def answer(self, probe: Probe[T]) -> T | None:
        """The answer to an earlier probe."""
        answer: T | None = self.runs.get(probe.name, ProbeRun()).answer
        return answer

    def run(self, probe: Probe[Any], ask: Callable[[], ProbeRun]) -> ProbeRun:
        """Asks one probe. A subclass turns its own kinds of refusal into a `ProbeRun` that is skipped."""
        return ask()

    def observed(self) -> Observed:
        return Observed()


class Opener(Protocol):
    """The way to an instance. It is sent to each worker of a cell."""

    def open(self, context: Context, golden: Golden) -> AbstractContextManager[Instance]:
        """Loads or reaches the model. It may raise `InstanceFailed`, also when the block ends."""
        ...
