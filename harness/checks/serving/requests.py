"""Does the model get the tokens that the reference's template and tokenizer give?"""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from harness.checks.serving.asking import Asker, until_refused
from harness.checks.serving.heard import NO_TEXTS, TEMPLATE, TOKENS, refused
from harness.checks.serving.texts import (
    LONGER_TOOLS,
    REQUEST_TEXTS,
    TOOL,
    Rendering,
    RequestTexts,
    Sample,
    chats_for,
    texts_in,
)
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import (
    RECORD_AGAIN,
    FaultKind,
    Finding,
    Link,
    Probe,
    SkipCause,
    Verdict,
    checked,
    not_examined,
    out_of_scope,
    skipped,
)
from harness.core.inputs import Conversation
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.instances.server.answers import ChatAnswer, Description, Rendered
from harness.instances.server.client import ServerClient
from harness.instances.server.connection import Refused, internal_errors_as_refusals
from harness.support.spelling import common_start, counted, quoted, some_of
from harness.tokenizer.dates import FIXED_DAY, written_on

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder

NO_COUNT = "the server does not count a prompt's tokens"
_SHOWN = 48  # characters
_OF_THE_DATE = -1  # stands for any id
OF_A_TEMPLATE = (400, 422)  # with these statuses a server refuses what it is sent. The others are a gateway's.

# The tokens of a prompt with a tool, and then with each of the longer ones that the reference writes.
TOOLS = Probe[list[int | None]]("tools", "a request's tools", is_a_feature=True)


class Requests(ModelCheck):
    probes = (TOKENS, TEMPLATE, TOOLS)
    link = Link.REQUEST
    needs = (ServerClient,)
    part, needs_its_part = REQUEST_TEXTS, False

    def record(self, reference: "Recorder") -> RequestTexts:
        from harness.checks.serving.recording import record_texts

        return record_texts(reference)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        asker = Asker(instance, golden)
        yield TOKENS, partial(_tokenized, asker)
        yield TEMPLATE, lambda: until_refused(_chats(asker))
        if asker.texts.writes_tools:
            yield TOOLS, partial(_with_tools, asker)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        golden, said, texts = evidence.golden, evidence.get(Description), texts_in(evidence.golden)
        assert said
        tokenized, chats = evidence.answer(TOKENS) or [], evidence.answer(TEMPLATE) or []
        yield (tokens := _unasked(evidence, TOKENS, texts.texts) or judge_tokens(tokenized, golden, said))
        yield _unasked(evidence, TEMPLATE, texts.chats) or judge_template(chats, golden, said, tokens)
        if texts.writes_tools:
            yield _judge_tools(evidence, chats, said)
        yield from (checked("the tokenizer", TOKENS.name), checked("the chat template", TEMPLATE.name))


def _tokenized(asker: Asker) -> list[list[int] | int]:
    """The first text goes the way of a real request, even where the server would show its ids."""
    tokenized: list[list[int] | int] = []
    for sample in asker.texts.texts:
        ids = asker.client.tokenize(sample.text) if tokenized else None
        if ids is None and (count := asker.client.complete(sample.text, 1).prompt_tokens) is None:
            raise Refused(200, NO_COUNT)
        tokenized.append(count or 0 if ids is None else ids)
    return tokenized


def _chats(asker: Asker) -> Iterator[ChatAnswer]:
    for chat in chats_for(asker.texts, asker.client.description):
        try:
            answer = asker.client.chat(chat.messages, len(asker.golden[chat.entry].target) if chat.entry else 1)
            yield ChatAnswer(asker.client.render(Conversation(chat.messages)), answer, asked_at=time.time())
        except Refused as refusal:
            if refusal.status not in OF_A_TEMPLATE:
                raise
            yield ChatAnswer(Rendered(), None, str(refusal))


def _with_tools(asker: Asker) -> list[int | None]:
    lists = [[TOOL], *(LONGER_TOOLS[part] for part in asker.texts.writes_of_tools)]
    requests = [Conversation(asker.texts.chats[0].messages, {"tools": tools}) for tools in lists]
    with internal_errors_as_refusals():
        return [asker.client.reply(request, 1, streamed=False).prompt_tokens for request in requests]


def _judge_tools(evidence: Evidence, chats: Sequence[ChatAnswer], said: Description) -> Finding:
    """A server that refuses tools does not offer them. One that takes them has to give them to the model."""
    if refusal := evidence.run(TOOLS).skipped:
        return out_of_scope(TOOLS.name, refusal)
    with_one, *longer = evidence.answer(TOOLS) or [None]
    counts = with_one, chats[0].answer.prompt_tokens if chats and chats[0].answer else None
    if counts[0] is None or counts[1] is None:
        return skipped(TOOLS.name, SkipCause.ENGINE, NO_COUNT)
    if counts[0] > counts[1]:
        parts = zip(texts_in(evidence.golden).writes_of_tools, longer, strict=True)
        if not (lost := [part for part, count in parts if count is not None and count <= counts[0]]):
            return passed(TOOLS.name, "a request's tools reach the model")
        reason = f"{said.title} gives a request's tools to the model without {some_of(lost, most=4)}"
        return request_fault(TOOLS.name, reason, "Making those longer adds no token to the prompt.", said, "template")
    reason = f"{said.title} takes a request's tools, and does not give them to the model"
    where = f"A conversation has {counts[0]} tokens with a tool, and {counts[1]} without."
    return request_fault(TOOLS.name, reason, where, said, "template")


