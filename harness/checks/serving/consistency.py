"""Holds a server to itself: from its prefix cache, among other requests, streamed, and on several ranks."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from harness.checks.serving import generated, numbers
from harness.checks.serving.asking import FEW_TOKENS, Asker, until_refused
from harness.checks.serving.heard import GREEDY, LONG, PROMPTS, RANDOM, Heard, refused, without_numbers
from harness.checks.serving.texts import FIRST
from harness.checks.sharding.agreement import NO_ONE_RANK, ONE_RANK, as_a_second_fault
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import FaultKind, Finding, Link, Probe, SkipCause, Verdict, checked, skipped
from harness.core.inputs import Conversation
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.instances.server.answers import UNREADABLE, Answer, Reply
from harness.instances.server.client import NO_COMPLETIONS, ServerClient
from harness.instances.server.connection import BrokenCharacter, Refused
from harness.support.messages import Message
from harness.support.spelling import common_start, quoted

Pairs = list[tuple[Answer, Answer]]  # one request, in two ways


@dataclass(frozen=True)
class Tries:
    """One request, several times in each way."""

    entry: str  # of the golden, if that has its answer
    whole: list[Reply]
    streamed: list[Reply]


CACHE = Probe[Pairs]("cache", is_a_feature=True)
CONCURRENT = Probe[Pairs]("concurrent", "concurrent requests", is_a_feature=True)
STREAMING = Probe[list[Tries]]("streaming", is_a_feature=True)

AT_A_TIME = 4
_FEW_PROMPTS = 8
_FRESH_PROMPTS = 3
_FRESH_TOKENS = 96  # several blocks of any prefix cache
_STREAMED_TOKENS = 16
_STREAM_TRIES = 4  # two runs need not agree, so only a difference that keeps coming back is the stream's
_TO_ECHO = "雪 снег 🙂 雪 снег 🙂 雪 снег 🙂"  # a model goes on with characters that take several tokens
_SHOWN = 24  # characters


class Consistency(ModelCheck):
    probes = (CACHE, CONCURRENT, STREAMING)
    link = Link.SERVING
    needs = (ServerClient,)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        asker = Asker(instance, golden)
        yield CACHE, lambda: until_refused(_cold_and_warm(asker))
        yield CONCURRENT, lambda: _alone_and_together(asker, instance.answer(GREEDY) or {})
        yield STREAMING, lambda: list(_streams(asker))

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        heard, pairs = Heard(evidence), evidence.answer(CACHE) or []
        fresh = [entry.name for entry in heard.golden.entries if entry.group in ("random", "long")]
        problem = "a prompt that is in its prefix cache gets other numbers than when it was new"
        # No golden has a new prompt's noise, and the odd one is five times as touchy. A fault shows on most.
        cache = _on_most(heard, CACHE, [pairs[at : at + 2] for at in range(0, len(pairs), 2)], fresh, problem)
        is_unused = cache.verdict is Verdict.PASS and all(warm.cached == 0 for _, warm in pairs)
        yield skipped(CACHE.name, SkipCause.NOT_APPLICABLE, "the server used no prefix cache") if is_unused else cache
        problem = "a request among others gets other numbers than alone"
        yield _on_most(heard, CONCURRENT, [evidence.answer(CONCURRENT) or []], list(heard.greedy), problem)
        yield refused(evidence, STREAMING) or _judge_streams(evidence.answer(STREAMING) or [], heard)
        yield checked("the prefix cache", CACHE.name)
        yield checked("requests among others", CONCURRENT.name)
        yield checked("streamed text", STREAMING.name)


class OneRankLogProbs(ModelCheck):
    """The log-probabilities of a server on several ranks, against its own on one."""

    probes = (ONE_RANK,)
    link = Link.SHARDING
    needs = (ServerClient,)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        if len(evidence.ranks) < 2:
            return
        heard, one = Heard(evidence), evidence.one_rank
        listings = [
            numbers.between(f"{name}, token {at + 1}", step, heard.positions(probe)[name][at])
            for probe in ((PROMPTS, RANDOM, LONG) if one else ())
            for name, steps in (replace(evidence, traces=[one.trace] if one else []).answer(probe) or {}).items()
            for at, step in steps.items()
            if at in heard.positions(probe).get(name, {})
        ]
        if listings and heard.expectation:
            entries = [entry.name for entry in heard.golden.entries if entry.group != FIRST]
            finding = numbers.between_occasions(ONE_RANK.name, listings, entries, heard.expectation)
            yield from [finding] if one and one.is_sound else as_a_second_fault(finding)
        elif not one:
            yield skipped(ONE_RANK.name, SkipCause.EARLIER_STEP, NO_ONE_RANK)


def _cold_and_warm(asker: Asker) -> Iterator[tuple[Answer, Answer]]:
    """New tokens give a cold prefix with no flush. A branch then leaves only part of it to be used again."""
    for _ in range(_FRESH_PROMPTS if asker.dialect.top else 0):
        prompt = asker.fresh(_FRESH_TOKENS)
        cold = asker.ask(prompt, 4)
        yield cold, asker.ask(prompt, 4)
        asker.ask(prompt[: 2 * len(prompt) // 3] + asker.fresh(_FRESH_TOKENS // 3), 1)  # type: ignore[operator]
        yield cold, asker.ask(prompt, 4)


def _alone_and_together(asker: Asker, greedy: dict[str, Answer]) -> Pairs:
    if not asker.dialect.completes:
        raise Refused(404, NO_COMPLETIONS)

    def again(name: str) -> Answer:
        return asker.continued(asker.golden[name], 0, min(FEW_TOKENS, len(asker.golden[name].target)))

    alone = list(greedy.items())[:_FEW_PROMPTS]
    alone *= -(-AT_A_TIME // max(len(alone), 1))
    with ThreadPoolExecutor(AT_A_TIME) as pool:
        together = list(pool.map(again, (name for name, _ in alone)))
    return [(first, second) for (_, first), second in zip(alone, together, strict=True)]


def _streams(asker: Asker) -> Iterator[Tries]:
    """The golden has the answer to the first request, unless that is a conversation with the date in it."""
    chats, spellings = asker.texts.chats[:1], asker.texts.spellings
    requests: list[tuple[str, Conversation | str]] = [
        (x.entry * (not x.another_day), Conversation(x.messages)) for x in chats
    ]
    if asker.dialect.completes and asker.texts.texts:
        texts = [(x.name, text) for x in asker.prompts if x.name in spellings and (text := spellings[x.name].before(0))]
        requests += [*texts[:1], ("", _TO_ECHO)]
    elif asker.dialect.completes:
        requests.append(("", _TO_ECHO))
    for entry, request in requests:
        ask = partial(asker.client.reply, request, _STREAMED_TOKENS)
        with contextlib.suppress(BrokenCharacter):
            whole, streamed = [ask(streamed=False)], [ask(streamed=True) for _ in range(_STREAM_TRIES)]
            while len(whole) < _STREAM_TRIES and not {*map(_text_of, streamed)} <= {*map(_text_of, whole)}:
                whole.append(ask(streamed=False))
            yield Tries(entry, whole, streamed)


def _text_of(reply: Reply) -> str:
    """A parser may trim the reasoning in one way and not in the other."""
    return (f"{reply.reasoning.strip()} {reply.content.strip()}" if reply.reasoning else reply.content).rstrip(
        UNREADABLE
    )


def _on_most(heard: Heard, probe: Probe[Pairs], parts: list[Pairs], entries: list[str], problem: str) -> Finding:
    """The median of the findings on these parts."""
    found = filter(None, (heard.against_itself(probe.name, numbers.against_itself(part), entries) for part in parts))
    if not (ranked := sorted(found, key=lambda x: (x.verdict.is_fault, x.used or 0))):
        no_limit = skipped(probe.name, SkipCause.EARLIER_STEP, heard.why_no_limit) if heard.why_no_limit else None
        return refused(heard.evidence, probe) or no_limit or without_numbers(probe)
    if not (finding := ranked[(len(ranked) - 1) // 2]).verdict.is_fault:
        return finding
    reason, advice = Message(f"{problem}: ", finding.reason), heard.said.advice.get(probe.name, "")
    return replace(finding, reason=reason, kind=FaultKind.SERVER, advice=advice)


def _is_unexplained(reply: Reply, entry: str, heard: Heard) -> bool:
    """Whether the reply leaves the reference's text other than at a tie."""
    if not (entry and heard.limit) or reply.is_split or heard.unless_sound(STREAMING):
        return False
    answer = Answer(
        text=reply.content,
        steps=[],
        asked=_STREAMED_TOKENS,
        generated=None,
        prompt_tokens=None,
        stopped=reply.finish == "stop",
    )
    return bool(generated.unexplained([(heard.golden[entry], answer)], heard.limit))


