"""Do conversations with tools, their results, reasoning, documents and switches reach the model as they should?"""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from harness.checks.serving.asking import until_refused
from harness.checks.serving.heard import TEMPLATE, TOKENS, refused
from harness.checks.serving.requests import NO_COUNT, OF_A_TEMPLATE, TOOLS, chat_fault, lacks_the_day, passed
from harness.checks.serving.texts import TOOL, Rendering, asked_for_numbers, has_words
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import RECORD_AGAIN, Finding, Link, Probe, SkipCause, not_examined, out_of_scope, skipped
from harness.core.inputs import Conversation, Message, Prompt
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.golden.parts import Part
from harness.instances.server.answers import Answer, Call, ChatAnswer, Description, Rendered, Reply
from harness.instances.server.client import ServerClient
from harness.instances.server.connection import BrokenCharacter, InternalError, Refused
from harness.support.spelling import counted

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder

CONVERSATIONS = Probe[list[ChatAnswer | None]]("conversations", is_a_feature=True)  # None for one that is too long

_OWN_OPTIONS = "chat_template_kwargs"
_FOR_OWN_REQUESTS = (
    "The server changes this request on its way to the template. Write the part that differs in another way, or try "
    "another release."
)
_MOST_OWN, _MOST_SWITCHES, _TURNS = 32, 4, 10
_SYSTEM, _USER = {"role": "system", "content": "Answer briefly."}, {"role": "user", "content": "Which is the capital?"}
_ANSWER = {"role": "assistant", "content": "It is Bern."}
_AGAIN = {"role": "user", "content": "And of Peru?"}
_THOUGHT = {"reasoning_content": "The atlas will know."}
_PLACE = {"type": "string", "description": 'Such as "Köln" <or> 北京.', "enum": ["Köln", "北京"]}
_NESTED = {"place": _PLACE, "days": {"type": "array", "description": "Ahead.", "items": {"type": "integer"}}}
_WEATHER = {"name": "weather", "description": "It's mild & dry."}
_WEATHER_PARAMETERS = {"parameters": {"type": "object", "properties": _NESTED, "required": ["place"]}}
_TOOLS = {"tools": [TOOL, {"type": "function", "function": _WEATHER | _WEATHER_PARAMETERS}]}
_CALLS = [Call("look_up_capital", '{"country": "Peru"}'), Call("weather", '{"place": "Köln", "days": [1, 2]}')]
_DOCUMENTS = [
    {"title": "Größe", "text": "Bern has 140,000 people."},
    {"title": "Peru", "text": "Lima lies by the sea."},
]


@dataclass(frozen=True)
class Request:
    name: str  # as it stands in a sentence
    options: str  # as JSON, which keeps the order of its keys
    messages: str
    right: list[Rendering]  # a server may continue an assistant's turn, and show only the tools that may be called
    without_own_options: Rendering | None = None  # for a built-in one that has some

    @property
    def is_users(self) -> bool:
        return self.name.startswith("prompt")

    @property
    def conversation(self) -> Conversation:
        return Conversation(json.loads(self.messages), json.loads(self.options))


REQUESTS = Part[list[Request]](
    "conversations", list[Request], wanted_by=ServerClient, applies=has_words, takes_weights=False, is_costly=True
)


