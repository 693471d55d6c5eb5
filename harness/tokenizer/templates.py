"""Holds a chat template to the reference's, on conversations that are made to take each of their branches."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from harness.core import inputs
from harness.core.finding import Finding, checked, gravest, not_examined, wrong
from harness.core.inputs import Message, Prompt
from harness.support.spelling import common_start, quoted, some_of
from harness.tokenizer.base import DEFAULT, FOR_TOOLS, Tokenizer, templates_of
from harness.tokenizer.conversations import for_a_template, render

Conversation = tuple[list[Message], dict[str, Any]]  # with the template's options

_NAME = "the chat template"
_SYSTEM = {"role": "system", "content": "Answer briefly."}
_USER, _ASSISTANT = {"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "It is 4."}
_AGAIN = {"role": "user", "content": " And 3 + 3?\n"}
_PLAIN: list[list[Message]] = [[_USER], [_SYSTEM, _USER], [_USER, _ASSISTANT, _AGAIN]]

_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "integer", "description": "A number."}},
    "required": ["x"],
}
_TOOL = {"type": "function", "function": {"name": "double", "description": "Doubles.", "parameters": _PARAMETERS}}
_PLACE = {"type": "string", "description": "Such as <Köln> & 北京.", "enum": ["Köln", "北京"]}
_NESTED = {"type": "object", "properties": {"place": _PLACE, "days": {"type": "array", "items": _PARAMETERS}}}
_TOOLS = [_TOOL] + [
    {"type": "function", "function": {"name": f"weather_{n}", "description": 'It\'s "mild".\n', "parameters": _NESTED}}
    for n in range(20)
]
_DOCUMENTS = [{"title": f"Größe {n}", "text": "2 + 2 < 5"} for n in range(20)]
_CALLS = [
    {"id": "call00001", "type": "function", "function": {"name": "double", "arguments": {"x": 2}}},
    {"id": "call00002", "type": "function", "function": {"name": "weather_0", "arguments": {"z": "Köln", "a": [{}]}}},
]
_RESULT = {"role": "tool", "name": "double", "tool_call_id": "call00001", "content": "4"}
_THOUGHT = {"role": "assistant", "content": "<think>\nAdd them.\n</think>\n\nIt is 4."}
_RARER: list[list[Message]] = [
    [_USER, _ASSISTANT],
    [_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _AGAIN],
    [_USER, _THOUGHT, _AGAIN, _THOUGHT],
    [_USER, _ASSISTANT | {"tool_calls": _CALLS[:1]}, _RESULT],
    [_SYSTEM, _USER, _ASSISTANT | {"content": "", "tool_calls": _CALLS}, _RESULT, _RESULT, _ASSISTANT, _AGAIN],
    [message | {"content": [{"type": "text", "text": message["content"]}]} for message in (_SYSTEM, _USER)],
]
_OPTIONS: list[dict[str, Any]] = [{}, {"tools": [_TOOL]}, {"tools": _TOOLS}, {"documents": _DOCUMENTS}]
_GIVEN = {"messages", "tools", "documents", "add_generation_prompt", "tokenize", "raise_exception", "chat_template"}
_GIVEN |= {"bos_token", "eos_token", "strftime_now"}
_BRANCH = re.compile(r"\{%[-+]?\s*(?:if|elif|else)\b.*?%\}", re.S)
_TEXT = re.compile(r"""(['"])(.*?)\1""", re.S)
_REFUSAL = re.compile(r"\s*\{\{-?\s*raise_exception")
_AWKWARD = ' Grüße, <b>WORLD</b> & "friends":\n\n\t1 + 1 = 2  {x} 你好 🙂\r\n'
_MANY_TURNS, _MOST_TURNS = 64, 10_000
_MANY_CHARACTERS, _MOST_CHARACTERS = 4_000, 2_000_000
_SHOWN = 40  # characters


def template_item(own: Tokenizer, reference: Any, prompts: list[Prompt]) -> Finding | None:
    if not getattr(reference, "chat_template", None):
        return not_examined(_NAME, "the reference has none") if own.chat_template else None
    if own.chat_template is None:
        return None
    if not own.chat_template:
        return wrong("it", "has no chat template, and the reference has one", "tokenizer")
    due, named = templates_of(reference), own.named_templates
    default = due.get(DEFAULT) or next(iter(due.values())), own.chat_template
    if named is None or FOR_TOOLS not in {*due, *named}:
        items = [_compared(own, reference, default, prompts, lambda _: True)]
    else:
        for_tools = due.get(FOR_TOOLS, default[0]), named.get(FOR_TOOLS, default[1])
        items = [_compared(own, reference, default, prompts, lambda options: "tools" not in options)]
        items += [_compared(own, reference, for_tools, prompts, lambda options: "tools" in options)]
    for name in sorted({*due, *named} - {DEFAULT, FOR_TOOLS}) if named is not None else ():
        if due.get(name) != (named or {}).get(name):
            items.append(not_examined(_NAME, f"its template {quoted(name)} is missing, or is not the reference's"))
    return gravest(items)


def _compared(
    own: Tokenizer, reference: Any, templates: tuple[str, str], prompts: list[Prompt], serves: Callable[[Any], bool]
) -> Finding:
    """`templates` are the reference's and the artifact's, for those conversations whose options they serve."""
    tokens = {"bos_token": own.start_token, "eos_token": own.end_token}
    theirs = {key: token for key, token in tokens.items() if token and getattr(reference, key)}
    if not own.gives_its_template_every_token:
        theirs |= dict.fromkeys(reference.special_tokens_map.keys() - tokens.keys(), "")
    plain: list[Conversation] = [(messages, {}) for messages in _PLAIN]
    plain += [] if serves({}) else [(messages, {"tools": [_TOOL]}) for messages in _PLAIN]
    plain += [for_a_template(x) for x in prompts if isinstance(x, inputs.Conversation)]
    conversations = [(x, options | {"add_generation_prompt": y}) for x, options in plain for y in (True, False)]
    rarer = [*_rarer(templates[0]), *_for_what_differs(*templates)] if templates[0] != templates[1] else []
    # What the reference itself refuses, a fixed template may serve.
    conversations += [each for each in rarer if _rendered(reference, each, templates[0]) is not None]
    conversations, rarer = ([x for x in each if serves(x[1])] for each in (conversations, rarer))
    for conversation in conversations:
        expected = _rendered(reference, conversation, templates[0])
        actual = _rendered(reference, (conversation[0], conversation[1] | theirs), templates[1])
        if expected != actual:
            expected, actual = expected or "a refusal", actual or "a refusal"
            at = max(0, common_start(expected, actual) - _SHOWN // 4)
            example = f"{quoted(expected[at:][:_SHOWN])} expected, {quoted(actual[at:][:_SHOWN])} here"
            return wrong(
                "its chat template", f"renders a conversation differently than the reference's: {example}", "tokenizer"
            )
    if rarer and (
        missed := [x for template in templates for x in _not_taken(reference, template, conversations + rarer)]
    ):
        return not_examined(
            _NAME, f"its text is not the reference's, and no conversation takes {some_of(missed, most=2)}"
        )
    return checked(_NAME, "tokenizer")


def _rarer(template: str) -> Iterator[Conversation]:
    """Tools, documents and thinking; and each text of a condition as a role and a text, and each word as an option."""
    for messages, options, answering in itertools.product(_PLAIN + _RARER, _OPTIONS, (True, False)):
        yield messages, options | {"add_generation_prompt": answering}
    conditions = " ".join(_BRANCH.findall(template))
    for text in dict.fromkeys(text for _, text in re.findall(r"""(['"])(.+?)\1""", conditions)):
        yield [_USER, {"role": text, "content": "4"}], {}
        for index in range(3):
            messages = [_SYSTEM, _USER, _ASSISTANT]
            yield [x | {"content": f"{text} a {text}"} if at == index else x for at, x in enumerate(messages)], {}
    for word in sorted(set(re.findall(r"[a-z]\w+", _TEXT.sub("", _code_of(template)) + conditions)) - _GIVEN):
        yield [_USER, _ASSISTANT | {word: "Add them."}], {}
        for value in (True, False, "low"):
            yield [_USER], {word: value, "add_generation_prompt": True}


def names_in(template: str) -> list[str]:
    """The words in a template's code that could be its own options."""
    return sorted(set(re.findall(r"[a-z]\w+", _TEXT.sub("", _code_of(template)))) - _GIVEN)


def _for_what_differs(*templates: str) -> Iterator[Conversation]:
    """Long conversations and long, awkward messages, past each number and with each text that only one template has."""
    first, second = map(_constants, templates)
    numbers = [abs(x) for x in first ^ second if isinstance(x, int)]
    texts = [x for x in first ^ second if isinstance(x, str)]
    turns = min(max([_MANY_TURNS, *numbers]) + 2, _MOST_TURNS)
    exchanges = [{"role": ("user", "assistant")[n % 2], "content": f"Message {n}."} for n in range(2 * turns + 1)]
    long = _AWKWARD * (1 + min(max([_MANY_CHARACTERS, *numbers]), _MOST_CHARACTERS) // len(_AWKWARD))
    for start in ([], [_SYSTEM]):
        yield [*start, *exchanges], {"add_generation_prompt": True}
        for text in ("", long, *(f"{x} a {x}" for x in texts), *texts):
            yield [x | {"content": text} for x in (*start, _USER, _ASSISTANT, _AGAIN)], {"add_generation_prompt": True}
    yield from _rarer(templates[1])


def _constants(template: str) -> set[int | str]:
    """The numbers and texts in a template's expressions."""
    code = _code_of(template)
    texts = {text for _, text in _TEXT.findall(code)}
    return {*texts, *map(int, re.findall(r"\b\d{1,9}\b", code))}


def _code_of(template: str) -> str:
    return " ".join(re.findall(r"\{[%{].*?[%}]\}", template, re.S))


def _not_taken(reference: Any, template: str, conversations: list[Conversation]) -> list[str]:
    """A branch that only refuses is left out, as it writes nothing."""
    marked = _BRANCH.sub(lambda branch: f"{branch[0]}⟦{branch.start()}⟧", template)
    written = "".join(_rendered(reference, conversation, marked) or "" for conversation in conversations)
    branches = (x for x in _BRANCH.finditer(template) if not _REFUSAL.match(template, x.end()))
    return [branch[0][: 2 * _SHOWN] for branch in branches if f"⟦{branch.start()}⟧" not in written]


def _rendered(reference: Any, conversation: Conversation, template: str) -> str | None:
    messages, options = conversation
    try:
        return render(reference, messages, chat_template=template, **options)
    except Exception:  # a template may refuse a system message, and then its copy must too
        return None
