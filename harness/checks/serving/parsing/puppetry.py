"""On a server that the harness started, a puppet says scripts, and each has to come back as the message that it was."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from harness.checks.serving.heard import TEMPLATE, TOKENS, refused
from harness.checks.serving.parsing.reading import other_calls, squeezed, unusable
from harness.checks.serving.parsing.style import STYLE, Script
from harness.checks.serving.requests import passed, request_fault
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import Finding, Link, Probe, SkipCause, Verdict, skipped
from harness.core.inputs import Conversation
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.instances.server.answers import Description, Reply
from harness.instances.server.client import ServerClient
from harness.instances.server.connection import InternalError, Refused, ServerFault
from harness.instances.server.dialect import Dialect
from harness.instances.server.puppet import Puppets
from harness.support.spelling import quoted

_SPARE = 16  # tokens, for a grammar that makes the puppet leave its script
_SHOWN = 60  # characters


@dataclass(frozen=True)
class Said:
    """Each is a reply, or else the server's error."""

    whole: Reply | str
    streamed: Reply | str
    in_parallel: Reply | str | None = None  # where the request allows several calls in so many words


PARSER = Probe[list[Said]]("parser", "its parser, on a puppet's scripts", required=False, is_a_feature=True)


class Puppetry(ModelCheck):
    probes = (PARSER,)
    link = Link.REQUEST
    needs = (ServerClient, Puppets)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        if (style := golden.part(STYLE)) and style.scripts:
            yield PARSER, partial(_played, instance, style.scripts)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        style, said = evidence.golden.part(STYLE), evidence.get(Description)
        if not (style and style.scripts and said):
            return
        if any(x.verdict.is_fault and x.probe in (TOKENS, TEMPLATE) for x in evidence.findings):
            yield skipped(PARSER.name, SkipCause.EARLIER_STEP, "the puppet would be given other tokens")
        else:
            yield refused(evidence, PARSER) or _judge(style.scripts, evidence.answer(PARSER) or [], said)


def has_tested(evidence: Evidence, part: str) -> bool:
    """Whether a puppet has said a script with `calls`, or with `reasoning`."""
    style = evidence.golden.part(STYLE)
    has_run = any(x.probe is PARSER and x.verdict is not Verdict.SKIP for x in evidence.findings)
    return bool(has_run and style and any(getattr(script, part) for script in style.scripts))


def _played(instance: Instance, scripts: Sequence[Script]) -> list[Said]:
    try:
        with instance[Puppets].start() as dialect:
            return [_said(instance, dialect, script) for script in scripts]
    except ServerFault as fault:
        raise Refused(500, f"the puppet's server {fault.reason}") from None


def _said(instance: Instance, dialect: Dialect, script: Script) -> Said:
    def reply(conversation: Conversation, *, streamed: bool) -> Reply | str:
        instance.context.progress()
        try:
            return dialect.reply(conversation, script.tokens + _SPARE, streamed=streamed)
        except (Refused, InternalError) as error:
            return str(error)

    asked = script.conversation
    allowing = replace(asked, options=asked.options | {"parallel_tool_calls": True})
    in_parallel = reply(allowing, streamed=False) if len(script.calls) > 1 else None
    return Said(reply(asked, streamed=False), reply(asked, streamed=True), in_parallel)


def _judge(scripts: Sequence[Script], answers: Sequence[Said], said: Description) -> Finding:
    pairs = list(zip(scripts, answers, strict=True))
    first, answer = pairs[0]
    if not (isinstance(answer.whole, Reply) and first.content in answer.whole.reasoning + answer.whole.content):
        return skipped(PARSER.name, SkipCause.ENGINE, "this server does not run the harness's scripted model")
    if all(isinstance(answer.whole, str) for script, answer in pairs if script.calls) and any(x.calls for x in scripts):
        return skipped(PARSER.name, SkipCause.ENGINE, "the server refuses every request for a tool call")
    if not (
        faults := [f"With {script.name}, {problem}." for script, answer in pairs if (problem := _fault(script, answer))]
    ):
        return passed(PARSER.name, f"{len(scripts)} scripted answers are parsed correctly, whole and streamed")
    reason = f"{said.title} garbles {len(faults)} of {len(scripts)} scripted answers"
    return request_fault(PARSER.name, reason, " ".join(faults), said)


def _fault(script: Script, said: Said) -> str:
    whole, streamed = _problem(script, said.whole), _problem(script, said.streamed)
    if whole and said.in_parallel and not _problem(script, said.in_parallel):
        return f"{whole}, unless the request sets parallel_tool_calls, which OpenAI's API has on by default"
    if whole and not streamed:
        return f"{whole}, unless it is streamed"
    return whole or (streamed and f"{streamed}, when it is streamed")


def _problem(script: Script, reply: Reply | str) -> str:
    if isinstance(reply, str):
        return f"it {reply.removeprefix('it ')}"
    if problem := other_calls(script.calls, reply.calls) or unusable(reply):
        return problem
    # Without a parser for reasoning, that stays in the content with its markers. Nothing is lost then.
    is_left_whole = squeezed(script.text).startswith(squeezed(reply.content)) and not reply.reasoning.strip()
    has_all = all(part in reply.content for part in (script.reasoning, script.content))
    if is_left_whole and has_all and not any(call.name in reply.content for call in script.calls):
        return ""
    for name in ("reasoning", "content"):
        if (got := getattr(reply, name).strip()) != (wanted := getattr(script, name)):
            return f"the {name} {quoted(wanted[:_SHOWN])} comes as {quoted(got[:_SHOWN])}"
    return ""
