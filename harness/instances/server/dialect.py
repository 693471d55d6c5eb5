"""How a server is asked. This class speaks OpenAI's API, and a server's own dialect adds what else it can tell."""

import contextlib
import itertools
import math
import pkgutil
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar
from urllib.parse import urlsplit

from harness.core.finding import Verdict
from harness.golden.golden import Golden
from harness.instances.server.answers import (
    UNREADABLE,
    Answer,
    Description,
    Messages,
    NamedWeights,
    Rendered,
    ServedPrecision,
    Step,
    Token,
)
from harness.instances.server.connection import API, Connection, Hidden, InternalError, Refused, ServerFault
from harness.support.messages import SETTING, Message
from harness.support.spelling import quoted, some_of
from harness.weights.types import BASE_DTYPE

Prompt = str | list[int]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_TOPS = (20, 5, 0)  # OpenAI's own completions list 5
_OF_REASONING = ("reasoning", "reasoning_content")
_TRIAL = "Once upon a time"
_CERTAIN = -1e-6  # the log-probability of a greedy token, where it is taken after the temperature


class Dialect:
    title = "the server"
    takes_ids = False
    completes_natively = False  # on a route of its own, which no gateway turns into a conversation
    tells_its_limit = False  # on an answer's length, by default
    most_forced = 0  # the longest input that `forced` takes
    neutral: ClassVar[dict[str, Any]] = {"presence_penalty": 0, "frequency_penalty": 0}
    advice: ClassVar[dict[str, str]] = {}

    def __init__(self, connection: Connection, listed: Mapping[str, Any], *, allow_reload: bool = False) -> None:
        """Takes the model's entry in /v1/models. Raises `Refused` where the server is of another kind."""
        self.connection, self.listed, self.model = connection, listed, str(listed["id"])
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
            # What it lists after a temperature of 0, or none at all, says nothing of the model.
            if answer.steps and all(step.logprob > _CERTAIN for step in answer.steps):
                self.top = 0
            elif self.top and answer.generated != 0 and not answer.stopped:
                self.top = min(self.top, max((len(step.top) for step in answer.steps), default=0))
            return
        raise ServerFault(Verdict.SKIP, f"generates no text with {quoted(self.model)}: {refusals[-1]}")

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

    def prompt_tokens_with(self, messages: Messages, tools: list[Any]) -> int | None:
        """How long the conversation's prompt is, in a request that has these tools."""
        reply = self.send(CHAT, self._body(1, True) | {"messages": messages, "tools": tools})[0]
        return as_count(_usage_in(reply).get("prompt_tokens"))

    def cut_by_default(self, messages: Messages, most_events: int) -> str | None:
        """The answer to a conversation that sets no limit, if the server ends it at one of its own so soon."""
        body = {"model": self.model, "messages": messages, "temperature": 0, "stream": True}
        choices = [x for event in self.connection.events(CHAT, body, most_events) for x in event.get("choices") or ()]
        deltas = [choice.get("delta") or {} for choice in choices]
        text = self.connection.joined(x.get(key) or "" for x in deltas for key in (*_OF_REASONING, "content"))
        return text if any(choice.get("finish_reason") == "length" for choice in choices) else None

    def text(self, request: Prompt | Messages, tokens: int, *, streamed: bool) -> str:
        """What OpenAI's clients get."""
        is_chat = isinstance(request[0], dict)
        body = self._body(tokens, True) | {"messages" if is_chat else "prompt": request, "stream": streamed}
        path = CHAT if is_chat else COMPLETIONS
        choices = [choice for part in self.send(path, body) for choice in part["choices"]]
        return self.connection.joined(
            (x.get("delta") or x.get("message") or {}).get("content") or x.get("text") or "" for x in choices
        )

    def send(self, path: str, body: dict[str, Any]) -> list[Any]:
        """Sends a request that needs the model to be loaded. Returns a stream's events, or else the one answer."""
        return self.connection.events(path, body) if body.get("stream") else [self.connection.post(path, body)]

    def forced(self, prompt: list[int], target: list[int]) -> list[Step]:
        raise NotImplementedError

    def tokenize(self, text: str) -> list[int] | None:
        """The ids that a completion of this text would get."""
        return None

    def render(self, messages: Messages) -> Rendered:
        return Rendered()

    def _body(self, tokens: int, neutral: bool) -> dict[str, Any]:
        penalties = self.neutral if neutral and self.takes_penalties else {}
        return {"model": self.model, "max_tokens": tokens, "temperature": 0} | penalties

    def _answer(self, path: str, body: dict[str, Any]) -> Answer:
        reply, seconds = self.timed(path, body)
        choice, usage = reply["choices"][0], _usage_in(reply)
        message = choice.get("message") or {}
        if path == COMPLETIONS and message and "text" not in choice:
            raise Refused(404, "it turns completions into conversations")
        is_split = any(message.get(key) for key in (*_OF_REASONING, "tool_calls"))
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


