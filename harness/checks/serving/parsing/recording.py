"""Learns a template's style by having it write messages, and writes the puppet's scripts with it."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from typing import Any

from harness.checks.serving.parsing.reading import arguments_of, calls_as_json, squeezed, words_in
from harness.checks.serving.parsing.style import Script, Style, tool
from harness.checks.serving.spelling import Speller
from harness.core.inputs import Conversation
from harness.instances.server.answers import Call, Reply
from harness.instances.server.puppet import DISTANCE
from harness.support.spelling import common_start
from harness.tokenizer.conversations import turn_of, written

_TYPES: dict[str, Any] = {"text": "string", "amount": "number", "serial": "integer", "urgent": "boolean"}
_ROWS, _PING = {"rows": {"type": "array", "items": {"type": "object"}}}, tool("ping", "Tests the line.", [])
_OFFERS = [  # a template may refuse the rarer kinds of schema
    [tool("save", "Saves a note.", [], **_TYPES, **_ROWS, label=["string", "null"]), _PING],
    [tool("save", "Saves a note.", [], **_TYPES, **_ROWS), _PING],
    [tool("save", "Saves a note.", ["text"], **_TYPES)],
]
_END_OF_REASONING = re.compile(r"</[\w:]*think\w*>|\[/THINK]")  # in a template that only strips earlier reasoning
_CONTENT, _THOUGHT, _FILLER = "Very well.", "Let me ponder.", " a"


def _calling(**arguments: Any) -> list[Call]:
    return [Call("save", json.dumps(arguments, ensure_ascii=False))]


_ONE = _calling(text="milk")
_ANSWERS = {
    "a plain answer": Reply(content=_CONTENT),  # the first shows whether the puppet works
    "characters that span tokens": Reply(content="雪 снег 🙂 𝒳, and 3 < 4."),
    "reasoning": Reply(reasoning="First 雪.\n\nThen 3 < 4.", content=_CONTENT),
    "one call": Reply(calls=_ONE),
    "a call after reasoning": Reply(reasoning=_THOUGHT, calls=_ONE),
    "a call after a text": Reply(content=_CONTENT, calls=_ONE),
    "two calls": Reply(calls=[*_ONE, *_calling(text="eggs", serial=2)]),
    "a call without arguments": Reply(calls=[Call("ping", "{}")]),
    "a value that starts with spaces": Reply(calls=_calling(text="    return x")),
    "a value of several lines": Reply(calls=_calling(text='if a < b:\n\tsay("C:\\new")\n\nend')),
    "a value in other scripts": Reply(calls=_calling(text="Köln 雪 🙂")),
    "a text that looks like a number": Reply(calls=_calling(text="007")),
    "a text that looks like JSON": Reply(calls=_calling(text='{"a": [true]}')),
    "a nullable text": Reply(calls=_calling(label="home")),
    "a small number": Reply(calls=_calling(amount=1e-07)),
    "a large integer": Reply(calls=_calling(serial=9007199254740993)),
    "a negative number and a boolean": Reply(calls=_calling(amount=-0.25, urgent=False)),
    "nested values": Reply(calls=_calling(rows=[{"a": [1, 2], "b": None}, {}])),
}


def style_of(speller: Speller, end_ids: Collection[int]) -> Style:
    tokenizer, user = speller.tokenizer, [{"role": "user", "content": "Go on."}]
    if not tokenizer.chat_template:
        return Style()
    offers = [Conversation(user, {"tools": tools}) for tools in _OFFERS]
    asked = next((x for x in offers if "Saves a note" in (written(tokenizer, x) or "")), Conversation(user))
    takes_tools = bool(asked.options)
    turns = {name: turn for name, reply in _ANSWERS.items() if (turn := _turn(speller, asked, reply, loosely=True))}
    plain, call, thought = (turns.get(name, "") for name in ("a plain answer", "one call", "reasoning"))
    # What a plain answer starts with too, such as empty reasoning, is no part of a call.
    before = squeezed(call.partition("save")[0]).removeprefix(squeezed(plain.partition(_CONTENT)[0]))
    answers = dict(_ANSWERS)
    if closing := re.findall(r"</\w+>|\[/\w+\]", call)[-1:]:
        answers["a marker inside a value"] = Reply(calls=_calling(text=f"Write {closing[0]} last."))
    markup = {word for name, turn in turns.items() for word in words_in(turn) - words_in(_ANSWERS[name])}
    is_parsed = (takes_tools and call) or thought
    return Style(
        takes_tools=takes_tools,
        writes_calls=bool(call),
        calls_in_json=bool(calls_as_json(call, ["save"])),
        before_a_call=before,
        around_a_value=(">", tagged[1]) if (tagged := re.search(r">\s*milk\s*(<[^<>]+>)", call)) else ("", ""),
        after_reasoning=squeezed(thought.partition("3 < 4.")[2].partition(_CONTENT)[0])
        or next(iter(_END_OF_REASONING.findall(str(tokenizer.chat_template))), ""),
        markup=sorted(markup),
        special={token: text for token in sorted(speller.added) if not (text := speller.inner_text([token])).isspace()},
        scripts=list(_scripts(speller, asked, answers, end_ids)) if is_parsed else [],
    )


def _turn(speller: Speller, asked: Conversation, reply: Reply, *, loosely: bool = False) -> str | None:
    """None where the template does not write all of the reply. `loosely`: also where it does not follow the prompt."""
    turn = turn_of(speller.tokenizer, asked, reply.message)
    if loosely and not turn:
        whole = written(speller.tokenizer, replace(asked, messages=[*asked.messages, reply.message]), answering=False)
        turn = whole and whole[common_start(whole, written(speller.tokenizer, asked) or "") :]
    offered = {x["function"]["name"]: x["function"]["parameters"]["properties"] for x in asked.options.get("tools", ())}
    is_offered = all(x.name in offered and arguments_of(x).keys() <= offered[x.name].keys() for x in reply.calls)
    return turn if turn and is_offered and not words_in(reply) - words_in(turn) else None


def _scripts(
    speller: Speller, asked: Conversation, answers: dict[str, Reply], end_ids: Collection[int]
) -> Iterator[Script]:
    for name, reply in answers.items():
        if not (turn := _turn(speller, asked, reply)):  # a prompt may end in the marker that begins reasoning
            reply = Reply(content=reply.content, calls=reply.calls, reasoning=reply.reasoning or _THOUGHT)
            turn = _turn(speller, asked, reply)
        ids = speller.inner_ids(turn or "")
        ends = [at for at, token in enumerate(ids) if token in end_ids]
        ids = ids[: ends[0] + 1] if ends else [*ids, *list(end_ids)[:1]]
        if turn and (request := _holding(speller, asked, ids)):
            parts: dict[str, Any] = {"content": reply.content, "reasoning": reply.reasoning, "calls": reply.calls}
            yield Script(
                name=name,
                request=json.dumps(asdict(request)),
                text=speller.inner_text(ids[:-1]),
                tokens=len(ids),
                **parts,
            )


def _holding(speller: Speller, asked: Conversation, ids: list[int]) -> Conversation | None:
    """A conversation whose prompt has these tokens at the puppet's distance from its end."""
    text, fillers = speller.inner_text(ids), 1
    for _ in range(2):
        content = f"Say this{speller.inner_text(ids[-1:])}{text}{_FILLER * fillers}"
        conversation = Conversation([{"role": "user", "content": content}], asked.options)
        prompt = speller.encode(written(speller.tokenizer, conversation) or "", add_special_tokens=False)
        places = [len(prompt) - at for at in range(len(prompt)) if prompt[at : at + len(ids)] == ids]
        if not places or places[-1] >= DISTANCE:
            return conversation if DISTANCE in places else None
        fillers += DISTANCE - places[-1]
    return None
