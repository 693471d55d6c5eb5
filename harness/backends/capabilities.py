"""What a backend can offer beyond its task's protocol. It declares each by listing it in its `capabilities`.

A declared capability is held to its protocol when the backend is loaded, so a mistyped method is an error.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from harness.backends.parallel import Experts, StageSeen
from harness.golden.routes import Routing
from harness.golden.sketch import Floats
from harness.images.prompts import ImagePrompt, Seen
from harness.protocol import Request
from harness.support.errors import HarnessError


class OwnHead(Protocol):
    """An encoder whose artifact may hold the pooling or the classifier too."""

    gives_states: bool  # false where it gives only its head's output
    leaves_normalizing: bool  # to its caller, for an embedding that the reference normalizes

    def head(self, requests: Sequence[Request]) -> Iterable[Floats]:
        """One vector a request, or one row a token. Raises `Inapplicable` where the artifact has no head."""
        ...


class NoDecodingLoop(Protocol):
    """An engine that gives only the next token's logits. `generate` is our loop, so its stops are not tested."""


class ForcedRoutes(Protocol):
    """A mixture of experts (MoE) whose routers can be watched and overruled."""

    def route_by(self, routing: Routing | None) -> None: ...


class UnoptimizedGraph(Protocol):
    def unoptimized(self) -> AbstractContextManager[None]:
        """Within the block, the graph is run as it is written."""
        ...


class WatchedOverflow(Protocol):
    def watching_overflow(self) -> AbstractContextManager[list[str]]:
        """After the block, the list names each value that would overflow float16 on a GPU."""
        ...


class StoredScales(Protocol):
    """A graph that may round its activations by scales that were stored when it was calibrated."""

    def rounded_operators(self) -> list[str]:
        """The kinds of operator with such a scale, matrix multiplications first."""
        ...

    def rounding_only(self, operators: Collection[str]) -> AbstractContextManager[None]: ...

    def watching_ranges(self) -> AbstractContextManager[list[str]]:
        """Within the block nothing is rounded. After it, the list names each scale that does not fit its values."""
        ...


@dataclass(frozen=True)
class Word:
    text: str
    start: float
    end: float


class FrontEnd(Protocol):
    """The library that users run a Whisper engine with, which cuts its own windows."""

    name: str

    def features(self, sound: Floats) -> Floats: ...

    def transcribe(self, sound: Floats, language: str | None, task: str) -> list[Word]: ...


class SpeechFrontEnd(Protocol):
    def front_end(self) -> FrontEnd: ...


class TorchModules(Protocol):
    """A backend whose modules `explain` can watch."""

    model: Any  # a torch.nn.Module


class InnerValues(Protocol):
    """A backend that shows `explain` what it computes between its input and its output."""

    def watching_values(self, width: int) -> AbstractContextManager[list[Floats]]:
        """After the block, the list has each inner value of this width, with one row a position."""
        ...


class SplitExperts(Protocol):
    """A mixture of experts whose experts are spread over the ranks or the stages, and can be called directly."""

    split_experts: Experts


class PipelineStage(Protocol):
    """One stage of a pipeline. After the block, the value says what it did."""

    watching_stage: Callable[[], AbstractContextManager[StageSeen]]


class ImageInput(Protocol):
    """A decoder that takes images."""

    def see(self, prompt: ImagePrompt) -> Seen:
        """Takes the prompt through its own processing, and for one that `is_run`, its tower and its decoder."""
        ...


CAPABILITIES = (
    *(OwnHead, NoDecodingLoop, ForcedRoutes, UnoptimizedGraph, SplitExperts, PipelineStage),
    *(WatchedOverflow, StoredScales, SpeechFrontEnd, TorchModules, InnerValues, ImageInput),
)


def declared_by(backend: Any) -> tuple[type, ...]:
    """Those of our capabilities that the backend declares. A user's class may mean something else by that name."""
    listed = getattr(backend, "capabilities", ())
    return tuple(x for x in listed if x in CAPABILITIES) if isinstance(listed, list | tuple) else ()


def check_declared(backend: Any) -> None:
    for capability in declared_by(backend):
        if missing := [name for name in _members(capability) if not hasattr(backend, name)]:
            name = type(backend).__name__
            raise HarnessError(f"The backend {name} declares {capability.__name__}, and lacks {', '.join(missing)}.")


def refuse_undeclared(backend: Any, capability: type) -> None:
    """Raises where the backend has a method of a capability that it does not declare, whose probe would not run."""
    methods = [name for name in _members(capability) if callable(vars(capability).get(name))]
    if capability in CAPABILITIES and (found := [name for name in methods if hasattr(backend, name)]):
        raise HarnessError(
            f"The backend {type(backend).__name__} has {found[0]}(), and does not list {__name__}."
            f"{capability.__name__} in its `capabilities`. Add that, or rename the method."
        )


def _members(capability: type) -> list[str]:
    return [name for name in (*vars(capability).get("__annotations__", ()), *vars(capability)) if name[0] != "_"]
