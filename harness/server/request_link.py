"""Does the model get the tokens that the reference's template and tokenizer give, and all of them?"""

from collections.abc import Sequence
from typing import TypeVar

from harness.compare.verdict import FaultKind, Finding, Link, SkipCause, Verdict, skipped
from harness.support.spelling import common_start, counted, quoted
from harness.trace.answers import ChatAnswer, Description, Transcript
from harness.trace.golden import Golden
from harness.trace.wording import Rendering, Sample, Wording

S = TypeVar("S", str, list[int])

_SHOWN = 48  # characters
_DATE_TOKENS = 6  # by which one date may be longer than another
_NEARLY_ALL = 0.98  # of a long text: another tokenizer may count it a little otherwise


def request_fault(probe: str, reason: str, where: str, said: Description, advice: str = "") -> Finding:
    how = said.advice.get(advice or probe, "")
    return Finding(probe, Verdict.MISMATCH, reason, where, kind=FaultKind.SERVER, link=Link.REQUEST, advice=how)


def passed(probe: str, reason: str) -> Finding:
    return Finding(probe, Verdict.PASS, reason, link=Link.REQUEST)


def judge_tokens(heard: Transcript, golden: Golden) -> Finding:
    wording, said = golden.wording or Wording(), heard.description
    wrong = [(x, y) for x, y in zip(wording.texts, heard.tokenized, strict=True) if not _is_one_of(y, x)]
    if not wrong:
        how = "ids" if isinstance(heard.tokenized[-1], list) else "number of tokens"
        return passed("tokens", f"{len(wording.texts)} awkward texts get the reference's {how}")
    start = golden.facts.special_ids.get("bos")
    for change, problem in ((1, "puts a start token before"), (-1, "leaves out the start token of")):
        if len(wrong) == len(wording.texts) and all(_is_one_of(x, _with_start(s, start, change)) for s, x in wrong):
            reason = f"{said.title} {problem} every text, and the reference's tokenizer does not"
            if change == 1 and wording.adds_start:
                reason = f"{said.title} doubles the start token of every text"
            return request_fault("tokens", reason, f"The token is {quoted(wording.start_token)}.", said, "start")
    sample, got = min(wrong, key=lambda pair: (isinstance(pair[1], int), len(pair[0].text)))
    where = f"{quoted(sample.text)} is {counted(len(sample.ids[-1]), 'token')}, and {got} here."
    if isinstance(got, list):
        at = common_start(sample.ids[-1], got)
        wanted, found = (", ".join(quoted(wording.piece(x)) for x in ids[at : at + 4]) for ids in (sample.ids[-1], got))
        where = f"In {quoted(sample.text)}: the tokens [{wanted}] expected, [{found}] here."
    reason = f"{said.title} has another tokenizer: it cuts {len(wrong)} of {len(wording.texts)} texts into other tokens"
    return request_fault("tokens", reason, where, said, "tokenizer")


def judge_template(heard: Transcript, golden: Golden, tokens: Finding) -> Finding:
    wording = golden.wording or Wording()
    for chat, got in zip(wording.chats, heard.chats, strict=True):
        if fault := _chat_fault(chat, got, golden, heard.description, tokens):
            return fault
    if heard.chats[0].rendered.text is not None:
        return passed("template", f"{counted(len(heard.chats), 'conversation')} written as by the reference")
    if any(chat.answer and chat.answer.prompt_tokens is not None for chat in heard.chats):
        return passed("template", f"{counted(len(heard.chats), 'conversation')} with the reference's number of tokens")
    return skipped(
        "template", SkipCause.ENGINE, "the server neither shows a prompt nor counts its tokens", Link.REQUEST
    )


def judge_truncation(heard: Transcript, golden: Golden) -> Finding:
    said, longest = heard.description, (golden.wording or Wording()).longest
    takes = f", although the model takes {longest:,}" if longest else ""
    if heard.long_prompt:
        sent, taken = heard.long_prompt
        if taken is None:
            return passed("truncation", f"a prompt of {sent:,} tokens is refused, and not cut")
        is_cut = taken <= said.context if said.context else taken < _NEARLY_ALL * sent
        if not is_cut or (longest and taken >= _NEARLY_ALL * longest):
            return passed("truncation", f"it takes a prompt of {taken:,} tokens")
        reason = f"{said.title} cuts a long prompt, and gives no error: it took {taken:,} of {sent:,} tokens{takes}"
        return request_fault("truncation", reason, "", said)
    if said.context and longest and said.context >= longest:
        return passed("truncation", f"it takes the model's whole length of {longest:,} tokens")
    if said.cuts:
        reason = f"{said.title} cuts a prompt at {said.context:,} tokens, and gives no error{takes}"
        return request_fault("truncation", reason, "That is by its settings. No such prompt was sent.", said)
    if said.cuts is False:
        return passed("truncation", "by its settings it refuses a prompt that is too long")
    why = f"a prompt past its {said.context:,} tokens could load the server heavily, so none was sent"
    return skipped("truncation", SkipCause.ENGINE, why, Link.REQUEST)


def _chat_fault(chat: Rendering, got: ChatAnswer, golden: Golden, said: Description, tokens: Finding) -> Finding | None:
    if not got.answer:
        return request_fault("template", f"{said.title} refuses a conversation: {got.refusal}", "", said)
    start, ids, count = (golden.wording or Wording()).start_token, got.rendered.ids, got.answer.prompt_tokens
    today, other = chat.today, chat.another_day or chat.today
    slack = _DATE_TOKENS if chat.another_day else 0
    counts = f"{count} tokens for the reference's {len(today.ids[0])}"
    has_right_count = count is None or any(abs(count - len(each)) <= slack for each in today.ids)
    has_right_ids = ids is not None and any(_fits(ids, x, y, slack) for x in today.ids for y in other.ids)
    if has_right_ids and has_right_count:
        return None
    # A server may leave the start token to its tokenizer, so only the ids or their count can tell of that one.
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
    for change, problem in ((1, "doubles the start token of"), (-1, "leaves out the start token of")):
        if text is not None and _is_one_of(count or 0 if ids is None else ids, _with_start(today, bos, change)):
            problem = problem if today.ids[0][0] == bos else "puts a start token before"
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
    """The sample with one start token more, or one less."""
    if change > 0:
        return Sample(sample.text, [[start, *ids] for ids in sample.ids if start is not None])
    return Sample(sample.text, [ids[1:] for ids in sample.ids if ids[0] == start])