def _unasked(evidence: Evidence, probe: Probe[Any], samples: Sequence[object]) -> Finding | None:
    if REQUEST_TEXTS.name in evidence.missing:
        return not_examined(probe.name, NO_TEXTS, advice=RECORD_AGAIN)
    if not samples:
        why = "a seeded model knows no words" if evidence.golden.is_seeded else "the reference has no chat template"
        return skipped(probe.name, SkipCause.NOT_APPLICABLE, why)
    return refused(evidence, probe)


def request_fault(probe: str, reason: str, where: str, said: Description, advice: str = "") -> Finding:
    how = said.advice.get(advice or probe, "")
    return Finding(probe, Verdict.MISMATCH, reason, where, kind=FaultKind.SERVER, advice=how)


def passed(probe: str, reason: str) -> Finding:
    return Finding(probe, Verdict.PASS, reason)


def judge_tokens(tokenized: Sequence[list[int] | int], golden: Golden, said: Description) -> Finding:
    known = texts_in(golden)
    wrong = [(x, y) for x, y in zip(known.texts, tokenized, strict=True) if not _is_one_of(y, x)]
    if not wrong:
        how = "ids" if isinstance(tokenized[-1], list) else "number of tokens"
        return passed("tokens", f"{len(known.texts)} awkward texts get the reference's {how}")
    start = golden.facts.special_ids.get("bos")
    for change, problem in ((1, "puts a BOS token before"), (-1, "leaves out the BOS token of")):
        if len(wrong) == len(known.texts) and all(_is_one_of(x, _with_start(s, start, change)) for s, x in wrong):
            reason = f"{said.title} {problem} every text, and the reference's tokenizer does not"
            if not isinstance(tokenized[-1], list):  # a count cannot tell which token it is
                reason = (
                    f"{said.title} gives every text one token {'more' if change > 0 else 'less'} than the reference"
                )
                return request_fault("tokens", reason, "", said, "start")
            if change == 1 and known.adds_start:
                reason = f"{said.title} doubles the BOS token of every text"
            return request_fault("tokens", reason, f"The token is {quoted(known.start_token)}.", said, "start")
    sample, got = min(wrong, key=lambda pair: (isinstance(pair[1], int), len(pair[0].text)))
    where = f"{quoted(sample.text)} is {counted(len(sample.ids[-1]), 'token')}, and {got} here."
    if isinstance(got, list):
        at = common_start(sample.ids[-1], got)
        wanted, found = (", ".join(quoted(known.piece(x)) for x in ids[at : at + 4]) for ids in (sample.ids[-1], got))
        where = f"In {quoted(sample.text)}: the tokens [{wanted}] expected, [{found}] here."
    reason = f"{said.title} has another tokenizer: it cuts {len(wrong)} of {len(known.texts)} texts into other tokens"
    return request_fault("tokens", reason, where, said, "tokenizer")


def judge_template(chats: Sequence[ChatAnswer], golden: Golden, said: Description, tokens: Finding) -> Finding:
    known = texts_in(golden)
    pairs = list(zip(chats_for(known, said), chats, strict=True))
    # A hosted API may limit the number of messages. Only the long conversation has no entry.
    too_long = [got.refusal for chat, got in pairs if not (chat.entry or got.answer)]
    for chat, got in pairs:
        if (
            (chat.entry or got.answer)
            and not lacks_the_day(chat, got)
            and (fault := chat_fault(chat, got, golden, said, tokens))
        ):
            return fault
    if any(lacks_the_day(*pair) for pair in pairs):
        return not_examined(
            "template",
            "it writes today's date, and the golden has only the text of the day it was recorded",
            advice=RECORD_AGAIN,
        )
    if too_long:
        why, advice = f"a long conversation is refused: {too_long[0]}", "Ask the server behind the gateway."
        return not_examined("template", why, advice=advice, gap="long-conversations")
    if chats[0].rendered.text is not None:
        return passed("template", f"{counted(len(chats), 'conversation')} written as by the reference")
    if any(chat.answer and chat.answer.prompt_tokens is not None for chat in chats):
        return passed("template", f"{counted(len(chats), 'conversation')} with the reference's number of tokens")
    return skipped("template", SkipCause.ENGINE, "the server neither shows a prompt nor counts its tokens")