def _judge_streams(streams: list[Tries], heard: Heard) -> Finding:
    """One stream is enough where the reference shows it to be wrong. Otherwise each has to differ."""
    for tries in streams:
        whole = list(map(_text_of, tries.whole))
        other = [reply for reply in tries.streamed if _text_of(reply) not in whole]
        is_right_whole = not all(_is_unexplained(reply, tries.entry, heard) for reply in tries.whole)
        wrong = [reply for reply in other if is_right_whole and _is_unexplained(reply, tries.entry, heard)]
        if not wrong and len(other) < len(tries.streamed):
            continue
        if not wrong and len(set(whole)) > 1:
            return skipped(STREAMING.name, SkipCause.ENGINE, "its answers differ from one request to the next")
        streamed = _text_of((wrong or other)[0])
        at = max(0, common_start(whole[0], streamed) - _SHOWN // 3)
        where = f"{quoted(whole[0][at:][:_SHOWN])} whole, {quoted(streamed[at:][:_SHOWN])} streamed."
        reason = "streamed text is not the text that the same request gets whole"
        reason += f", in {len(other)} of {len(tries.streamed)} streams" if len(other) < len(tries.streamed) else ""
        advice = "Check whatever passes the stream on, such as a proxy, and then the server's own release."
        return Finding(STREAMING.name, Verdict.MISMATCH, reason, where, kind=FaultKind.SERVER, advice=advice)
    if not streams:
        return skipped(STREAMING.name, SkipCause.ENGINE, "no request could be streamed")
    return Finding(STREAMING.name, Verdict.PASS, "streamed text is the whole text")
