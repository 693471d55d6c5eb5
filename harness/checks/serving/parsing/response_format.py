"""Does a server keep to a `response_format`, and to a `tool_choice` of the user's?

The built-in schema allows one value, whose characters span tokens.
"""

import contextlib
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from harness.checks.serving.conversations import REQUESTS
from harness.checks.serving.heard import refused
from harness.checks.serving.parsing.reading import squeezed
from harness.checks.serving.parsing.style import STYLE, TOKENS_TO_REASON
from harness.checks.serving.requests import passed, request_fault
from harness.checks.serving.texts import texts_in
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import FaultKind, Finding, Link, Probe, Verdict, not_examined
from harness.core.inputs import Conversation
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.instances.server.answers import UNREADABLE, Description, Reply
from harness.instances.server.client import ServerClient
from harness.instances.server.connection import Refused, internal_errors_as_refusals
from harness.support.spelling import counted, quoted, some_of

# Whole, and streamed. A server that refuses it does not offer it.
FORMAT = Probe[list[Reply]]("response-format", "response_format", required=False, is_a_feature=True)

OWN_CONSTRAINTS = Probe[dict[str, Reply]](
    "constraints", "the format and the tools that your requests demand", is_a_feature=True
)

_MOST_OWN = 8
_VALUE = {"word": "雪 снег 🙂 𝒳"}
_SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "enum": [_VALUE["word"]]}},
    "required": ["word"],
    "additionalProperties": False,
}
_REQUEST = Conversation(
    [{"role": "user", "content": "Give a word for snow, as JSON."}],
    {"response_format": {"type": "json_schema", "json_schema": {"name": "snow", "strict": True, "schema": _SCHEMA}}},
)
_TOKENS, _SHOWN = 64, 60


class ResponseFormat(ModelCheck):
    probes = (FORMAT, OWN_CONSTRAINTS)
    link = Link.REQUEST
    needs = (ServerClient,)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        tokens = TOKENS_TO_REASON if (style := golden.part(STYLE)) and style.after_reasoning else _TOKENS
        if texts_in(golden).chats:
            yield FORMAT, partial(_replies, instance[ServerClient], tokens)
        if own := _constrained(golden):
            ask = partial(instance[ServerClient].reply, tokens=tokens + _TOKENS, streamed=False)
            yield OWN_CONSTRAINTS, lambda: {name: ask(conversation) for name, conversation in own.items()}

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        said, replies = evidence.get(Description), evidence.answer(FORMAT) or []
        if said and texts_in(evidence.golden).chats:
            yield refused(evidence, FORMAT) or _judge(replies, said)
        if said and (own := _constrained(evidence.golden)):
            yield refused(evidence, OWN_CONSTRAINTS) or _judge_own(own, evidence.answer(OWN_CONSTRAINTS) or {}, said)


def _constrained(golden: Golden) -> dict[str, Conversation]:
    own = [(x.name, x.conversation) for x in golden.part(REQUESTS) or () if x.is_users]
    keys = {"tool_choice", "response_format", "parallel_tool_calls"}
    return dict([(name, x) for name, x in own if x.options.keys() & keys][:_MOST_OWN])


def _judge_own(own: dict[str, Conversation], replies: dict[str, Reply], said: Description) -> Finding:
    for name, reply in replies.items():
        if key := _ignored(own[name].options, reply):
            calls = some_of([quoted(call.name) for call in reply.calls])
            where = f"It calls {calls}." if calls else f"It gave {quoted(reply.content[:_SHOWN])}."
            return request_fault(
                OWN_CONSTRAINTS.name, f"{said.title} does not keep to the {key} of {name}", where, said
            )
    return passed(OWN_CONSTRAINTS.name, f"it keeps to what {counted(len(replies), 'request')} demanded")


def _ignored(options: dict[str, Any], reply: Reply) -> str:
    """The key that the reply goes against. One that came to its limit may not have come to its call."""
    choice, names = options.get("tool_choice", "auto"), {call.name for call in reply.calls}
    lacks_a_call = not names and reply.finish != "length"
    if (
        isinstance(choice, dict)
        and (named := choice.get("function", {}).get("name"))
        and (names - {named} or lacks_a_call)
    ):
        return "tool_choice"
    if (choice == "none" and names) or (choice == "required" and lacks_a_call):
        return "tool_choice"
    if options.get("parallel_tool_calls") is False and len(reply.calls) > 1:
        return "parallel_tool_calls"
    wants_json = options.get("response_format", {}).get("type") in ("json_object", "json_schema")
    is_prose = reply.content.strip()[:1].isalpha() and reply.content.strip() not in ("true", "false", "null")
    return "response_format" if wants_json and is_prose else ""


def _replies(client: ServerClient, tokens: int) -> list[Reply]:
    with internal_errors_as_refusals():
        replies = [client.reply(_REQUEST, tokens, streamed=False)]
    with contextlib.suppress(Refused):
        replies.append(client.reply(_REQUEST, tokens, streamed=True))
    return replies


def _judge(replies: list[Reply], said: Description) -> Finding:
    for reply, is_streamed in zip(replies, (False, True), strict=False):
        if not (_is_whole(reply) or _is_a_beginning(reply)):
            reason = f"{said.title} takes a response_format, and its answer does not keep to it"
            reason = "streamed text is not the text that a response_format allows" if is_streamed else reason
            allowed = json.dumps(_VALUE, ensure_ascii=False)
            where = f"The schema allows only {allowed}. It gave {quoted(reply.content[:_SHOWN])}."
            advice = (
                "Check whatever passes the request and the answer on, such as a proxy, and then the server's release."
            )
            return Finding(FORMAT.name, Verdict.MISMATCH, reason, where, kind=FaultKind.SERVER, advice=advice)
    if any(map(_is_whole, replies)):
        return passed(FORMAT.name, "it gives the one value that a schema allows")
    if any(reply.reasoning or _is_reasoning(reply) or not reply.content for reply in replies):
        why = "the model did not come to the value within its limit of tokens, so the schema may have been ignored"
        advice = f"Start the server with a budget for reasoning, or give --skip {FORMAT.name} if no client sends one."
        return not_examined(FORMAT.name, why, advice=advice, gap=FORMAT.name)
    return passed(FORMAT.name, "its answer keeps to a schema, as far as its limit of tokens")


def _is_whole(reply: Reply) -> bool:
    with contextlib.suppress(ValueError):
        return bool(json.loads(reply.content) == _VALUE)
    return False


def _is_a_beginning(reply: Reply) -> bool:
    """A model can spend its tokens on reasoning, or on white space."""
    begun = squeezed(reply.content).rstrip(UNREADABLE).removeprefix("```json")
    wholes = (squeezed(json.dumps(_VALUE, ensure_ascii=x)) + "```" for x in (False, True))
    return reply.finish == "length" and (
        _is_reasoning(reply) or "```json".startswith(begun) or any(x.startswith(begun) for x in wholes)
    )


def _is_reasoning(reply: Reply) -> bool:
    """Whether its content is reasoning that the server has not taken out."""
    return reply.content.lstrip()[:1] in ("<", "[") and "{" not in reply.content
