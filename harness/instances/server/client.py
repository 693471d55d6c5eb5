"""The capability to put requests to a model through a server's API."""

import copy
from collections.abc import Callable, Sequence
from typing import TypeVar

from harness.core.inputs import Conversation
from harness.golden.golden import Golden
from harness.instances.server.answers import Answer, Messages, Rendered, Reply
from harness.instances.server.connection import BrokenCharacter, InternalError, Refused
from harness.instances.server.dialect import Dialect, Prompt
from harness.protocol import Generation, Search

T = TypeVar("T")

NO_COMPLETIONS = "the server takes only conversations"


class HeavyLoad:
    """Stands among the capabilities of a server that the user allows to be put under load."""


class ReferenceAtHand:
    """Stands among a server's capabilities where the reference can be run on whatever the server generates."""


class EncoderClient:
    """The capability to get embeddings, or a reranker's scores, through a server's API."""

    def __init__(self, client: "ServerClient") -> None:
        self.dialect, self.progress = client.dialect, client.progress


class ServerClient:
    """A request that the server does not take raises `Refused`, which skips the probe."""

    def __init__(self, dialect: Dialect, golden: Golden, progress: Callable[[], None]) -> None:
        self.dialect, self.description, self.progress = dialect, dialect.describe(golden), progress
        self.unsent = 0  # answers that the server failed on, as they had a broken character

    def complete(self, prompt: Prompt, tokens: int, *, neutral: bool = True) -> Answer:
        """Decodes greedily. `neutral` switches off the penalties that the server has by default."""
        if not self.dialect.completes:
            raise Refused(404, NO_COMPLETIONS)
        self.progress()
        try:
            return self.dialect.complete(prompt, tokens, neutral=neutral)
        except BrokenCharacter:
            return self._unsent(tokens)

    def chat(self, messages: Messages, tokens: int) -> Answer:
        """Where the server cannot send the answer, a shorter one may end before its broken character."""
        self.progress()
        try:
            return self.dialect.chat(messages, tokens)
        except BrokenCharacter:
            unsent = self._unsent(tokens)
            return self.chat(messages, tokens // 2) if tokens > 1 else unsent

    def tokenize(self, text: str) -> list[int] | None:
        return _unless_hidden(lambda: self.dialect.tokenize(text))

    def reply(
        self, request: Conversation | str, tokens: int, *, streamed: bool, neutral: bool = True, listed: bool = False
    ) -> Reply:
        self.progress()
        return self.dialect.reply(request, tokens, streamed=streamed, neutral=neutral, listed=listed)

    def render(self, conversation: Conversation) -> Rendered:
        return _unless_hidden(lambda: self.dialect.render(conversation)) or Rendered()

    def through(self, dialect: Dialect) -> "ServerClient":
        """The same client, with a dialect that asks the same server in another way."""
        other = copy.copy(self)
        other.dialect = dialect
        return other

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> list[Generation]:
        """`TextGeneration`, for a server that takes ids and lists them."""
        if search != Search(max_new_tokens=search.max_new_tokens):
            raise Refused(400, "the server is only asked to decode greedily, up to its own EOS token")
        answers = [self.complete(list(prompt), search.max_new_tokens) for prompt in prompts]
        return [Generation([int(step.token) for step in answer.steps]) for answer in answers]

    def _unsent(self, tokens: int) -> Answer:
        self.unsent += 1
        return Answer(text=None, steps=[], asked=tokens, generated=None, prompt_tokens=None, stopped=False)


def _unless_hidden(ask: Callable[[], T]) -> T | None:
    """A gateway may answer a server's own routes in any way. The counts of tokens then have to do."""
    try:
        return ask()
    except (Refused, InternalError, LookupError, TypeError):
        return None
