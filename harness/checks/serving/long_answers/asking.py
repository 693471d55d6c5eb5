"""Has a server decode at length, alone and among other requests, as a client would."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import TypeVar

from harness.checks.serving.asking import Asker
from harness.checks.serving.requests import days_of
from harness.checks.serving.texts import STORY
from harness.core.inputs import Conversation
from harness.instances.server.answers import ChatAnswer, Rendered, Reply
from harness.instances.server.connection import BrokenCharacter, Refused

T = TypeVar("T")
Request = Conversation | str | list[int]

_TO_INVENT = "Write a long story about a lighthouse keeper, of at least two thousand words."
_TO_COUNT = "Write the numbers from 1 to 500 in words, one on each line."
TO_COPY = f"{STORY}\n\n{STORY}"[: len(STORY) + 26]  # a server that drafts from the prompt has much to draft here
BEGINNINGS = ("It was the first night of the storm, and", "1, 2, 3, 4, 5,")
_PROMPT_TOKENS, _SHORT_ANSWER, _SHORT_REQUESTS = 150, 12, 4  # the first is a generous mean of the prompts' lengths


@dataclass(frozen=True)
class Load:
    tokens: int  # of a long answer
    at_a_time: int  # half of these requests are long


GENTLE, HEAVY = Load(320, 4), Load(1024, 16)  # one known fault starts after 230 tokens


@dataclass(frozen=True, kw_only=True)
class LongAnswer:
    when: str  # "alone" or "among other requests"
    request: Request
    asked: int
    reply: Reply
    ids: list[int] | None = None  # of the answer, for a model that knows no words
    shown: str | None = None  # the prompt, as the server says that it writes it
    days: Sequence[str] = ()  # that the server's date may have been


def room_for(asker: Asker, load: Load, long_ones: int) -> int:
    """The tokens of each answer, if all are to fit into the context at once. Some servers' slots share one."""
    context = min(asker.client.description.context or math.inf, asker.texts.longest or math.inf)
    context = min(context, *asker.golden.declared.values("max_position_embeddings", "n_positions"), math.inf)
    return int(min(load.tokens, context / long_ones - _PROMPT_TOKENS - (_PROMPT_TOKENS // 2) * (long_ones > 1)))


def long_answers(asker: Asker, load: Load) -> list[LongAnswer]:
    first, *others = _requests(asker)
    answers = [_answer(asker, "alone", first, tokens)] if (tokens := room_for(asker, load, 1)) > 0 else []
    count = next((x for x in range(load.at_a_time // 2, 2, -1) if room_for(asker, load, x) >= GENTLE.tokens), 2)
    if (tokens := room_for(asker, load, count)) > 0:
        requests = itertools.islice(itertools.cycle([*others, first]), count)
        answers += among_others(asker, [partial(_answer, asker, "among other requests", x, tokens) for x in requests])
    return [answer for answer in answers if answer]


def among_others(asker: Asker, long_ones: Sequence[Callable[[], T]]) -> list[T]:
    """Runs these, while short requests join their batch and leave it."""

    def short_ones() -> None:
        for _ in range(_SHORT_REQUESTS):
            with contextlib.suppress(Refused):
                asker.ask(asker.fresh(_SHORT_ANSWER), _SHORT_ANSWER)

    with ThreadPoolExecutor(2 * len(long_ones)) as pool:
        answers, others = list(map(pool.submit, long_ones)), [pool.submit(short_ones) for _ in long_ones]
        for each in others:
            each.result()
        return [each.result() for each in answers]


def _requests(asker: Asker) -> list[Request]:
    if asker.golden.is_seeded:
        return [entry.prompt for entry in reversed(asker.golden.group("random"))]
    if not asker.texts.chats:
        return [BEGINNINGS[0], TO_COPY, BEGINNINGS[1]]
    story, counting = (Conversation([{"role": "user", "content": text}]) for text in (_TO_INVENT, _TO_COUNT))
    return [story, TO_COPY if asker.dialect.completes else story, counting]


def _answer(asker: Asker, when: str, request: Request, tokens: int) -> LongAnswer | None:
    """With the server's own defaults, and with no log-probabilities, which can switch speculation off."""
    if isinstance(request, list):
        answer = asker.client.complete(request, tokens)
        reply = Reply(finish="stop" if answer.stopped else "length", generated=answer.generated)
        ids = [int(step.token) for step in answer.steps]
        return LongAnswer(when=when, request=request, asked=tokens, reply=reply, ids=ids) if ids else None
    try:
        reply = asker.client.reply(request, tokens, streamed=True, neutral=False)
    except BrokenCharacter:
        return None
    except Refused:  # it does not stream
        reply = asker.client.reply(request, tokens, streamed=False, neutral=False)
    is_dated = isinstance(request, Conversation) and any(chat.another_day for chat in asker.texts.chats)
    shown = asker.client.render(request).text if is_dated and isinstance(request, Conversation) else None
    days = list(map(date.isoformat, days_of(ChatAnswer(Rendered(), None, asked_at=time.time())))) if is_dated else []
    return LongAnswer(when=when, request=request, asked=tokens, reply=reply, shown=shown, days=days)
