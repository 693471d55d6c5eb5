"""What a server said of itself, and what it answered."""

from dataclasses import dataclass, field
from typing import Any

from harness.core.inputs import Message

UNREADABLE = "\ufffd"  # what a token decodes to if it is part of a character
UNKNOWN_TYPE = "unknown"  # among a description's `stored`
SAME_SIZE = 1e-3  # by which two counts of the same weights' bytes may differ

Messages = list[Message]
Token = int | str  # an id, or its text where the server gives no ids


@dataclass(frozen=True)
class Step:
    """One position: the token that was chosen or forced, and the best few."""

    token: Token
    logprob: float
    top: dict[Token, float]


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str | None  # none where the server took it apart, into reasoning or calls of tools
    steps: list[Step]  # one for each token, or none at all. A server may leave out the EOS token's.
    asked: int  # the most tokens that it was allowed
    generated: int | None
    prompt_tokens: int | None
    stopped: bool  # by itself, and not at a limit
    cached: int | None = None  # tokens of the prompt that came from its prefix cache
    seconds: float = 0
    created: float | None = None  # by the server's clock, in seconds since 1970


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON, unless the server is at fault
    id: str = field(default="", compare=False)


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What a client gets: an answer as the server has parsed it, joined again if it was streamed."""

    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    finish: str = ""  # as OpenAI's API names the reason. It is empty where the answer broke off.
    flaw: str = ""  # in its form, on which OpenAI's clients would fail
    chunks: list[str] = field(default_factory=list)  # of a streamed content
    listed: list[tuple[int | None, str]] = field(default_factory=list)  # the generated tokens' ids and texts
    has_a_forced_end: bool = False  # the last of those is not the model's best, so a grammar chose it
    generated: int | None = None
    prompt_tokens: int | None = None

    @property
    def is_split(self) -> bool:
        return bool(self.reasoning or self.calls)

    @property
    def message(self) -> Message:
        """As a client would send it back."""
        calls = [
            {"id": f"call{n:05}", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for n, call in enumerate(self.calls, 1)
        ]
        parts = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: x for key, x in parts.items() if x}


@dataclass(frozen=True)
class Encoded:
    rows: list[Any]  # for each text: its embedding, or its score alone
    prompt_tokens: int | None  # of them all


@dataclass(frozen=True)
class Rendered:
    """A conversation, as the server would give it to the model."""

    text: str | None = None
    ids: list[int] | None = None


@dataclass(frozen=True)
class ChatAnswer:
    rendered: Rendered
    answer: Answer | None
    refusal: str = ""
    asked_at: float = 0  # in seconds since 1970


@dataclass(frozen=True)
class NamedWeights:
    """The file or folder that a server says that it has loaded, by its path on the server's own host."""

    path: str
    size: int | None = None  # of its tensors, in bytes


@dataclass(frozen=True)
class Recipe:
    """How one of the harness's engines makes a file of the served type."""

    engine: str
    options: dict[str, str]  # its `convert` table


@dataclass(frozen=True, kw_only=True)
class ServedPrecision:
    dtype: str  # what it computes in, apart from quantized matrix multiplications
    bits: float | None = None  # of its weights, where they are quantized
    name: str = ""  # of the stored type, if the server gives one
    assumed: str = ""  # why it is a guess
    recipe: Recipe | None = None

    @property
    def is_coarse(self) -> bool:
        """Whether its weights have fewer than 8 bits, to the nearest one."""
        return bool(self.bits and self.bits < 7.5)


@dataclass(frozen=True, kw_only=True)
class Description:
    title: str
    package: str = ""
    version: str = ""
    model: str
    precision: ServedPrecision
    weight_bytes: int | None = None
    stored: list[str] = field(default_factory=list)  # the types of its tensors
    context: int | None = None  # the most tokens that it takes
    default_context: int | None = None  # what a plain request gets, where a client has had it loaded with another
    cuts: bool | None = None  # whether, by its settings, it cuts a longer prompt and says nothing
    sampling: dict[str, float] = field(default_factory=dict)  # its defaults, under transformers' names
    ignores_end: bool = False  # by its settings
    overrides: list[str] = field(default_factory=list)  # what its settings add to each request, such as a logit bias
    most_new_tokens: int | None = None  # that an answer gets by default
    stop_words: list[str] = field(default_factory=list)  # ordinary tokens at which it ends an answer
    template: str = ""  # its chat template, in Jinja
    takes_images: bool | None = None  # none where it does not say
    takes_ids: bool = False
    takes_template_options: bool = False  # in `chat_template_kwargs`, which is no part of OpenAI's API
    generates: bool = True  # false for an embedder or a reranker
    relatives: list[str] = field(default_factory=list)  # the other models on its weights: adapters, and their base
    completes: bool = True  # plain texts, and not only conversations
    tells_its_limit: bool = False  # so that `most_new_tokens` is None only where it has none
    top: int = 0  # how many log-probabilities it lists a position
    advice: dict[str, str] = field(default_factory=dict)  # what to change on this server, by probe
    unsent: int = 0  # answers that it failed on, as they had a broken character


Positions = dict[str, dict[int, Step]]  # by entry, and by the step of its target
