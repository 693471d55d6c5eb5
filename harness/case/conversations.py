"""A prompt that is a conversation, written as a request to OpenAI's chat API."""

import json
import re
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, Field, StrictBool, ValidationError

from harness.core.inputs import Conversation
from harness.support.spelling import nearest
from harness.support.tables import Section, Text

_DECODING = ("temperature", "top_p", "top_k", "n", "seed", "stop", "stream", "stream_options", "logit_bias", "logprobs")
_SET_BY_THE_HARNESS = dict.fromkeys(
    (*_DECODING, "top_logprobs", "presence_penalty", "frequency_penalty"), "the harness chooses how to decode"
)
_SET_BY_THE_HARNESS |= dict.fromkeys(("max_tokens", "max_completion_tokens"), "`max_new_tokens` sets that")
_SET_BY_THE_HARNESS |= {"model": "the case or the command names the model"}


def _is_an_object(arguments: str | dict[str, Any]) -> str:
    """A request has a call's arguments as a text."""
    if isinstance(arguments, dict):
        return json.dumps(arguments, ensure_ascii=False)
    if not isinstance(json.loads(arguments), dict):
        raise ValueError("a call's arguments have to be a JSON object")
    return arguments


def _has_a_function(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool stays as it was written, as a template writes its keys in their order."""
    if not (isinstance(function := tool.get("function"), dict) and isinstance(function.get("name"), str)):
        raise ValueError('write a tool as {"type": "function", "function": {"name": …, "parameters": …}}')
    return tool


class _TextPart(Section):
    type: Literal["text"]
    text: str


def _is_here(url: str) -> str:
    if re.match(r"(?!file:)[a-z][\w+.-]*://", url, re.I):
        raise ValueError("the harness downloads no images. Give a file's path, or a data URL")
    return unquote(urlsplit(url).path) if url.startswith("file:") else url


class _ImageUrl(Section):
    url: Annotated[Text, AfterValidator(_is_here)]
    detail: Literal["auto"] | None = None  # only OpenAI's own models read another


class _ImagePart(Section):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _Function(Section):
    name: Text
    arguments: Annotated[str | dict[str, Any], AfterValidator(_is_an_object)]


class _Call(Section):
    id: Text | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(Section):
    role: Text
    content: str | list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    refusal: None = None  # a logged answer has it


class _Request(Section):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[Annotated[dict[str, Any], AfterValidator(_has_a_function)]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: StrictBool | None = None
    response_format: dict[str, Any] | None = None
    reasoning_effort: Text | None = None
    documents: list[dict[str, str]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def parse_conversation(value: Any) -> Conversation:
    """Takes a list of messages, bare or in a request. Raises ValueError."""
    given = value if isinstance(value, dict) else {"messages": value}
    for key in (key for key in given if key not in _Request.model_fields):
        why = _SET_BY_THE_HARNESS.get(key)
        hint = f"Remove it: {why}" if why else f"Remove it. {nearest(key, list(_Request.model_fields))}".rstrip(".")
        raise ValueError(f"the key {key!r} would not be used. {hint}")
    try:
        options = _Request.model_validate(given).model_dump(exclude_none=True)
    except ValidationError as error:
        raise ValueError(_problem(error)) from None
    messages = options.pop("messages")
    for number, message in enumerate(messages, 1):
        if "content" not in message and "tool_calls" not in message:
            raise ValueError(f"message {number} needs a `content`, or `tool_calls`")
    if documents := options.pop("documents", None):  # servers take them only among the template's options
        options["chat_template_kwargs"] = options.get("chat_template_kwargs", {}) | {"documents": documents}
    return Conversation(messages, options)


def _problem(error: ValidationError) -> str:
    deepest = max(error.errors(), key=lambda each: len(each["loc"]))
    place = [x for x in deepest["loc"] if isinstance(x, int) or (x.isidentifier() and x != "str")]
    name = ".".join(str(x + 1) if isinstance(x, int) else x for x in place)
    said = deepest["msg"].removeprefix("Value error, ")
    if place[-1] in ("url", "detail"):
        return f"the `{place[-1]}` of an image in message {int(place[1]) + 1}: {said}"
    if "content" in place[:-1]:
        return f"{name}: a content's parts have to be texts, with only a `type` and a `text`, or `image_url` parts"
    if place[0] == "messages" and place[2:] in ([], ["role"], ["content"]) and deepest["type"] != "value_error":
        return "write a string, a pair of strings, or `messages`: a list, each with a `role` and a `content`"
    return f"{name}: {said}"
