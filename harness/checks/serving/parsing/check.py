"""Has the model itself call tools and reason, and holds what the client gets to what it generated."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.checks.serving.conversations import REQUESTS
from harness.checks.serving.parsing.puppetry import has_tested
from harness.checks.serving.parsing.reading import count_calls, misparsed, unusable
from harness.checks.serving.parsing.style import STYLE, TOKENS_TO_REASON, Style, tool
from harness.checks.serving.requests import passed, request_fault
from harness.checks.serving.texts import texts_in
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import Finding, Link, Probe, SkipCause, Verdict, not_examined, note, out_of_scope, skipped
from harness.core.inputs import Conversation
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.instances.server.answers import Description, Reply
from harness.instances.server.client import ServerClient
from harness.instances.server.connection import BrokenCharacter, Refused, internal_errors_as_refusals
from harness.support.spelling import counted, quoted

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder

_TOOLS = [
    tool("get_weather", "Gives the weather in a city.", ["city"], city="string", days="integer"),
    tool("save_note", "Saves a note with an amount.", ["text", "amount"], text="string", amount="number"),
]
_TO_CALL = (
    "What is the weather in Zürich for the next 3 days?",
    "Get the weather in Oslo, and get the weather in Lima. Call the tool once for each city.",
    'Save a note with the text «if a < b: say("雪")» and the amount -0.25.',
)
_TO_REASON = "What is 17 + 25? Answer with the number."
_TOKENS = 128
_MOST_OWN = 4
_NO_PUPPET = "the `parser` probe tries hard ones, on a server that the harness starts"
_TRIES = 3  # two runs need not agree, so only a difference that keeps coming back is the server's
_SHOWN = 160  # characters


@dataclass(frozen=True)
class Try:
    generated: str | None  # none where the server does not show it
    whole: Reply
    streamed: Reply | None
    is_listed: bool  # the text is that of the very request which gave `whole`, and not of another like it


@dataclass(frozen=True)
class Asked:
    conversation: Conversation
    tries: list[Try]


TOOL_CALLS = Probe[list[Asked]]("tool-calls", "tool calls", is_a_feature=True)
REASONING = Probe[list[Asked]]("reasoning", is_a_feature=True)


class Parsing(ModelCheck):
    probes = (TOOL_CALLS, REASONING)
    link = Link.REQUEST
    needs = (ServerClient,)
    part = STYLE

    def record(self, reference: "Recorder") -> Style:
        from harness.checks.serving.parsing.recording import style_of
        from harness.checks.serving.spelling import Speller

        return style_of(Speller(reference.path, reference.recording.tokenizer), reference.golden.facts.end_ids)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        client, style = instance[ServerClient], golden.part(STYLE) or Style()
        requests = built_in_requests() + _own_requests(golden)[:_MOST_OWN]
        if style.takes_tools:
            yield TOOL_CALLS, lambda: [_asked(client, request, style, golden) for request in requests]
        if style.after_reasoning:
            yield REASONING, lambda: [_asked(client, request_to_reason(), style, golden)]

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        style = evidence.golden.part(STYLE) or Style()
        if style.takes_tools:
            yield (finding := _judge(TOOL_CALLS, "calls", evidence, style))
            if finding.verdict is Verdict.PASS and not has_tested(evidence, "calls"):
                yield out_of_scope("tool calls that this model did not make", _NO_PUPPET)
            yield from _of_own_requests(evidence)
        if style.after_reasoning:
            yield _judge(REASONING, "reasoning", evidence, style)


def built_in_requests() -> list[Conversation]:
    return [Conversation([{"role": "user", "content": text}], {"tools": _TOOLS}) for text in _TO_CALL]


def request_to_reason() -> Conversation:
    return Conversation([{"role": "user", "content": _TO_REASON}])


def _own_requests(golden: Golden) -> list[Conversation]:
    return [x.conversation for x in golden.part(REQUESTS) or () if x.is_users and _is_free_to_call(x.conversation)]


def _of_own_requests(evidence: Evidence) -> Iterator[Finding]:
    """A pass on the built-in requests would not tell the user whether their own tools were called at all."""
    if not (asked := (evidence.answer(TOOL_CALLS) or [])[len(_TO_CALL) :]):
        return
    replies = [each.tries[0].whole for each in asked if each.tries]
    if called := sum(bool(reply.calls) for reply in replies):
        count = len(_own_requests(evidence.golden))
        given = counted(count, "request")
        tried = f" Only the first {len(asked)} were tried for calls." if count > len(asked) else ""
        yield note(f"Your own tools were tested: you gave {given} with tools, and {called} led to a call.{tried}")
    elif replies:
        instead = f"answered the first with {quoted(replies[0].content[:_SHOWN])}"
        yield out_of_scope("calls of your own tools", f"the model made none for your requests, and {instead}")


def _is_free_to_call(conversation: Conversation) -> bool:
    """A forced call or format does not go through the parser that clients rely on."""
    options = conversation.options
    return "tools" in options and options.get("tool_choice", "auto") == "auto" and "response_format" not in options


def _asked(client: ServerClient, conversation: Conversation, style: Style, golden: Golden) -> Asked:
    tokens, tries = TOKENS_TO_REASON if style.after_reasoning else _TOKENS, list[Try]()
    # A server also fails so on a call that the model has malformed.
    with internal_errors_as_refusals(), contextlib.suppress(BrokenCharacter):
        while len(tries) < _TRIES and (not tries or any(_problems(Asked(conversation, tries), style))):
            try:
                whole = client.reply(conversation, tokens, streamed=False, listed=True)
            except Refused:  # some list no tokens beside tools
                whole = client.reply(conversation, tokens, streamed=False)
            streamed = None
            with contextlib.suppress(Refused):
                streamed = client.reply(conversation, tokens, streamed=True)
            listed = _listed_text(whole, style)
            generated = listed or _completed_text(client, conversation, tokens, golden)
            if listed and whole.calls and whole.has_a_forced_end:
                generated = _with_its_other_calls(client, conversation, listed, tokens, golden, style)
            tries.append(Try(generated, whole, streamed, bool(listed)))
            if _sure_problem(Asked(conversation, tries), style):
                break
    return Asked(conversation, tries)


def _with_its_other_calls(
    client: ServerClient, asked: Conversation, listed: str, tokens: int, golden: Golden, style: Style
) -> str:
    """A server's grammar may end the answer after one call, where the model would make more."""
    free, tools = _completed_text(client, asked, tokens, golden) or "", asked.options.get("tools", [])
    has_more = count_calls(free, tools, style) > count_calls(listed, tools, style)
    return free if has_more and asked.options.get("parallel_tool_calls", True) else listed


