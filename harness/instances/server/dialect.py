"""How a server is asked. This class speaks OpenAI's API, and a server's own dialect adds what else it can tell."""

import base64
import contextlib
import copy
import itertools
import math
import re
import time
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

from harness.core.finding import Verdict
from harness.core.inputs import Conversation
from harness.golden.golden import Golden
from harness.instances.server.answers import (
    UNREADABLE,
    Answer,
    Description,
    Encoded,
    Messages,
    NamedWeights,
    Rendered,
    Reply,
    ServedPrecision,
    Step,
    Token,
)
from harness.instances.server.connection import API, Connection, Hidden, InternalError, Refused, ServerFault
from harness.instances.server.replies import OF_REASONING, as_count, as_string, reply_of, usage_in
from harness.support.messages import SETTING, Message
from harness.support.spelling import quoted
from harness.weights.types import BASE_DTYPE

Prompt = str | list[int]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
_TOPS = (20, 5, 0)  # OpenAI's own completions list 5
_TRIAL = "Once upon a time"
_CERTAIN = -1e-6  # the log-probability of a greedy token, where it is taken after the temperature


class Dialect:
    title = "the server"
    takes_ids = False
    completes_natively = False  # on a route of its own, which no gateway turns into a conversation
    takes_template_options = False
    tells_its_limit = False  # on an answer's length, by default
    image_marker: re.Pattern[str] | None = None  # what `render` writes for an image
    most_forced = 0  # the longest input that `forced` takes
    neutral: ClassVar[dict[str, Any]] = {"presence_penalty": 0, "frequency_penalty": 0}
    advice: ClassVar[dict[str, str]] = {}

    def __init__(self, connection: Connection, listed: Mapping[str, Any], *, allow_reload: bool = False) -> None:
        """Takes the model's entry in /v1/models. Raises `Refused` where the server is of another kind."""
        self.connection = connection
        self.models: Sequence[Mapping[str, Any]] = [listed]  # all that the server has
        self.added: dict[str, Any] = {}  # to each request for inference
        self.generates = True  # false for an embedder or a reranker
        self.choose(listed)
        self.top, self.completes, self.takes_penalties, self.allow_reload = 0, True, True, allow_reload

    def settle(self) -> None:
        """Finds out, with short requests, whether it takes penalties and texts, and how many tokens it lists."""
        refusals: list[Exception] = []
        for self.takes_penalties, self.completes, self.top in itertools.product((True, False), (True, False), _TOPS):
            try:
                answer = self._trial_completion() if self.completes else self.chat(as_chat(_TRIAL), 4)
            except (Refused, Hidden) as refusal:
                if isinstance(refusal, Hidden) and not self.completes and isinstance(refusals[0], Hidden):
                    raise refusals[0] from None
                refusals.append(refusal)
                continue
            except InternalError:
                if self._encodes():
                    return
                raise
            # What it lists after a temperature of 0, or none at all, says nothing of the model.
            if answer.steps and all(step.logprob > _CERTAIN for step in answer.steps):
                self.top = 0
            elif self.top and answer.generated != 0 and not answer.stopped:
                self.top = min(self.top, max((len(step.top) for step in answer.steps), default=0))
            return
        if not self._encodes():
            raise ServerFault(Verdict.SKIP, f"generates no text with {quoted(self.model)}: {refusals[-1]}")

    def _encodes(self) -> bool:
        """Whether a server that has failed to generate is an embedder or a reranker."""
        for ask in (self.embed, partial(self.rerank, _TRIAL)):
            with contextlib.suppress(Refused, ServerFault), making_sense():
                ask([_TRIAL])
                self.generates, self.completes, self.top = False, False, 0
                return True
        return False

    def _trial_completion(self) -> Answer:
        """Some gateways give a completion's prompt to the model as a user's message, inside its chat template."""
        answer, chatted = self.complete(_TRIAL, 4), None
        with contextlib.suppress(Refused, ServerFault):  # it need not take conversations
            chatted = None if self.completes_natively else self.chat(as_chat(_TRIAL), 4)
        # Without counts, only the same text can show it.
        if chatted and (answer.prompt_tokens or answer.text) == (chatted.prompt_tokens or chatted.text):
            raise Refused(404, "it turns completions into conversations")
        return answer

    def describe(self, golden: Golden) -> Description:
        context = self.listed.get("max_model_len")
        return Description(
            title=self.title,
            model=self.model,
            precision=ServedPrecision(dtype=usual_dtype(golden), assumed=f"{self.title} does not say how it computes"),
            context=int(context) if context else None,
            takes_ids=self.takes_ids,
            takes_template_options=self.takes_template_options,
            generates=self.generates,
            relatives=list(self.relatives()),
            completes=self.completes,
            tells_its_limit=self.tells_its_limit,
            top=self.top,
            advice=dict(self.advice),
        )

    def named_weights(self) -> NamedWeights | None:
        """The path of its weights, where it tells that and serves nothing on top of them, such as an adapter."""
        return None

    def complete(self, prompt: Prompt, tokens: int, *, neutral: bool = True) -> Answer:
        """Decodes greedily. `neutral` switches off the penalties that the server has by default."""
        body = self._body(tokens, neutral) | {"prompt": prompt} | ({"logprobs": self.top} if self.top else {})
        return self._answer(COMPLETIONS, body)

    def chat(self, messages: Messages, tokens: int) -> Answer:
        listing = {"logprobs": True, "top_logprobs": self.top} if self.top else {}
        return self._answer(CHAT, self._body(tokens, True) | {"messages": messages} | listing)

    def cut_by_default(self, messages: Messages, most_events: int) -> str | None:
        """The answer to a conversation that sets no limit, if the server ends it at one of its own so soon."""
        body = {"model": self.model, "messages": messages, "temperature": 0, "stream": True} | self.added
        choices = [x for event in self.connection.events(CHAT, body, most_events) for x in event.get("choices") or ()]
        deltas = [choice.get("delta") or {} for choice in choices]
        text = self.connection.joined(x.get(key) or "" for x in deltas for key in (*OF_REASONING, "content"))
        return text if any(choice.get("finish_reason") == "length" for choice in choices) else None

    def reply(
        self, request: Conversation | str, tokens: int, *, streamed: bool, neutral: bool = True, listed: bool = False
    ) -> Reply:
        """What OpenAI's clients get. `listed` asks for the generated tokens too."""
        is_chat = isinstance(request, Conversation)
        asked = (
            {"messages": request.messages} | request.options
            if isinstance(request, Conversation)
            else {"prompt": request}
        )
        body = self._common(tokens, neutral) | asked | {"stream": streamed}
        body |= {"stream_options": {"include_usage": True}} if streamed and self.takes_ids else {}  # a gateway may not
        body |= {"logprobs": True, "top_logprobs": 1} if listed and self.top else {}
        return reply_of(self.send(CHAT if is_chat else COMPLETIONS, body), self.connection)

    def embed(self, texts: Sequence[str]) -> Encoded:
        """OpenAI's own client asks for float32 in Base64, and takes numbers too."""
        body = {"model": self.model, "input": list(texts)}
        try:
            reply = self.send(EMBEDDINGS, body | {"encoding_format": "base64" if len(texts) > 1 else "float"})[0]
        except Refused:
            reply = self.send(EMBEDDINGS, body)[0]
        rows = [row["embedding"] for row in sorted(reply["data"], key=lambda row: row.get("index", 0))]
        rows = [array("f", base64.b64decode(row)).tolist() if isinstance(row, str) else row for row in rows]
        return Encoded(rows, as_count(usage_in(reply).get("prompt_tokens")))

    def rerank(self, query: str, texts: Sequence[str]) -> Encoded:
        body = {"model": self.model, "query": query, "documents": list(texts), "top_n": len(texts)}
        try:
            reply = self.send(RERANK, body)[0]
        except Refused:
            reply = self.send(RERANK.removeprefix(API), body | {"texts": list(texts)})[0]
        reply = {"results": reply} if isinstance(reply, list) else reply
        results = sorted(reply["results"], key=lambda row: row["index"])
        rows = [[row["score" if "score" in row else "relevance_score"]] for row in results]
        return Encoded(rows, as_count(usage_in(reply).get("prompt_tokens")))

    def with_an_empty_cache(self) -> Self:
        """The dialect for requests that find nothing of earlier ones in the prefix cache, if it has a way to that."""
        return self

    def relatives(self) -> dict[str, Self]:
        """The other models on the same weights, by name: the adapters, and their base."""
        base = self.listed.get("parent") or self.listed["id"]
        others = (x for x in self.models if base in (x["id"], x.get("parent")) and x["id"] != self.listed["id"])
        return {str(listed["id"]): self.choosing(listed) for listed in others}

    @classmethod
    def unlisted_adapters(cls, connection: Connection, listed: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """An entry as in /v1/models for each of that model's adapters that the server lists somewhere else."""
        return []

    def choosing(self, listed: Mapping[str, Any]) -> Self:
        """The same dialect, for another of the server's models."""
        other = copy.copy(self)
        other.choose(listed)
        return other

    def choose(self, listed: Mapping[str, Any]) -> None:
        """Sets what each request needs to reach this one of its models."""
        self.listed, self.model = listed, str(listed["id"])

    def adding(self, **keys: Any) -> Self:
        """The same dialect, with these keys in each request for inference."""
        other = copy.copy(self)
        other.added = self.added | keys
        return other

    def send(self, path: str, body: dict[str, Any]) -> list[Any]:
        """Sends a request that needs the model to be loaded. Returns a stream's events, or else the one answer."""
        return self.connection.events(path, body) if body.get("stream") else [self.connection.post(path, body)]

    def forced(self, prompt: list[int], target: list[int]) -> list[Step]:
        raise NotImplementedError

    def tokenize(self, text: str) -> list[int] | None:
        """The ids that a completion of this text would get."""
        return None

    def render(self, conversation: Conversation) -> Rendered:
        return Rendered()

    def _common(self, tokens: int, neutral: bool) -> dict[str, Any]:
        penalties = self.neutral if neutral and self.takes_penalties else {}
        return {"model": self.model, "max_tokens": tokens, "temperature": 0} | penalties | self.added

    def _body(self, tokens: int, neutral: bool) -> dict[str, Any]:
        """For a request whose log-probabilities are read."""
        return self._common(tokens, neutral)

    def _answer(self, path: str, body: dict[str, Any]) -> Answer:
        reply, seconds = self.timed(path, body)
        choice, usage = reply["choices"][0], usage_in(reply)
        message = choice.get("message") or {}
        if path == COMPLETIONS and message and "text" not in choice:
            raise Refused(404, "it turns completions into conversations")
        is_split = any(message.get(key) for key in (*OF_REASONING, "tool_calls"))
        answer = Answer(
            text=None
            if is_split
            else as_string(choice["text"] if path == COMPLETIONS else choice["message"]["content"] or ""),
            steps=self._steps(choice.get("logprobs") or {}),
            asked=body["max_tokens"],
            generated=as_count(usage.get("completion_tokens")),
            prompt_tokens=as_count(usage.get("prompt_tokens")),
            stopped=choice.get("finish_reason") != "length",
            cached=as_count((usage.get("prompt_tokens_details") or {}).get("cached_tokens")),
            seconds=seconds,
            created=reply["created"] if isinstance(reply.get("created"), int | float) else None,
        )
        return aligned(answer)

    def timed(self, path: str, body: dict[str, Any]) -> tuple[Any, float]:
        started = time.perf_counter()
        return self.send(path, body)[0], time.perf_counter() - started

    def _steps(self, listed: Mapping[str, Any]) -> list[Step]:
        if "tokens" not in listed:
            return self.steps_of(listed.get("content") or [])
        rows = zip(listed["tokens"], listed["token_logprobs"], listed["top_logprobs"], strict=True)
        return [
            step_of(self.token({"token": token}), own, [(self.token({"token": x}), y) for x, y in (top or {}).items()])
            for token, own, top in rows
        ]

    def steps_of(self, rows: Sequence[Mapping[str, Any]]) -> list[Step]:
        return [
            step_of(
                self.token(row), row["logprob"], [(self.token(x), x["logprob"]) for x in row.get("top_logprobs") or []]
            )
            for row in rows
        ]

    def token(self, listed: Mapping[str, Any]) -> Token:
        return as_string(listed["token"])


def step_of(token: Token, logprob: Any, top: Sequence[tuple[Token, Any]]) -> Step:
    """JSON has no NaN, and servers write null for it. Of two tokens with one text, the likelier stays."""
    own, *values = (math.nan if value is None else float(value) for value in (logprob, *(value for _, value in top)))
    pairs = zip((token for token, _ in top), values, strict=True)
    return Step(token, own, dict(sorted(pairs, key=lambda pair: pair[1])))


def aligned(answer: Answer) -> Answer:
    """Drops the steps unless each token has one, so that none is ever held to the wrong position."""
    count, texts = len(answer.steps), [step.token for step in answer.steps if isinstance(step.token, str)]
    is_whole = answer.generated is None or count >= answer.generated - answer.stopped
    if texts and answer.text is None:  # only the count can show it, where the server took the text apart
        is_whole = is_whole and answer.generated is not None
    elif texts and UNREADABLE not in (joined := "".join(texts)) and answer.generated != 1:
        is_whole = is_whole and joined.strip().startswith((answer.text or "").strip())
    return answer if is_whole else replace(answer, steps=[])


def as_chat(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def usual_dtype(golden: Golden) -> str:
    """Servers take a checkpoint's half precision, and cast float32 down."""
    declared = golden.declared.values("dtype", "torch_dtype", BASE_DTYPE)
    return "float16" if "float16" in declared else "bfloat16"


@contextlib.contextmanager
def making_sense() -> Iterator[None]:
    """An answer that has not the form of its API is the server's fault."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        what = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise ServerFault(Verdict.CRASH, f"gives an answer that does not follow its API: {what}") from error


def would_reload(reason: str, alternative: str = "") -> ServerFault:
    """The fault for a server that cannot be asked without making it reload or evict a model."""
    advice = f"{alternative}, or allow that" if alternative else "Allow that"
    return ServerFault(Verdict.SKIP, Message(f"{reason}. {advice} with ", SETTING["allow_reload"]))


def expect_owner(listed: Mapping[str, Any], owner: str) -> None:
    if listed.get("owned_by") != owner:
        raise Refused(404, "it is another kind of server")
