"""Writes a request's conversation with a chat template, as servers do."""

import contextlib
import json
import re
from types import SimpleNamespace
from typing import Any
from unittest import mock

from harness.core.inputs import Conversation, Message
from harness.tokenizer.dates import FIXED_DAY, MARK, written_on

_REASONING = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these
_TAKES_PARTS = re.compile(r"""\.text\b|\[['"]text['"]\]""")


def write(tokenizer: Any, conversation: Conversation, *, answering: bool = True, marks_dates: bool = False) -> str:
    """Raises whatever the template does."""
    template = tokenizer.get_chat_template(tools=conversation.options.get("tools"))
    messages, options = for_a_template(conversation, template)
    return render(tokenizer, messages, marks_dates=marks_dates, **{"add_generation_prompt": answering} | options)


def written(tokenizer: Any, conversation: Conversation, **options: bool) -> str | None:
    """As `write`. It is None where there is no template, or where that refuses the conversation."""
    with contextlib.suppress(Exception):
        return write(tokenizer, conversation, **options)
    return None


def turn_of(tokenizer: Any, conversation: Conversation, answer: Message) -> str | None:
    """What a model has to generate after the conversation to give this answer, with the end of its turn."""
    whole = written(tokenizer, Conversation([*conversation.messages, answer], conversation.options), answering=False)
    prompt = written(tokenizer, conversation)
    return whole.removeprefix(prompt) if whole and prompt and whole.startswith(prompt) else None


def for_a_template(conversation: Conversation, template: str) -> tuple[list[Message], dict[str, Any]]:
    """The messages and the options, as a template takes them."""
    given = conversation.options
    options = {key: given[key] for key in ("tools", "reasoning_effort") if key in given}
    takes_parts = bool(_TAKES_PARTS.search(template))
    messages = [_message(each, takes_parts=takes_parts) for each in conversation.messages]
    return messages, options | given.get("chat_template_kwargs", {})


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def render(tokenizer: Any, messages: list[Any], *, marks_dates: bool = False, **options: Any) -> str:
    """The messages as they are written on the fixed day, or else with a mark in the place of each date."""

    def strftime(form: str) -> str:
        return MARK.format(form) if marks_dates else written_on(FIXED_DAY, MARK.format(form))

    # A template can be given only plain values, so its `strftime_now` has to be reached through the clock.
    clock = SimpleNamespace(now=lambda: SimpleNamespace(strftime=strftime))
    with mock.patch("transformers.utils.chat_template_utils.datetime", clock, create=True):
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))


def _message(given: Message, *, takes_parts: bool) -> Message:
    has_parts = takes_parts and isinstance(given.get("content"), list) and len(given["content"]) > 1
    message = given | {"content": given["content"] if has_parts else text_of(given)}
    if reasoning := next(filter(None, map(given.get, _REASONING)), None):
        message |= dict.fromkeys(_REASONING, reasoning)
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
            for call in calls
        ]
    return message
