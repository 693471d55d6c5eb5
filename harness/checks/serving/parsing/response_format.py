"""Does a server keep to a `response_format`? The schema allows one value, whose characters span tokens."""

import contextlib
import json
from collections.abc import Iterator
from functools import partial

from harness.checks.serving.heard import refused
from harness.checks.serving.parsing.reading import squeezed
from harness.checks.serving.requests import passed
from harness.checks.serving.texts import texts_in
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import FaultKind, Finding, Link, Probe, SkipCause, Verdict, skipped
from harness.core.inputs import Conversation
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.instances.server.answers import UNREADABLE, Description, Reply
from harness.instances.server.client import ServerClient
from harness.instances.server.connection import InternalError, Refused
from harness.support.spelling import quoted

# Whole, and streamed. A server that refuses it does not offer it.
FORMAT = Probe[list[Reply]]("response-format", "response_format", required=False, is_a_feature=True)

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
    probes = (FORMAT,)
    link = Link.REQUEST
    needs = (ServerClient,)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        if texts_in(golden).chats:
            yield FORMAT, partial(_replies, instance[ServerClient])

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        said, replies = evidence.get(Description), evidence.answer(FORMAT) or []
        if said and texts_in(evidence.golden).chats:
            yield refused(evidence, FORMAT) or _judge(replies, said)


def _replies(client: ServerClient) -> list[Reply]:
    try:
        replies = [client.reply(_REQUEST, _TOKENS, streamed=False)]
    except InternalError as error:  # some servers refuse so
        raise Refused(500, f"it {error.reason}") from None
    with contextlib.suppress(Refused):
        replies.append(client.reply(_REQUEST, _TOKENS, streamed=True))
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
    if not any(map(_is_whole, replies)):
        return skipped(FORMAT.name, SkipCause.ENGINE, f"the model did not come to the value within {_TOKENS} tokens")
    return passed(FORMAT.name, "it gives the one value that a schema allows")


def _is_whole(reply: Reply) -> bool:
    with contextlib.suppress(ValueError):
        return bool(json.loads(reply.content) == _VALUE)
    return False


def _is_a_beginning(reply: Reply) -> bool:
    """A model can spend its tokens on reasoning, or on white space."""
    begun = squeezed(reply.content).rstrip(UNREADABLE).removeprefix("```json")
    wholes = (squeezed(json.dumps(_VALUE, ensure_ascii=x)) + "```" for x in (False, True))
    is_reasoning = reply.content.lstrip()[:1] in ("<", "[") and "{" not in reply.content
    return reply.finish == "length" and (
        is_reasoning or "```json".startswith(begun) or any(x.startswith(begun) for x in wholes)
    )