def chat_fault(chat: Rendering, got: ChatAnswer, golden: Golden, said: Description, tokens: Finding) -> Finding | None:
    if not got.answer:
        return request_fault("template", f"{said.title} refuses a conversation: {got.refusal}", "", said)
    start, ids, count = texts_in(golden).start_token, got.rendered.ids, got.answer.prompt_tokens
    # A server may leave the BOS token to its tokenizer, so only the ids or their count can tell of that one.
    text = got.rendered.text and _without(got.rendered.text, start)
    today, has_right_text = _as_written_then(chat, got, text, start)
    counts, wanted = f"{count} tokens for the reference's {len(today.ids[0])}", _without(today.text, start)
    has_right_count = count is None or count in map(len, today.ids)
    has_right_ids = ids is not None and _is_one_of(ids, today) and (has_right_text or not chat.dated)
    if has_right_ids and has_right_count:
        return None
    if text is not None and not has_right_ids and not has_right_text:
        at = max(0, common_start(wanted, text) - _SHOWN // 4)
        where = f"{quoted(wanted[at:][:_SHOWN])} expected, {quoted(text[at:][:_SHOWN])} here."
        reason = f"{said.title} has another chat template" + ("" if has_right_count else f", which gives {counts}")
        if _lacks_default_system_prompt(chat, text, wanted):
            reason += ": it drops the default system prompt"
        return request_fault("template", reason, where, said)
    if ids is None and has_right_count:
        return None
    bos = golden.facts.special_ids.get("bos")
    for change, problem in ((1, "doubles the BOS token of"), (-1, "leaves out the BOS token of")):
        if ids is not None and _is_one_of(ids, _with_start(today, bos, change)):
            problem = problem if today.ids[0][0] == bos else "puts a BOS token before"
            reason = f"{said.title} {problem} a conversation"
            return request_fault("template", reason, f"The token is {quoted(start)}.", said, "start")
    if text is not None and tokens.verdict.is_fault:
        return None  # its text is right, and the tokenizer's fault is told already
    if ids is None and count and abs(count - len(today.ids[0])) == 1:
        return request_fault("template", f"{said.title} gives a conversation {counts}", "", said)
    cause = "has another chat template or tokenizer" if text is None else "cuts the right text into other tokens"
    reason = f"{said.title} {cause}" + ("" if has_right_count else f": a conversation has {counts}")
    return request_fault("template", reason, "", said, "template" if text is None else "tokenizer")


def _lacks_default_system_prompt(chat: Rendering, text: str, wanted: str) -> bool:
    return chat.messages[0]["role"] != "system" and wanted.endswith(text)


def _without(text: str, start: str) -> str:
    while start and text.startswith(start):
        text = text.removeprefix(start)
    return text


def _as_written_then(chat: Rendering, got: ChatAnswer, text: str | None, start: str) -> tuple[Sample, bool]:
    """The reference's rendering on the server's day, and whether `text` is that. The date's own ids are unknown."""
    is_as_recorded = text == _without(chat.today.text, start)
    has_its_default = chat.dated and is_as_recorded and chat.today.text != written_on(FIXED_DAY, chat.dated.marked)
    if has_its_default or not (chat.dated and chat.another_day):
        return chat.today, is_as_recorded
    dated, days = replace(chat.dated, marked=_without(chat.dated.marked, start)), days_of(got)
    shown = [day for day in days if text is not None and dated.is_text_of(day, text)]
    ids = []
    for own, other in zip(chat.today.ids, itertools.cycle(chat.another_day.ids)):
        before = common_start(own, other)
        after = common_start(own[before:][::-1], other[before:][::-1])
        for extra in dict.fromkeys(dated.extra_tokens_on(day) or 0 for day in shown or days):
            ids.append([*own[:before], *[_OF_THE_DATE] * (len(own) - before - after + extra), *own[len(own) - after :]])
    return Sample(written_on((shown or days)[0], dated.marked), ids), bool(shown)


def days_of(got: ChatAnswer) -> list[date]:
    """The dates that it was somewhere on earth when the server answered, by our clock and by its own."""
    created = got.answer and got.answer.created
    moments = [got.asked_at, *([created] if created and 0 < created < 2 * got.asked_at else [])]
    days = (datetime.fromtimestamp(x + 3600 * hours, UTC).date() for x in moments for hours in (0, -12, 14))
    return list(dict.fromkeys(days))


def lacks_the_day(chat: Rendering, got: ChatAnswer) -> bool:
    """Whether the template writes the date, and the golden cannot tell what it wrote when the server answered."""
    return bool(chat.another_day) and (not chat.dated or chat.dated.extra_tokens_on(days_of(got)[0]) is None)


def _is_one_of(got: Sequence[int] | int, sample: Sample) -> bool:
    if isinstance(got, int):
        return got in map(len, sample.ids)
    alike = (ids for ids in sample.ids if len(ids) == len(got))
    return any(all(due in (own, _OF_THE_DATE) for own, due in zip(got, ids, strict=True)) for ids in alike)


def _with_start(sample: Sample, start: int | None, change: int) -> Sample:
    """The sample with one BOS token more, or one less."""
    if change > 0:
        return Sample(sample.text, [[start, *ids] for ids in sample.ids if start is not None])
    return Sample(sample.text, [ids[1:] for ids in sample.ids if ids[0] == start])
