"""What a backend is given and what it returns. A backend knows nothing of goldens or verdicts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

__all__ = [
    "Backend",
    "EncoderBackend",
    "Encoding",
    "Generation",
    "Load",
    "Loaded",
    "Precision",
    "Request",
    "Search",
    "SpeechBackend",
    "Unsupported",
]


class Unsupported(Exception):
    """This cannot run here. Raised by a load it skips the cell, and by a request the probe."""


@dataclass(frozen=True, kw_only=True)
class Load:
    """The argument of a backend's constructor."""

    path: str  # the variant's folder, or else the reference's
    mmproj: str = ""  # the file with the vision tower, for an engine that keeps that apart
    task: str  # "decoder", "encoder-decoder", "encoder" or "speech"
    dtype: str
    device: str  # "cpu" or "cuda"; the visible GPU of index LOCAL_RANK is this rank's
    threads: int
    end_ids: Sequence[int] = ()
    start_id: int | None = None  # the token that an encoder-decoder's output starts from
    prefix: Sequence[int] = ()  # forced after it, such as the target language; no answer includes them
    rank: int = 0
    ranks: int = 1
    parallel: str | None = None  # how to split it over several ranks: "tensor", "expert" or "pipeline"
    rendezvous: str = ""  # a file name that all ranks of the cell share, and no other cell
    shared_gpu: bool = False
    timeout: float = 600  # the harness's own; a collective's must be longer, or a hang reads as a crash
    tp_plan: Mapping[str, str] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # the variant's `load` table
    decode: Mapping[str, Any] = field(default_factory=dict)  # the variant's `decode` table


@dataclass(frozen=True, kw_only=True)
class Precision:
    """A backend's own rounding. List it in the class's `precisions`, and name it in `Loaded.stored` or `computed`."""

    name: str
    # Takes a tensor's name in the reference and its float32 values, with one row for each output. Returns them rounded.
    round_weights: Callable[[str, NDArray[np.float32]], NDArray[np.floating[Any]]]
    # What computing in it does to a linear layer's input, whose last axis is the layer's width.
    round_inputs: Callable[[NDArray[np.float32]], NDArray[np.floating[Any]]] | None = None


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """What was really loaded, read back from the engine."""

    computed: str
    # The precisions that weights were rounded to on disk; none for the reference's own checkpoint.
    stored: Sequence[str] = ()
    # Ways to get logits, the fullest first: "forward" (one pass), "cached" (token by token),
    # "prefill" (the prompt in one pass, then token by token), "chunked" (in pieces of any lengths, each on
    # the cache or state of those before).
    modes: Sequence[str] = ("forward",)
    concurrent: bool = False  # whether several threads may call `logits` at once
    saturates: bool = False  # whether int8 multiplications saturate at 16 bits on this CPU
    rank_bytes: int = 0  # weights on this rank
    whole_bytes: int = 0  # weights of the whole model
    split_layers: Sequence[str] = ()  # for tensor parallel: the names of those of which this rank holds a part
    layers: Sequence[int] = ()  # for pipeline parallel: the numbers of those that this rank holds
    layer_count: int = 0  # of the whole model
    experts: Sequence[int] = ()  # for expert parallel: the numbers of those that this rank holds
    expert_count: int = 0  # in each layer of the whole model
    vocabulary: Sequence[str] = ()
    source_vocabulary: Sequence[str] = ()  # where input has a vocabulary of its own
    end_ids: Sequence[int] = ()  # all that its own files stop at, where they can name several
    special_ids: Mapping[str, int] = field(default_factory=dict)  # "end", "start", "bos", "unk"
    settings: Mapping[str, Any] = field(default_factory=dict)  # held to the reference's of the same name
    notes: Sequence[str] = ()
    defects: Sequence[str] = ()  # what is wrong in its files, whatever the reference is; each fails the audit


@dataclass(frozen=True)
class Request:
    """Teacher forcing: row i of the answer predicts `target[i]` from the prompt and `target[:i]`."""

    prompt: Sequence[int]
    target: Sequence[int]
    _: KW_ONLY
    token_types: Sequence[int] = ()  # for an encoder; none means zeros
    # For speech [mels, frames], and the prompt has the task tokens. For an image encoder [3, height, width],
    # normalized, and the prompt has a zero for each position.
    features: NDArray[np.floating[Any]] | None = None


@dataclass(frozen=True, kw_only=True)
class Search:
    max_new_tokens: int
    beams: int = 1
    end_id: int | None = None  # stop at this token instead of the model's own
    production: bool = False  # also apply those `decode` options that steer the search


@dataclass(frozen=True)
class Generation:
    tokens: Sequence[int]  # new tokens only, with the EOS token if one was reached
    score: float | None = None  # for beams: the sum of the tokens' log-probabilities


@dataclass(frozen=True)
class Encoding:
    states: NDArray[np.floating[Any]]  # [len(prompt), width]
    pooled: NDArray[np.floating[Any]] | None = None  # [width]


class Backend(Protocol):
    """An engine with one model loaded that generates text. Its constructor takes a `Load`."""

    def describe(self) -> Loaded: ...

    def logits(self, requests: Sequence[Request], mode: str) -> Iterable[NDArray[np.floating[Any]]]:
        """Runs one batch. Gives [len(target), vocabulary] logits for each request, or, from an
        engine that has no more, the [len(target)] log-probabilities of the forced tokens."""
        ...

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> Sequence[Generation]: ...


class EncoderBackend(Protocol):
    def describe(self) -> Loaded: ...

    def encode(self, requests: Sequence[Request]) -> Iterable[Encoding]: ...


class SpeechBackend(Protocol):
    def describe(self) -> Loaded: ...

    def logits(self, requests: Sequence[Request], mode: str) -> Iterable[NDArray[np.floating[Any]]]: ...

    def transcribe(self, requests: Sequence[Request], search: Search) -> Sequence[Generation]:
        """Greedy search suppresses the model's lists of tokens, and gives timestamps unless the prompt
        ends in <|notimestamps|>. Beam search suppresses nothing, so that its score can be checked."""
        ...

    def detect_language(self, requests: Sequence[Request]) -> Iterable[Mapping[int, float]]:
        """For each request, the probability of each language's token."""
        ...