def _usage_in(reply: Mapping[str, Any]) -> Mapping[str, Any]:
    """No prompt is empty, so a gateway that counts none of its tokens does not count."""
    usage: Mapping[str, Any] = reply.get("usage") or {}
    return {} if usage.get("prompt_tokens") == 0 else usage


def step_of(token: Token, logprob: Any, top: Sequence[tuple[Token, Any]]) -> Step:
    """JSON has no NaN, and servers write null for it. Of two tokens with one text, the likelier stays."""
    own, *values = (math.nan if value is None else float(value) for value in (logprob, *(value for _, value in top)))
    pairs = zip((token for token, _ in top), values, strict=True)
    return Step(token, own, dict(sorted(pairs, key=lambda pair: pair[1])))


def aligned(answer: Answer) -> Answer:
    """Drops the steps unless each token has one, so that none is ever held to the wrong position."""
    count, texts = len(answer.steps), [step.token for step in answer.steps if isinstance(step.token, str)]
    is_whole = answer.generated is None or count >= answer.generated - answer.stopped
    if texts and UNREADABLE not in (joined := "".join(texts)) and answer.generated != 1:
        is_whole = is_whole and answer.text is not None and joined.strip().startswith(answer.text.strip())
    return answer if is_whole else replace(answer, steps=[])


def as_chat(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def as_string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a text is {type(value).__name__}")
    return value


def as_count(value: Any) -> int | None:
    return None if value is None else int(value)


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


def connect(
    connection: Connection, model: str | None, dialects: Sequence[str], *, allow_reload: bool = False
) -> Dialect:
    """Finds the server's dialect among `dialects`, which names classes as module:Class.

    Raises `ServerFault`. Without `allow_reload`, it does so before any request that could reload or evict a model.
    """
    with making_sense():
        listed = _find_model(connection, model)
        for name in dialects:
            with contextlib.suppress(Refused, InternalError):
                dialect: Dialect = pkgutil.resolve_name(name)(connection, listed, allow_reload=allow_reload)
                break
        else:
            dialect = Dialect(connection, listed, allow_reload=allow_reload)
        dialect.settle()
        return dialect


def expect_owner(listed: Mapping[str, Any], owner: str) -> None:
    if listed.get("owned_by") != owner:
        raise Refused(404, "it is another kind of server")


def _models(connection: Connection) -> Any:
    """A base URL such as /v1/openai has OpenAI's routes right below it. This leaves the connection set to its kind."""
    has_a_version = re.search(r"/v\d", path := urlsplit(connection.root).path)
    errors: list[Exception] = []
    for api in ("", API) if has_a_version else (API, "") if path else (API,):
        connection.api = api
        try:
            return connection.get("/v1/models")["data"]
        except (Refused, ServerFault) as error:
            errors.append(error)
    connection.api = "" if has_a_version else API
    raise errors[0]


def _find_model(connection: Connection, model: str | None) -> Mapping[str, Any]:
    try:
        listed = {as_string(each["id"]): each for each in _models(connection) or []}
    except Refused as refusal:
        if model:
            return {"id": model}
        problem = Message(f"lists no models: {refusal}. Check the URL, or give ", SETTING["served_model"])
        raise ServerFault(Verdict.SKIP, problem) from None
    served = some_of([quoted(name[:80]) for name in listed], most=8)
    if model is None and len(listed) != 1:
        several = Message("serves several models. Choose with ", SETTING["served_model"], f": {served}")
        raise ServerFault(Verdict.SKIP, several if listed else "serves no model")
    for name, each in listed.items():
        if model in (None, name, name.removesuffix(":latest"), *(each.get("aliases") or ())):
            return dict(each)
    raise ServerFault(Verdict.SKIP, f"does not serve {quoted(model or '')}. It serves {served or 'no model'}")