class Conversations(ModelCheck):
    probes = (CONVERSATIONS,)
    link = Link.REQUEST
    needs = (ServerClient,)
    part = REQUESTS

    def record(self, reference: "Recorder") -> list[Request]:
        from harness.checks.serving.spelling import Speller

        speller, requests = Speller(reference.path, tokenizer := reference.recording.tokenizer), []
        built_in = list(_built_in(tokenizer)) if tokenizer.chat_template else []
        for name, asked in [*built_in, *_own(reference.inputs.prompts)[:_MOST_OWN]]:
            right = [x for x in (speller.rendering("", each) for each in _as_servers_may_take_it(asked)) if x]
            is_optional = (name, asked) in built_in and asked.options.keys() & {_OWN_OPTIONS, "reasoning_effort"}
            bare = speller.rendering("", Conversation(asked.messages)) if is_optional else None
            requests += [Request(name, json.dumps(asked.options), json.dumps(asked.messages), right, bare)] * bool(
                right
            )
        return requests

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        if requests := golden.part(REQUESTS):
            yield CONVERSATIONS, lambda: until_refused(_answer(instance[ServerClient], x) for x in requests)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        if not (requests := evidence.golden.part(REQUESTS)):
            return
        if more := _own(evidence.inputs.prompts)[_MOST_OWN:]:
            yield out_of_scope(
                f"the server's rendering of {counted(len(more), 'more request')}", "to keep the load low"
            )
        if any(x.verdict.is_fault and x.probe in (TOKENS, TEMPLATE, TOOLS) for x in evidence.findings):
            yield skipped(CONVERSATIONS.name, SkipCause.EARLIER_STEP, "simpler requests have to pass first")
        elif refusal := refused(evidence, CONVERSATIONS):
            yield refusal
        else:
            yield from _findings(list(zip(requests, evidence.answer(CONVERSATIONS) or (), strict=True)), evidence)


def _own(prompts: Sequence[Prompt]) -> list[tuple[str, Conversation]]:
    """The user's conversations that the `template` probe has not sent, those with more than plain turns first."""
    own, sent = [(f"prompt {n}", x) for n, x in enumerate(prompts, 1)], asked_for_numbers(prompts)
    rest = [(name, x) for name, x in own if isinstance(x, Conversation) and name not in sent]
    return sorted(rest, key=lambda pair: pair[1].is_plain)


def _built_in(tokenizer: Any) -> Iterator[tuple[str, Conversation]]:
    """Each is left out where the template does not write what sets it apart."""
    from harness.tokenizer.conversations import written
    from harness.tokenizer.templates import names_in

    def writes(text: str, messages: list[Message], options: dict[str, Any]) -> Iterator[Conversation]:
        if text in (written(tokenizer, conversation := Conversation(messages, options)) or ""):
            yield conversation

    def exchange(calls: list[Call], **more: str) -> list[Message]:
        message: Message = Reply(calls=calls).message | more
        results = [{"role": "tool", "tool_call_id": x["id"], "content": "Lima, 19 °C"} for x in message["tool_calls"]]
        return [message, *results]

    start = [_SYSTEM] if written(tokenizer, Conversation([_SYSTEM, _USER])) else []
    talk = [x | {"content": f"{x['content']} ({n})"} for n in range(_TURNS) for x in (_USER, _ANSWER)]
    thought = _THOUGHT["reasoning_content"]
    features = {
        "a long conversation with a system prompt": writes(_SYSTEM["content"], [_SYSTEM, *talk, _AGAIN], {}),
        "a content in parts": writes("Peru", [_AGAIN | {"content": [{"type": "text", "text": _AGAIN["content"]}]}], {}),
        "tool definitions": writes("weather", [_USER], _TOOLS),
        "a tool call and its result": writes("Peru", [_USER, *exchange(_CALLS[:1])], _TOOLS),
        "two tool calls in a long conversation": writes("Peru", [*start, *talk, _USER, *exchange(_CALLS)], _TOOLS),
        "reasoning in an earlier turn": writes(thought, [_USER, _ANSWER | _THOUGHT, _AGAIN], {}),
        "reasoning before a tool call": writes(thought, [_USER, *exchange(_CALLS[:1], **_THOUGHT)], _TOOLS),
        "documents": writes("140,000", [_USER], {_OWN_OPTIONS: {"documents": _DOCUMENTS}}),
    }
    yield from ((name, conversation) for name, own in features.items() for conversation in own)

    plain, switches = written(tokenizer, Conversation([_USER])), []
    for name in names_in(tokenizer.get_chat_template()):
        both = {value: Conversation([_USER], {_OWN_OPTIONS: {name: value}}) for value in (True, False)}
        texts = {value: written(tokenizer, each) for value, each in both.items()}
        changing = [value for value in both if texts[value] != plain]
        is_printed = "True" in (texts[True] or "") and "True" not in (plain or "")  # so it is a text, and no switch
        if None not in texts.values() and len(changing) == 1 and not is_printed:
            switches.append((f"the switch {name}={json.dumps(changing[0])}", both[changing[0]]))
    if written(tokenizer, effort := Conversation([_USER], {"reasoning_effort": "low"})) not in (None, plain):
        switches.insert(0, ("a reasoning effort", effort))
    yield from switches[:_MOST_SWITCHES]