def _listed_text(reply: Reply, style: Style) -> str | None:
    """A server may list no EOS token, and only the last of a character's tokens."""
    text = "".join(piece or style.special.get(-1 if token is None else token, "") for token, piece in reply.listed)
    unlisted = 1 + len(text.encode()) - len(text)
    return text if reply.generated and len(reply.listed) + unlisted >= reply.generated else None


def _completed_text(client: ServerClient, asked: Conversation, tokens: int, golden: Golden) -> str | None:
    """What the model gives for the same prompt where no parser reads it."""
    rendered, texts = client.render(asked), texts_in(golden)
    if rendered.text is None or not client.dialect.completes:
        return None
    text = rendered.text.removeprefix(texts.start_token if texts.adds_start else "")
    return client.complete(rendered.ids if rendered.ids and client.dialect.takes_ids else text, tokens).text


def _problems(asked: Asked, style: Style) -> tuple[str, str]:
    """What is wrong with each whole reply, and with each streamed one. One that is right clears the others."""
    tools, texts = asked.conversation.options.get("tools", []), [x.generated for x in asked.tries if x.generated]

    def problem(replies: Sequence[Reply]) -> str:
        found = [misparsed(text, reply, tools, style) or unusable(reply) for reply in replies for text in texts]
        return found[0] if found and all(found) else ""

    return problem([x.whole for x in asked.tries]), problem([x.streamed for x in asked.tries if x.streamed])


def _sure_problem(asked: Asked, style: Style) -> tuple[str, str] | None:
    """A problem that no difference between two runs explains, with the text that the model generated."""
    tools, texts = asked.conversation.options.get("tools", []), {x.generated for x in asked.tries}
    for one in (x for x in asked.tries if x.is_listed and x.generated):
        if problem := misparsed(one.generated or "", one.whole, tools, style) or unusable(one.whole):
            return problem, one.generated or ""
    for reply in (x.streamed for x in asked.tries if x.streamed and not x.streamed.is_split):
        if problem := misparsed(reply.content, reply, tools, style):  # a call that has stayed in the content
            return f"when streamed, {problem}", reply.content
    whole, streamed = _problems(asked, style)
    if (whole or streamed) and len(asked.tries) == _TRIES and len(texts) == 1:
        return whole or f"when streamed, {streamed}", texts.pop() or ""
    return None


def _judge(probe: Probe[list[Asked]], part: str, evidence: Evidence, style: Style) -> Finding:
    said, asked = evidence.get(Description), evidence.answer(probe) or []
    assert said
    why = evidence.run(probe).skipped or "the server does not show what the model generated"
    for problem, text in filter(None, (_sure_problem(each, style) for each in asked)):
        reason = f"{said.title} does not pass on what the model generated: {problem}"
        return request_fault(probe.name, reason, f"The model generated {quoted(text[:_SHOWN])}.", said, "parser")
    is_unsure = True
    if asked and not all(each.tries for each in asked):
        why = "the server fails on an answer with a broken character"
    elif any(one.streamed is None for each in asked for one in each.tries) and probe is TOOL_CALLS:
        why = "the server does not stream its answer to a request with tools"
    elif any(any(_problems(each, style)) for each in asked):
        why = "an answer was not what the model gave to the same request, and that differs from one request to the next"
    elif any(one.generated for each in asked for one in each.tries):
        why, is_unsure = "the model called no tool", False
    tested = [
        one
        for each in asked
        for one in each.tries[:1]
        if one.generated and not is_unsure
        if probe is REASONING or (one.whole.calls and one.whole.finish != "length")
    ]
    if tested:
        return passed(probe.name, f"{counted(len(tested), 'answer')} reached the client as the model generated them")
    if has_tested(evidence, part):
        return skipped(probe.name, SkipCause.NOT_APPLICABLE, f"{why}, and the parser was tested on scripted answers")
    advice = (
        "Add a prompt with `tools` that makes the model call one. Or let the harness start the server: it then tests "
        "the parser on scripted answers. Accept this gap if your clients do not use the feature."
    )
    return not_examined(probe.name, why, advice=advice)
