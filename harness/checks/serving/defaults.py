"""What a client gets that sets only the temperature: the server's default penalties, and where it stops."""

import contextlib
import math
import statistics
from collections.abc import Iterator
from functools import partial

from harness.checks.serving import generated, numbers
from harness.checks.serving.asking import Asker, until_refused
from harness.checks.serving.heard import GREEDY, SAMPLING, STOPPING, Heard, refused
from harness.checks.serving.requests import passed, request_fault
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import Finding, Link, Probe, SkipCause, checked, out_of_scope, skipped
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.instances.server.answers import UNREADABLE, Answer
from harness.instances.server.client import ServerClient
from harness.instances.server.connection import BrokenCharacter
from harness.instances.server.dialect import as_chat
from harness.report.exhibits import Cost, Effect, OutputRow, Outputs, Texts
from harness.support.spelling import common_start, some_of

DEFAULT_LIMIT = Probe[str | None]("default-limit", "its default limit on an answer's length", required=False)
_TO_WRITE_AT_LENGTH = "Write the numbers from 1 to 300 in words, one on each line."
_LONG_EVENTS, _LONG_CHARACTERS = 256, 1024  # an answer that ends later may have come to the end of a small context
_MOST_TEXTS = 8
_SAME_DEFAULT = 1e-4  # servers keep their defaults in float32


class Defaults(ModelCheck):
    probes = (SAMPLING, STOPPING, DEFAULT_LIMIT)
    link = Link.REQUEST
    needs = (ServerClient,)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        asker = Asker(instance, golden)
        answers = ((x.name, asker.continued(x, 0, len(x.target), neutral=False)) for x in asker.prompts)
        yield SAMPLING, lambda: until_refused(answers, dict)
        if asker.texts.chats and not asker.dialect.tells_its_limit:
            yield DEFAULT_LIMIT, partial(_cut_answer, asker)

    def judge(self, evidence: Evidence) -> Iterator[object]:
        heard, by_default = Heard(evidence), evidence.answer(SAMPLING) or {}
        yield from _findings(heard, by_default)
        yield from (checked("the sampling defaults", SAMPLING.name), checked("where it stops", STOPPING.name))
        declared = evidence.golden.declared.generation
        if other := [
            f"{key} {value:g} for {declared[key]:g}"
            for key, value in heard.said.sampling.items()
            if declared.get(key) is not None and abs(declared[key] - value) > _SAME_DEFAULT
        ]:
            yield out_of_scope(
                "sampling above temperature 0", f"a request can set it; by default it has {some_of(other)}"
            )
        if (most := heard.said.most_new_tokens) and most >= generated.LONG_ANSWER:
            yield out_of_scope(f"answers of over {most:,} tokens", "that is the server's default limit")
        if heard.texts.chats and not heard.said.tells_its_limit:
            yield refused(evidence, DEFAULT_LIMIT) or _judge_default_limit(heard)
        yield _outputs(by_default, evidence)
        # These prompts were asked once before, which is their warm-up.
        if answers := [answer for answer in by_default.values() if answer.generated]:
            seconds = [answer.seconds for answer in answers]
            tokens = sum(answer.generated or 0 for answer in answers)
            yield Cost(tokens_per_second=tokens / sum(seconds), latency=statistics.median(seconds))


def _cut_answer(asker: Asker) -> str | None:
    with contextlib.suppress(BrokenCharacter):
        return asker.dialect.cut_by_default(as_chat(_TO_WRITE_AT_LENGTH), _LONG_EVENTS)
    return None


def _judge_default_limit(heard: Heard) -> Finding:
    cut, said = heard.evidence.answer(DEFAULT_LIMIT), heard.said
    is_due = (heard.golden.declared.generation.get("max_new_tokens") or math.inf) <= _LONG_EVENTS
    if cut is None or len(cut) >= _LONG_CHARACTERS or is_due or (said.context or math.inf) < 2 * _LONG_EVENTS:
        return passed(DEFAULT_LIMIT.name, f"it did not cut an answer within {_LONG_EVENTS} tokens")
    reason = f"{said.title} cuts an answer short, unless a request says otherwise"
    return request_fault(
        DEFAULT_LIMIT.name, reason, f"One ended at its limit after {len(cut)} characters.", said, "stopping"
    )


def _findings(heard: Heard, by_default: dict[str, Answer]) -> Iterator[Finding]:
    if not heard.neutral:
        why = heard.evidence.run(GREEDY).skipped or heard.why_no_answers
        yield from (skipped(probe.name, SkipCause.EARLIER_STEP, why) for probe in (SAMPLING, STOPPING))
        return
    limit = None if heard.is_misled or heard.unevenness else heard.limit
    pairs = [(heard.greedy[name], answer) for name, answer in by_default.items() if name in heard.greedy]
    moved = heard.against_itself(SAMPLING.name, numbers.against_itself(pairs), list(heard.greedy))
    answers = [(heard.golden[name], answer) for name, answer in by_default.items()]
    yield refused(heard.evidence, SAMPLING) or generated.judge_sampling(
        answers, heard.neutral, limit, heard.golden, heard.said, moved
    )
    yield generated.judge_stops(heard.neutral, limit, heard.golden, heard.said)


def _outputs(by_default: dict[str, Answer], evidence: Evidence) -> Outputs:
    entries = evidence.golden.group("text")
    wanted = dict(zip((entry.name for entry in entries), evidence.inputs.expected, strict=False))
    rows = [
        OutputRow(
            input=x.text,
            reference_output=text.strip(),
            output=answer.text.rstrip(UNREADABLE).strip(),
            expected=wanted.get(x.name),
        )
        for x in entries
        if (answer := by_default.get(x.name)) and answer.text is not None
        if (text := generated.reference_text(x, evidence.golden)) is not None
    ]
    effect = Effect(what="outputs", changed=sum(row.changed for row in rows), of=len(rows)) if rows else None
    return Outputs(
        rows, effect, texts=list(map(_side_by_side, sorted(rows, key=lambda x: not x.changed)[:_MOST_TEXTS]))
    )


def _side_by_side(row: OutputRow) -> Texts:
    expected, actual = ([f"{word} " for word in text.split(" ")] for text in (row.reference_output or "", row.output))
    parts_at = common_start(expected, actual) if row.changed else None
    return Texts(prompt=row.input[:300], expected=expected, actual=actual, parts_at=parts_at)