def _as_servers_may_take_it(asked: Conversation) -> Iterator[Conversation]:
    yield asked
    if asked.messages[-1]["role"] == "assistant":
        continued = {"continue_final_message": True, "add_generation_prompt": False}
        yield replace(asked, options=asked.options | {_OWN_OPTIONS: asked.options.get(_OWN_OPTIONS, {}) | continued})
    if any(x["role"] == "developer" for x in asked.messages):  # OpenAI's newer name for it
        yield replace(
            asked, messages=[x | {"role": "system"} if x["role"] == "developer" else x for x in asked.messages]
        )
    choice, tools = asked.options.get("tool_choice"), asked.options.get("tools", [])
    if choice == "none":
        yield replace(asked, options={key: value for key, value in asked.options.items() if key != "tools"})
    elif isinstance(choice, dict):
        named = [x for x in tools if x["function"]["name"] == choice.get("function", {}).get("name")]
        yield replace(asked, options=asked.options | {"tools": named})


def _answer(client: ServerClient, request: Request) -> ChatAnswer | None:
    context, conversation = client.description.context, request.conversation
    if context and len(request.right[0].today.ids[0]) >= context - 1:
        return None
    try:
        count = client.reply(conversation, 1, streamed=False).prompt_tokens
    except BrokenCharacter:
        count = None
    except (Refused, InternalError) as refusal:  # where a template raises, some servers answer 500
        if isinstance(refusal, Refused) and refusal.status not in OF_A_TEMPLATE:
            raise
        return ChatAnswer(Rendered(), None, str(refusal))
    answer = Answer(text=None, steps=[], asked=1, generated=None, prompt_tokens=count, stopped=False)
    return ChatAnswer(client.render(conversation), answer, asked_at=time.time())


def _findings(pairs: Sequence[tuple[Request, ChatAnswer | None]], evidence: Evidence) -> Iterator[Finding]:
    said, name, faults, right = evidence.get(Description), CONVERSATIONS.name, [], 0
    assert said

    def fault_of(chat: Rendering, got: ChatAnswer) -> Finding | None:
        return chat_fault(chat, got, evidence.golden, said, passed(TOKENS.name, ""))

    for request, got in pairs:
        bare = None if said.takes_template_options else request.without_own_options
        if not got:
            yield out_of_scope(request.name, f"the server's context is {said.context:,}")
        elif bare and not (got.answer and fault_of(bare, got)) and fault_of(request.right[0], got):
            yield out_of_scope(request.name, f"{said.title} takes no options for the template")
        elif not got.answer:
            advice = "Set the server up for such requests. Accept this if your clients send none."
            yield not_examined(request.name, f"it is refused: {got.refusal}", advice=advice, gap=name)
        elif lacks_the_day(request.right[0], got):
            yield not_examined(
                request.name,
                "it has today's date, and the golden has only the text of the day it was recorded",
                advice=RECORD_AGAIN,
                gap=name,
            )
        elif got.answer.prompt_tokens is None and got.rendered.text is None:
            yield not_examined(request.name, NO_COUNT, advice="Ask the server behind the gateway.", gap=name)
        elif all(own := [fault_of(each, got) for each in request.right]):
            faults.append((request.name, own[0]))
        else:
            right += 1
    if faults and (first := faults[0][1]):
        others = f" Also wrong: {'; '.join(each for each, _ in faults[1:])}." if faults[1:] else ""
        first = replace(first, advice=_FOR_OWN_REQUESTS) if faults[0][0].startswith("prompt") else first
        yield replace(
            first,
            subject=name,
            reason=f"with {faults[0][0]}, {first.reason}",
            where=first.where + others,
        )
    elif right:
        yield passed(name, f"{counted(right, 'request')} with more than plain turns reached the model rightly")
