"""Does a request for one of a server's adapters, or for their base, change the answer to another?"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from harness.checks.serving import numbers
from harness.checks.serving.asking import FEW_TOKENS, Asker, on_target
from harness.checks.serving.heard import Heard, refused, without_numbers
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import FaultKind, Finding, Link, Probe, gravest, out_of_scope
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.instances.server.answers import Answer
from harness.instances.server.client import HeavyLoad, ServerClient
from harness.instances.server.dialect import Dialect
from harness.support.messages import SETTING, Message
from harness.support.spelling import quoted, some_of

Answers = dict[str, Answer]  # by entry

# For each other model: the answers to ours right after its own to the same prompts, and beside them.
ADAPTERS = Probe[dict[str, tuple[Answers, Answers]]]("adapters", "requests beside other adapters", is_a_feature=True)

_MOST_OTHERS, _PROMPTS = 3, 4


class Adapters(ModelCheck):
    probes = (ADAPTERS,)
    link = Link.SERVING
    needs = (ServerClient,)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        asker = Asker(instance, golden)
        if names := list(asker.dialect.relatives())[: None if instance.find(HeavyLoad) else _MOST_OTHERS]:
            yield ADAPTERS, lambda: {name: _after_and_beside(asker, name) for name in names}

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        heard, answers = Heard(evidence), evidence.answer(ADAPTERS) or {}
        if not (others := heard.said.relatives):
            return
        why = Message("check each against its own reference, with ", SETTING["served_model"])
        yield out_of_scope(f"the answers of {some_of([quoted(name[:80]) for name in others])}", why)
        found = (
            finding
            for name, pair in answers.items()
            for when, own in zip(("after", "beside"), pair, strict=True)
            if (finding := _judge(own, f"{when} a request for {quoted(name[:80])}", heard))
        )
        yield (
            refused(evidence, ADAPTERS)
            or heard.unless_sound(ADAPTERS)
            or gravest([*found] or [without_numbers(ADAPTERS)])
        )


def _after_and_beside(asker: Asker, name: str) -> tuple[Answers, Answers]:
    """The other model fills the cache with a prompt first. Then both are asked at once."""
    entries = sorted(asker.prompts, key=lambda entry: -len(entry.prompt))[:_PROMPTS]
    after, beside = {}, {}
    for entry in entries:

        def answer(dialect: Dialect) -> Answer:
            return asker.through(dialect).continued(entry, 0, min(FEW_TOKENS, len(entry.target)))  # noqa: B023

        other = asker.dialect.relatives()[name].with_an_empty_cache()
        own = other.choosing(asker.dialect.listed)
        answer(other)
        after[entry.name] = answer(own)
        with ThreadPoolExecutor(2) as pool:
            _, beside[entry.name] = pool.map(answer, (other, own))
    return after, beside


def _judge(answers: Answers, when: str, heard: Heard) -> Finding | None:
    positions = {name: on_target(heard.golden[name], answer, heard.texts) for name, answer in answers.items()}
    if not (heard.expectation and (listings := numbers.against_golden(positions, heard.golden))):
        return None
    finding = numbers.judge_listings(ADAPTERS.name, listings, list(positions), heard.expectation)
    if not finding.verdict.is_fault:
        return finding
    advice = heard.said.advice.get(
        ADAPTERS.name, "Serve each adapter from a server of its own, or try another release."
    )
    return replace(finding, reason=Message(f"{when}, ", finding.reason), kind=FaultKind.SERVER, advice=advice)
