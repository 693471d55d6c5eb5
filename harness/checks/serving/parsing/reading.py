"""Holds a parsed message to the text that the model generated. Each function is pure.

The template turns a message into text, so a right parser loses nothing but the template's own markup, and adds nothing.
"""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from harness.checks.serving.parsing.style import Style
from harness.instances.server.answers import Call, Reply
from harness.support.spelling import counted, quoted

_WORD = re.compile(r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d{1,3})?|[^\W\d_]+")
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')
_TAG = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")
_SAME_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPED = ("integer", "number", "boolean", "array", "object")
_SHOWN = 60  # characters


def squeezed(text: str) -> str:
    return "".join(text.split())


def words_in(said: str | Reply) -> Counter[str]:
    """Its words and numbers, each in one spelling. JSON's escapes are undone, in a reply's values too."""
    if isinstance(said, Reply):
        values = [each for call in said.calls for each in (call.name, *_leaves(arguments_of(call)))]
        said = " ".join([said.reasoning, said.content, *(x if isinstance(x, str) else json.dumps(x) for x in values)])
    while (plain := _ESCAPE.sub(lambda found: json.loads(f'"{found[0]}"'), said)) != said:
        said = plain
    return Counter(_spelled(word) for word in _WORD.findall(said))


def _spelled(word: str) -> str:
    """1e-07 and 0.0000001 are one number, and so are 5 and 5.0."""
    return str(Fraction(word)) if word[-1].isdecimal() else _SAME_WORDS.get(word, word)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for each in (x for pair in value.items() for x in pair) if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def arguments_of(call: Call) -> Any:
    """They stay a text where they are not JSON."""
    with contextlib.suppress(ValueError):
        return json.loads(call.arguments or "{}", strict=False)
    return call.arguments


def calls_as_json(text: str, names: Collection[str]) -> list[Call]:
    """The well-formed calls of these tools in a text, where each is an object with a name and arguments."""
    calls, at = [], 0
    while (at := text.find("{", at)) >= 0:
        try:
            value, end = json.JSONDecoder().raw_decode(text, at)
        except ValueError:
            value, end = {}, at + 1
        arguments = value.get("arguments", value.get("parameters"))
        is_a_call = isinstance(value.get("name"), str) and value["name"] in names and isinstance(arguments, dict)
        calls += [Call(value["name"], json.dumps(arguments, ensure_ascii=False))] if is_a_call else []
        at = end if is_a_call else at + 1
    return calls


def other_calls(wanted: Sequence[Call], got: Sequence[Call]) -> str:
    """What is wrong with the calls that a client got."""
    if len(got) != len(wanted):
        return f"the model made {counted(len(wanted), 'call')}, and the client gets {len(got) or 'none'}"
    for due, own in zip(wanted, got, strict=True):
        if own.name != due.name:
            return f"a call of {quoted(due.name)} comes as one of {quoted(own.name[:_SHOWN])}"
        if not _is_the_same(arguments_of(due), arguments_of(own)):
            return f"the arguments {due.arguments[:_SHOWN]} come as {' '.join(own.arguments[:_SHOWN].splitlines())}"
    return ""


def _is_the_same(wanted: Any, got: Any) -> bool:
    """As `==`, but that true is not 1."""
    flags = [sorted(json.dumps(x) for x in _leaves(each) if isinstance(x, bool)) for each in (wanted, got)]
    return wanted == got and flags[0] == flags[1]


def misparsed(generated: str, reply: Reply, tools: Sequence[Mapping[str, Any]], style: Style) -> str:
    """What is wrong with a reply to a request with these tools. A server may hide the special tokens in both."""
    schemas = {x["function"]["name"]: x["function"].get("parameters") or {} for x in tools}
    text, before = _visible(generated, style), squeezed(_visible(style.before_a_call, style))
    answer = text.replace(reply.reasoning.strip(), "", 1)
    # A call is the model's only if it has the template's marker, and is whole.
    is_marked = any(before + name in squeezed(answer) for name in schemas) if style.writes_calls else True
    said = calls_as_json(answer, schemas) if style.calls_in_json or not style.writes_calls else []
    if reply.finish == "length" and (reply.calls or said or (schemas and is_marked and style.writes_calls)):
        return ""
    if said and (reply.calls or is_marked) and (problem := other_calls(said, reply.calls)):
        return problem
    if before and is_marked and not (style.calls_in_json or reply.calls):
        return "the model made a call, and the client gets none"
    return (
        _misplaced_reasoning(text, reply, style)
        or ("" if said else _wrong_values(text, reply.calls, schemas))
        or _other_words(text, reply, style)
    )


def _visible(text: str, style: Style) -> str:
    for token in style.special.values():
        text = text.replace(token, " ") if token in text else text
    return text


def _misplaced_reasoning(text: str, reply: Reply, style: Style) -> str:
    """A server that has no parser for reasoning leaves it in the content, which loses nothing."""
    if not (reply.reasoning.strip() and (marker := squeezed(_visible(style.after_reasoning, style)))):
        return ""
    thought, has_ended, answer = squeezed(text).partition(marker)
    if not has_ended and reply.finish != "length" and not reply.calls:
        return "the model gave no reasoning, or did not end it, and the client gets its answer as reasoning"
    is_apart = squeezed(_visible(reply.reasoning, style)) in thought
    if has_ended and not (is_apart and all(squeezed(x) in answer for x in _visible(reply.content, style).splitlines())):
        return "its reasoning and its answer are parted at another place than the model's"
    return ""


def _wrong_values(text: str, calls: Sequence[Call], schemas: Mapping[str, Any]) -> str:
    """For calls in a style other than JSON, whose values have their types from the tool's schema."""
    for call in calls:
        if not isinstance(arguments := arguments_of(call), dict):
            return f"the arguments {quoted(call.arguments[:_SHOWN])} are not a JSON object"
        for key, value in ((key, x) for key, x in arguments.items() if isinstance(x, str)):
            spellings = (value, repr(value), *(json.dumps(value, ensure_ascii=x) for x in (True, False)))
            if not any(each in text for each in spellings):
                return f"the value {quoted(value[:_SHOWN])} is not one that the model wrote"
            kind = schemas.get(call.name, {}).get("properties", {}).get(key, {}).get("type")
            if (
                kind in _TYPED
                and f'"{value}"' not in text
                and not isinstance(arguments_of(Call("", value or "-")), str)
            ):
                return f"the {kind} {value[:_SHOWN]} comes as a text"
    return ""


def _other_words(text: str, reply: Reply, style: Style) -> str:
    generated, got = words_in(text), words_in(reply)
    of_special_tokens = words_in(
        " ".join(x for x in style.special.values() if x in f"{reply.content}{reply.reasoning}")
    )
    if added := [word for word in got - generated if word not in of_special_tokens]:
        return f"the client gets {quoted(added[0][:_SHOWN])}, which the model did not generate"
    markup = {*style.markup, *words_in(" ".join([*_TAG.findall(text), *(call.id for call in reply.calls)]))}
    markup |= {"name", "arguments", "parameters"} if reply.calls and not style.writes_calls else set()
    lost = [word for word in generated - got if word not in markup]
    # A parser holds back what may be the start of a marker, and an answer can end there.
    if len(lost) > (reply.finish == "length"):
        return f"the client does not get {quoted(lost[0][:_SHOWN])}, which the model generated"
    return ""
