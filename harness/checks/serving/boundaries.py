"""Sweeps the lengths of a prompt and of its cached prefix round the sizes of blocks and chunks, where faults wait."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from harness.checks.serving import generated, numbers
from harness.checks.serving.asking import FEW_TOKENS, Asker, on_target
from harness.checks.serving.heard import Heard, refused, without_numbers
from harness.checks.serving.texts import REQUEST_TEXTS, SENTENCES, texts_in
from harness.core.check import Evidence, LongestInput, ModelCheck, Question
from harness.core.finding import (
    FaultKind,
    Finding,
    Link,
    Probe,
    SkipCause,
    Verdict,
    not_examined,
    out_of_scope,
    skipped,
)
from harness.core.instance import Instance
from harness.golden import stream
from harness.golden.golden import Entry, Golden, Input
from harness.golden.parts import Part
from harness.instances.server.answers import Answer
from harness.instances.server.client import NO_COMPLETIONS, HeavyLoad, ServerClient
from harness.support.messages import SETTING, Message
from harness.support.spelling import counted, some_of

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder

_FIRST = 8  # tokens of the entry that are its prompt. Each later one is a position.
_SMALLEST_BLOCK = 16
_BEYOND = 24  # tokens that the entry has past its largest size


@dataclass(frozen=True)
class Asked:
    length: int  # of the prompt
    cached: int  # how much of it the server had seen before
    answer: Answer


def _part(name: str, wanted_by: type) -> Part[str]:
    """Its value is the name of its entry."""
    return Part[str](name, str, wanted_by=wanted_by, applies=lambda x, _: x.facts.task == "decoder", with_entries=True)


class Boundaries(ModelCheck):
    probes: ClassVar[Sequence[Probe[list[Asked]]]] = (
        Probe("boundaries", "lengths near the edges of cache blocks", is_a_feature=True),
    )
    link = Link.SERVING
    needs: ClassVar[Sequence[type]] = (ServerClient,)
    part: ClassVar[Part[str]] = _part("boundaries", ServerClient)

    sizes: ClassVar[Sequence[int]] = (16, 32, 64, 128, 256, 512)
    offsets: ClassVar[Sequence[int]] = (-1, 0, 1, 2, 4, 7, 10)  # known faults end 1, or 4 to 10, tokens past a block
    uncached: ClassVar[Sequence[int]] = (517, 261, 69, 17)  # the longest first, so that none continues another

    def record(self, reference: "Recorder") -> str:
        """One text, each of whose beginnings is a prompt. Prose is less touchy than random ids."""
        from harness.checks.serving.spelling import Speller

        source, name = reference.recording.source, f"a text of up to {self.sizes[-1]} tokens"
        length = min(self.sizes[-1] + _BEYOND, source.longest or self.sizes[-1] + _BEYOND)
        speller = None if reference.golden.is_seeded else Speller(reference.path, reference.recording.tokenizer)
        text = " ".join(SENTENCES[index] for index in stream.integers(name, length // 8, len(SENTENCES)))
        ids = speller.encode(text, add_special_tokens=True) if speller else source.draw(name, length)
        reference.add(
            [Input(name=name, group=f"long {self.part.name}", prompt=ids[:_FIRST], target=ids[_FIRST:length])]
        )
        if speller:
            texts = speller.with_entries(texts_in(reference.golden), [reference.golden[name]])
            reference.golden = reference.golden.with_part(REQUEST_TEXTS, texts)
        return name

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        asker, entry = Asker(instance, golden), golden[golden.part(self.part) or ""]
        growing = [size + offset for size in self.sizes for offset in self.offsets]
        leaping = [size + 1 for size in self.sizes] + [self.sizes[-1] + _BEYOND - FEW_TOKENS]
        runs = [sorted(set(growing)), leaping, *([length] for length in self.uncached)]
        yield self.probes[0], lambda: [asked for lengths in runs for asked in _in_turn(asker, entry, lengths)]

    def judge(self, evidence: Evidence) -> Iterator[Finding | LongestInput]:
        heard, (probe,) = Heard(evidence), self.probes
        entry, asked = heard.golden[heard.golden.part(self.part) or ""], evidence.answer(probe) or []
        if not heard.said.completes:
            advice = "Let /v1/completions through your gateway, or ask the server behind it."
            yield not_examined(probe.name, NO_COMPLETIONS, advice=advice, gap="prompts")
        elif not heard.said.top:
            yield without_numbers(probe)
        else:
            yield refused(evidence, probe) or heard.unless_sound(probe) or _judge(probe.name, entry, asked, heard)
        yield LongestInput(max((each.length for each in asked), default=0))
        if HeavyLoad not in evidence.offers:
            more = "answers of 1,024 tokens, 16 requests at a time, and the edges of all cache blocks up to 2,048"
            yield out_of_scope(more, Message("for a server that is not in production, give ", SETTING["heavy"]))


class HeavyBoundaries(Boundaries):
    probes = (Probe("all-boundaries", "lengths near the edges of all cache blocks", is_a_feature=True),)
    needs = (ServerClient, HeavyLoad)
    part = _part("all boundaries", HeavyLoad)

    sizes = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
    offsets = range(-2, 14)
    uncached = tuple(size + offset for size in (2048, 1024, 512, 256, 128, 64, 32, 16) for offset in (10, 4, 1, 0))


def _in_turn(asker: Asker, entry: Entry, lengths: Sequence[int]) -> Iterator[Asked]:
    """Each prompt continues the one before it, which the server then has in its cache."""
    asker, before = asker.through(asker.dialect.with_an_empty_cache()), 0
    for length in lengths if asker.dialect.top else ():
        if (step := length - len(entry.prompt)) < len(entry.target) and asker.can_continue(entry, step):
            answer = asker.continued(entry, step, 1)
            if answer.prompt_tokens in (None, length):  # a server that takes only text may have cut it otherwise
                yield Asked(length, before if answer.cached is None else answer.cached, answer)
            before = length


def _judge(name: str, entry: Entry, asked: Sequence[Asked], heard: Heard) -> Finding:
    assert heard.expectation and heard.limit
    listed = [
        (each, listing)
        for each in asked
        for steps in [on_target(entry, each.answer, heard.texts, each.length - len(entry.prompt))]
        for listing in numbers.against_golden({entry.name: steps}, heard.golden)
    ]
    if not listed:
        return skipped(name, SkipCause.ENGINE, "the server gave no log-probabilities for these inputs")
    finding = numbers.judge_listings(name, [listing for _, listing in listed], [entry.name], heard.expectation)
    most, tie = numbers.position_limit(heard.limit, [entry.name]), heard.limit.tie([entry.name])
    wrong = [each for each, listing in listed if not listing.error <= most]
    chosen = [
        x for x in asked if generated.first_is_behind(entry, x.length - len(entry.prompt), x.answer, heard.golden) > tie
    ]
    if chosen and not finding.verdict.is_fault:
        wrong, finding = chosen, Finding(name, Verdict.MISMATCH, "the next token is not the reference's")
    if not finding.verdict.is_fault:
        return finding
    when, advice = _when(wrong, asked), heard.said.advice.get("cache", "") if all(x.cached for x in wrong) else ""
    return replace(finding, reason=Message(f"{when}: ", finding.reason), kind=FaultKind.SERVER, advice=advice)


def _when(wrong: Sequence[Asked], asked: Sequence[Asked]) -> str:
    """Names the pattern of the wrong requests, if one sets them apart from all that were right."""
    right = [each for each in asked if each not in wrong]
    blocks = [_SMALLEST_BLOCK << power for power in reversed(range(8))]
    for (what, key), block in itertools.product((("a cached prefix", "cached"), ("a prompt", "length")), blocks):
        past = {getattr(x, key) % block for x in wrong}
        fits = [x for x in asked if getattr(x, key) >= block and getattr(x, key) % block in past]
        if wrong and right and fits == list(wrong) and max(past) < _SMALLEST_BLOCK - 1:
            span = counted(min(past), "token") if len(past) == 1 else f"{min(past)} to {max(past)} tokens"
            return f"where {what} ends {span} past a block of {block}"
    examples = some_of([f"{x.length} tokens with {x.cached} cached" for x in wrong])
    lengths = "lengths near the edges of cache blocks"
    return f"on {len(wrong)} of {len(asked)} {lengths} ({examples})" if wrong else f"on {lengths}"
