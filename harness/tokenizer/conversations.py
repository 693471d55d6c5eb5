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
_DATE = "date_string"
_A_PART = "'type': 'text'"  # as a template prints one that it takes for a text
_OF_TRANSFORMERS = ("add_generation_prompt", "continue_final_message")


def write(tokenizer: Any, conversation: Conversation, *, answering: bool = True, marks_dates: bool = False) -> str:
    """Raises whatever the template does."""
    dated = {_DATE: MARK.format("%d %b %Y")} if marks_dates and has_a_default_date(tokenizer) else {}

    def rendered(*, with_parts: bool) -> str:
        messages, options = for_a_template(conversation, with_parts=with_parts)
        return render(
            tokenizer, messages, marks_dates=marks_dates, **{"add_generation_prompt": answering} | dated | options
        )

    if any(isinstance(message.get("content"), list) for message in conversation.messages):
        with contextlib.suppress(Exception):  # where a template takes only texts, servers join the parts
            if _A_PART not in (text := rendered(with_parts=True)) and all(
                part in text for part in _parts_in(conversation)
            ):
                return text
    return rendered(with_parts=False)


def _parts_in(conversation: Conversation) -> list[str]:
    lists = [x["content"] for x in conversation.messages if isinstance(x.get("content"), list)]
    return [part["text"].strip() for parts in lists for part in parts]


def unread_options(tokenizer: Any, conversation: Conversation) -> list[str]:
    """Those of a request's tools, documents and options for the template that the template does not name."""
    template, options = tokenizer.get_chat_template(tools=conversation.options.get("tools")), conversation.options
    given = [*(["tools"] if options.get("tools") else []), *options.get("chat_template_kwargs", ())]
    return [
        name for name in given if name not in _OF_TRANSFORMERS and not re.search(rf"\b{re.escape(name)}\b", template)
    ]


def has_a_default_date(tokenizer: Any) -> bool:
    """Llama 3.1's template has a fixed date, unless it is given another. Some servers give it today's."""
    template = str(tokenizer.chat_template)
    return _DATE in template and "strftime_now" not in template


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


def for_a_template(conversation: Conversation, *, with_parts: bool = False) -> tuple[list[Message], dict[str, Any]]:
    """The messages and the options, as a template takes them."""
    given = conversation.options
    options = {key: given[key] for key in ("tools", "reasoning_effort") if key in given}
    messages = [_message(each, takes_parts=with_parts) for each in conversation.messages]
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
