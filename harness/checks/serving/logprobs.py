"""The model link: a server's top log-probabilities, and its greedy text, against the reference's."""

from collections.abc import Iterator
from dataclasses import replace

from harness.checks.serving import generated, numbers
from harness.checks.serving.asking import FEW_TOKENS, Asker, until_refused
from harness.checks.serving.heard import (
    CHAT,
    FIRST_TOKENS,
    GREEDY,
    LONG,
    NO_NUMBERS,
    NUMBERS,
    OTHER_TOKENS,
    PROMPTS,
    RANDOM,
    Heard,
    refused,
    without_numbers,
)
from harness.checks.serving.texts import FIRST, LONG_TEXT
from harness.compare.quality import Unmeasured
from harness.core.check import Evidence, LongestInput, ModelCheck, Question, Sizes
from harness.core.conclude.sizes import KL
from harness.core.finding import (
    Finding,
    Link,
    Probe,
    SkipCause,
    Verdict,
    checked,
    not_examined,
    note,
    out_of_scope,
    skipped,
)
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.instances.server.answers import Positions
from harness.instances.server.client import NO_COMPLETIONS, ServerClient
from harness.report.evidence import points_to_plot
from harness.report.exhibits import ErrorPlot
from harness.support.messages import SETTING, Message, Phrase
from harness.support.spelling import counted
from harness.weights.inspection import Inspection

_NOT_ASKED = "the server cannot be given its very tokens, or it is too long for it"
_NO_TEXT = "a server lists too few log-probabilities for a text's own tokens"


class LogProbs(ModelCheck):
    probes = (*NUMBERS, GREEDY)
    link = Link.MODEL
    needs = (ServerClient,)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        asker = Asker(instance, golden)
        yield (
            GREEDY,
            lambda: until_refused(((x.name, asker.continued(x, 0, len(x.target))) for x in asker.prompts), dict),
        )
        yield PROMPTS, lambda: {x: asker.follow(golden[x], y) for x, y in (instance.answer(GREEDY) or {}).items()}
        yield RANDOM, lambda: asker.positions(golden.group("random"))
        yield LONG, lambda: asker.positions([*golden.group("long"), *golden.group(LONG_TEXT)])
        yield FIRST_TOKENS, lambda: asker.positions(golden.group(FIRST))

    def judge(self, evidence: Evidence) -> Iterator[object]:
        heard = Heard(evidence)
        findings = {probe: _numbers(heard, probe) for probe in NUMBERS}
        yield from (replace(x, advice=_advice(heard)) if x.verdict is Verdict.DRIFT else x for x in findings.values())
        yield _text(heard)
        yield from _items(heard)

        measured = [probe for probe, finding in findings.items() if finding.used is not None]
        if measured and heard.expectation:
            worst = max(measured, key=lambda probe: findings[probe].used or 0)
            limit = numbers.position_limit(heard.expectation.limit, list(heard.positions(worst)))
            yield ErrorPlot(probe=worst.name, errors=points_to_plot(heard.errors(worst)), limit=limit, worst=[])
        quality = numbers.quality_of_positions({} if heard.is_misled else heard.positions(PROMPTS), evidence.golden)
        yield from (quality, Sizes({KL: quality.kl})) if quality else ()
        answered = [name for probe in NUMBERS for name, steps in heard.positions(probe).items() if steps]
        yield LongestInput(heard.golden.longest([*answered, *heard.greedy]))
        if evidence.inputs.text or not quality:
            yield Unmeasured(_NO_TEXT if evidence.inputs.text else NO_NUMBERS)


def _numbers(heard: Heard, probe: Probe[Positions]) -> Finding:
    if refusal := refused(heard.evidence, probe):
        return refusal
    if not heard.said.top:
        return without_numbers(probe)
    if heard.is_misled or not heard.expectation:
        return skipped(probe.name, SkipCause.EARLIER_STEP, heard.why_no_limit or OTHER_TOKENS)
    positions = {name: steps for name, steps in heard.positions(probe).items() if steps}
    if listings := numbers.against_golden(positions, heard.golden):
        return numbers.judge_listings(probe.name, listings, list(positions), heard.expectation)
    if (probe is CHAT and not heard.chats) or (probe is RANDOM and not heard.said.takes_ids):
        return skipped(probe.name, SkipCause.NOT_APPLICABLE, "the server cannot be given these inputs")
    return skipped(probe.name, SkipCause.ENGINE, "the server gave no log-probabilities for these inputs")


def _advice(heard: Heard) -> Phrase:
    """Only an experiment can name a cause, and `explain` runs those."""
    if (heard.evidence.get(Inspection) or Inspection()).was_checked:
        return ""
    assumed = heard.said.precision.assumed
    return Message(
        *("It may serve other weights: add ", SETTING["path"], " with its file, to find out."),
        f" The limit is a guess, as {assumed}." if assumed else "",
    )


def _text(heard: Heard) -> Finding:
    if ill := generated.degenerate(heard.neutral, heard.golden):
        return ill
    if heard.is_misled or not heard.limit:
        return skipped(GREEDY.name, SkipCause.EARLIER_STEP, heard.why_no_limit or OTHER_TOKENS)
    readable = [
        (x, y) for x, y in heard.neutral if (y.text is not None if x.name in heard.texts.spellings else y.steps)
    ]
    if not readable:
        why = "no prompt could be put to it" if heard.has_texts and heard.said.completes else heard.why_no_answers
        return refused(heard.evidence, GREEDY) or skipped(GREEDY.name, SkipCause.ENGINE, why)
    return generated.judge_text(GREEDY.name, readable, heard.limit)


def _items(heard: Heard) -> Iterator[Finding]:
    yield checked("long inputs", LONG.name)
    asked = {entry.name for entry, _ in heard.neutral}
    chat_only = "" if heard.said.completes else "Let /v1/completions through your gateway, or ask the server behind it."
    for entry in (x for x in heard.golden.group("text") if x.name not in asked):
        why, advice = NO_COMPLETIONS if chat_only else _NOT_ASKED, chat_only or "Shorten or remove that prompt."
        yield not_examined(entry.name, why, advice=advice, gap="prompts")
    for name, steps in heard.positions(LONG).items():
        if not steps and not heard.is_misled and (heard.said.takes_ids or name in heard.texts.spellings):
            item = f"an input of {(length := heard.golden.longest([name])):,} tokens"
            if heard.said.context and length + FEW_TOKENS > heard.said.context:
                yield out_of_scope(item, f"the server's context is {heard.said.context:,}")
            else:
                yield not_examined(
                    item, "the server cannot be given it", advice=chat_only or "Give it a longer context.", gap="long"
                )
    for name in (name for name, answer in heard.greedy.items() if answer.text is None):
        yield not_examined(
            f"the text for {name}", "the server did not send it", advice="Try other prompts.", gap="texts"
        )
    if heard.said.unsent:
        yield note(
            f"The server gave an error in place of {counted(heard.said.unsent, 'answer')} in which the model stopped "
            "in the middle of a UTF-8 character. That is no fault of the model."
        )
