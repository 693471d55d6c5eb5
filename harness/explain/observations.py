"""What the steps of `explain` return."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from harness.golden.sketch import Floats

Row = dict[str, list[int]]  # a request's prompt, target and token types
Varied = tuple[tuple[str, Any, Any], dict[str, Floats]]  # a config's key with its two values, and the sketches


@dataclass(frozen=True)
class Tried:
    """The reference's output with one fault planted."""

    fault: str
    sketches: dict[str, Floats]  # by entry


class ServerFault(StrEnum):
    """A kind of fault that can be planted in the reference, to see whether a server has it."""

    ROPE = "another RoPE base or scale"
    EPSILON = "another epsilon in its norms"
    CACHE = "a quantized KV cache of one type"
    BOS = "a doubled or missing BOS token"
    ADAPTER = "an adapter that is switched off"


class Part(StrEnum):
    EMBEDDING = "embedding"
    NORM = "norm"
    ATTENTION = "attention"
    CROSS = "cross-attention"
    FEED_FORWARD = "feed-forward"
    SUM = "residual sum"
    HEAD = "head"
    # For an engine whose output cannot tell them apart.
    EMBEDDING_OR_NORM = "embedding or a norm"
    NORM_OR_HEAD = "last norm or the head"
    OUTSIDE = "embedding, a norm or the head"


@dataclass(frozen=True)
class Stage:
    """A point of the forward pass."""

    name: str  # of the reference's module that gives it. An embedding or a sum has that of the one that takes it.
    part: Part
    layer: int | None
    side: str  # "encoder" or "decoder", in a model that has both

    def __str__(self) -> str:
        side = f"{self.side} " if self.side else ""
        if self.part is Part.SUM:
            return f"the residual sum that {self.name} takes"
        if self.part is Part.EMBEDDING or not self.name:
            return f"the {side}{self.part}"
        return f"the {self.part}{'' if self.layer is None else f' of {side}layer {self.layer}'} ({self.name})"


@dataclass(frozen=True)
class StageError:
    stage: Stage
    error: float  # as a share of the reference's values
    noise: float  # what the cell's precision moves those by


@dataclass(frozen=True, kw_only=True)
class Shrunk:
    """The smallest input that still fails."""

    rows: list[Row]  # one batch
    entries: list[str]  # where the rows come from
    wrong_row: int = 0
    before: list[Row] = field(default_factory=list)  # to be served first
    raised: str = ""  # the kind of exception, where that is the fault
    error: float = 0  # before it was shrunk
    first_row: float | None = None  # its error, where the batch is one request twice and the second goes wrong
    onset: float = 0  # at the shortest length that fails
    shorter: float | None = None  # the error with one token less
    length: int = 0
    past: str = ""  # the model's own limit at that length
    mode: str = ""
    limit: float = 0
    features: bytes = b""  # for speech, as a .npy file
