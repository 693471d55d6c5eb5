"""Holds a parsed message to the text that the model generated. Each function is pure.

The template turns a message into text, so a right parser loses nothing but the template's own markup, and adds nothing.
"""

import contextlib
import itertools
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
_OF_A_CALL = ("name", "arguments", "parameters", "type", "function", "id")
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


def unusable(reply: Reply) -> str:
    """Why a client could not go on with a reply whose parts are right."""
    if reply.calls and reply.finish not in ("tool_calls", "length"):
        return f"its finish_reason is {quoted(reply.finish)}, so a client would not run the call"
    return reply.flaw


def _is_the_same(wanted: Any, got: Any) -> bool:
    """As `==`, but that true is not 1."""
    flags = [sorted(json.dumps(x) for x in _leaves(each) if isinstance(x, bool)) for each in (wanted, got)]
    return wanted == got and flags[0] == flags[1]


def misparsed(generated: str, reply: Reply, tools: Sequence[Mapping[str, Any]], style: Style) -> str:
    """What is wrong with a reply to a request with these tools. A server may hide the special tokens in both."""
    schemas = {x["function"]["name"]: x["function"].get("parameters") or {} for x in tools}
    text = _visible(generated, style)
    answer = _after_reasoning(text.replace(reply.reasoning.strip(), "", 1), style)
    # A call is the model's only if it has the template's marker, and is whole.
    marked = _marked_calls(answer, schemas, style)
    is_json = style.calls_in_json or not style.writes_calls
    said = calls_as_json(answer, schemas) if is_json else []
    if reply.finish == "length" and (reply.calls or said or marked):
        return ""
    if said and (reply.calls or marked or not style.writes_calls) and (problem := other_calls(said, reply.calls)):
        return problem
    if not is_json and squeezed(_visible(style.before_a_call, style)) and len(marked) > len(reply.calls):
        return f"the model made {counted(len(marked), 'call')}, and the client gets {len(reply.calls) or 'none'}"
    texts = marked if len(marked) == len(reply.calls) else [answer] * len(reply.calls)
    values = (
        _wrong_values(own, call, schemas, style) for own, call in zip(texts, reply.calls, strict=True) if not said
    )
    return (
        _misplaced_reasoning(text, reply, style) or next(filter(None, values), "") or _other_words(text, reply, style)
    )


def count_calls(generated: str, tools: Sequence[Mapping[str, Any]], style: Style) -> int:
    names, answer = [x["function"]["name"] for x in tools], _after_reasoning(_visible(generated, style), style)
    is_json = style.calls_in_json or not style.writes_calls
    return len(calls_as_json(answer, names) if is_json else _marked_calls(answer, names, style))


def _after_reasoning(text: str, style: Style) -> str:
    """A model may draft its call while it reasons."""
    marker = _visible(style.after_reasoning, style).strip()
    return text.partition(marker)[2] if marker and marker in text else text


def _marked_calls(answer: str, names: Collection[str], style: Style) -> list[str]:
    """The text from each of the template's markers for a call of these tools up to the next."""
    if not (names and style.writes_calls):
        return []
    marker = r"\s*".join(map(re.escape, squeezed(_visible(style.before_a_call, style))))
    starts = [found.start() for found in re.finditer(rf"{marker}\s*(?:{'|'.join(map(re.escape, names))})", answer)]
    return [answer[start:end] for start, end in itertools.pairwise([*starts, len(answer)])]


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


def _wrong_values(text: str, call: Call, schemas: Mapping[str, Any], style: Style) -> str:
    """For a call in a style other than JSON, whose values have their types from the tool's schema."""
    before, after = (_visible(marker, style) for marker in style.around_a_value)
    if not isinstance(arguments := arguments_of(call), dict):
        return f"the arguments {quoted(call.arguments[:_SHOWN])} are not a JSON object"
    for key, value in ((key, x) for key, x in arguments.items() if isinstance(x, str)):
        spellings = (value, repr(value), *(json.dumps(value, ensure_ascii=x) for x in (True, False)))
        is_whole = any(squeezed(f"{before}{each}{after}") in squeezed(text) for each in spellings)
        if not (is_whole and any(each in text for each in spellings)):
            return f"the value {quoted(value[:_SHOWN])} is not one that the model wrote"
        kind = schemas.get(call.name, {}).get("properties", {}).get(key, {}).get("type")
        if kind in _TYPED and f'"{value}"' not in text and not isinstance(arguments_of(Call("", value or "-")), str):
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
    for call in reply.calls:  # models vary the keys of a call in JSON, and the word for its format
        markup |= {*_OF_A_CALL, *words_in(" ".join(re.findall(rf"{re.escape(call.name)}([\w\s]*)\{{", text)))}
    lost = [word for word in generated - got if word not in markup]
    # A parser holds back what may be the start of a marker, and an answer can end there.
    if len(lost) > (reply.finish == "length"):
        return f"the client does not get {quoted(lost[0][:_SHOWN])}, which the model generated"
    return ""
