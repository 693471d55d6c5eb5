"""Does the model get the tokens that the reference's template and tokenizer give?"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from harness.checks.serving.asking import Asker, until_refused
from harness.checks.serving.heard import NO_TEXTS, TEMPLATE, TOKENS, refused
from harness.checks.serving.texts import REQUEST_TEXTS, Rendering, RequestTexts, Sample, chats_for, texts_in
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
    skipped,
)
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.instances.server.answers import ChatAnswer, Description, Rendered
from harness.instances.server.client import ServerClient
from harness.instances.server.connection import Refused
from harness.support.spelling import common_start, counted, quoted

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder

S = TypeVar("S", str, list[int])

NO_COUNT = "the server does not count a prompt's tokens"
_SHOWN = 48  # characters
_DATE_TOKENS = 6  # by which one date may be longer than another


class Requests(ModelCheck):
    probes = (TOKENS, TEMPLATE)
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

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        golden, said, texts = evidence.golden, evidence.get(Description), texts_in(evidence.golden)
        assert said
        tokenized, chats = evidence.answer(TOKENS) or [], evidence.answer(TEMPLATE) or []
        yield (tokens := _unasked(evidence, TOKENS, texts.texts) or judge_tokens(tokenized, golden, said))
        yield _unasked(evidence, TEMPLATE, texts.chats) or judge_template(chats, golden, said, tokens)
        yield from (checked("the tokenizer", TOKENS.name), checked("the chat template", TEMPLATE.name))


def _tokenized(asker: Asker) -> list[list[int] | int]:
    """The first text goes the way of a real request, even where the server would show its ids."""
    tokenized: list[list[int] | int] = []
    for sample in asker.texts.texts:
        ids = asker.dialect.tokenize(sample.text) if tokenized else None
        if ids is None and (count := asker.client.complete(sample.text, 1).prompt_tokens) is None:
            raise Refused(200, NO_COUNT)
        tokenized.append(count or 0 if ids is None else ids)
    return tokenized


def _chats(asker: Asker) -> Iterator[ChatAnswer]:
    for chat in chats_for(asker.texts, asker.client.description):
        try:
            answer = asker.client.chat(chat.messages, len(asker.golden[chat.entry].target) if chat.entry else 1)
            yield ChatAnswer(asker.dialect.render(chat.messages), answer)
        except Refused as refusal:
            if refusal.status in (404, 405, 501):
                raise
            yield ChatAnswer(Rendered(), None, str(refusal))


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
    for chat, got in zip(chats_for(known, said), chats, strict=True):
        if fault := _chat_fault(chat, got, golden, said, tokens):
            return fault
    if chats[0].rendered.text is not None:
        return passed("template", f"{counted(len(chats), 'conversation')} written as by the reference")
    if any(chat.answer and chat.answer.prompt_tokens is not None for chat in chats):
        return passed("template", f"{counted(len(chats), 'conversation')} with the reference's number of tokens")
    return skipped("template", SkipCause.ENGINE, "the server neither shows a prompt nor counts its tokens")


def _chat_fault(chat: Rendering, got: ChatAnswer, golden: Golden, said: Description, tokens: Finding) -> Finding | None:
    if not got.answer:
        return request_fault("template", f"{said.title} refuses a conversation: {got.refusal}", "", said)
    start, ids, count = texts_in(golden).start_token, got.rendered.ids, got.answer.prompt_tokens
    today, other = chat.today, chat.another_day or chat.today
    slack = _DATE_TOKENS if chat.another_day else 0
    counts = f"{count} tokens for the reference's {len(today.ids[0])}"
    has_right_count = count is None or any(abs(count - len(each)) <= slack for each in today.ids)
    has_right_ids = ids is not None and any(_fits(ids, x, y, slack) for x in today.ids for y in other.ids)
    if has_right_ids and has_right_count:
        return None
    # A server may leave the BOS token to its tokenizer, so only the ids or their count can tell of that one.
    text, wanted = got.rendered.text and _without(got.rendered.text, start), _without(today.text, start)
    if text is not None and not has_right_ids and not _fits(text, wanted, _without(other.text, start), 4 * slack):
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
        if text is not None and _is_one_of(count or 0 if ids is None else ids, _with_start(today, bos, change)):
            problem = problem if today.ids[0][0] == bos else "puts a BOS token before"
            reason = f"{said.title} {problem} a conversation"
            return request_fault("template", reason, f"The token is {quoted(start)}.", said, "start")
    if text is not None and tokens.verdict.is_fault:
        return None  # its text is right, and the tokenizer's fault is told already
    cause = "has another chat template or tokenizer" if text is None else "cuts the right text into other tokens"
    reason = f"{said.title} {cause}" + ("" if has_right_count else f": a conversation has {counts}")
    return request_fault("template", reason, "", said, "template" if text is None else "tokenizer")


def _lacks_default_system_prompt(chat: Rendering, text: str, wanted: str) -> bool:
    return chat.messages[0]["role"] != "system" and wanted.endswith(text)


def _without(text: str, start: str) -> str:
    while start and text.startswith(start):
        text = text.removeprefix(start)
    return text


def _fits(actual: S, today: S, another_day: S, slack: int) -> bool:
    """Whether it is the same, but for the stretch in which the two days differ."""
    before = common_start(today, another_day)
    after = common_start(today[before:][::-1], another_day[before:][::-1])
    ends_alike = common_start(actual, today) >= before and common_start(actual[::-1], today[::-1]) >= after
    return ends_alike and abs(len(actual) - len(today)) <= slack


def _is_one_of(got: Sequence[int] | int, sample: Sample) -> bool:
    return got in map(len, sample.ids) if isinstance(got, int) else got in sample.ids


def _with_start(sample: Sample, start: int | None, change: int) -> Sample:
    """The sample with one BOS token more, or one less."""
    if change > 0:
        return Sample(sample.text, [[start, *ids] for ids in sample.ids if start is not None])
    return Sample(sample.text, [ids[1:] for ids in sample.ids if ids[0] == start])
