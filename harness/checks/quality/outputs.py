"""What a cell's users would see: its texts, or what the reference's head makes of its hidden states."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from harness.backends.client import BackendClient
from harness.checks.encoder import HEAD as HEAD_PROBE
from harness.core.check import Evidence, ModelCheck
from harness.core.finding import LINKS_IN_FILES, note
from harness.core.inputs import Inputs, Prompt
from harness.core.trace import ProbeRun, Trace
from harness.golden import rankings
from harness.golden.golden import Golden
from harness.golden.head import ANSWERS, Head
from harness.golden.parts import Part
from harness.golden.sketch import SLICES, Floats, sketch_states
from harness.instances.backend.instance import BackendDetails
from harness.report.evidence import texts_of
from harness.report.exhibits import Effect, OutputRow, Outputs
from harness.support.messages import Message

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder

_TIE = 1e-5  # between two cosines or scores: float32 alone can turn such a pair round
_HEAD_APPLIED = (
    "The engine gives hidden states and has no head, so the reference's head was applied to them, as your code must."
)


def _has_a_head(golden: Golden, _: Inputs) -> bool:
    facts = golden.facts
    return facts.task == "encoder" and not golden.is_seeded and bool(facts.head or golden.declared.modules)


# An encoder's classifier or pooling, with the reference's results. Its weights would make a golden large.
HEAD = Part[Head]("head", Head, wanted_by=BackendClient, applies=_has_a_head, in_file=False)


class VisibleOutputs(ModelCheck):
    """It measures, and `Limits` judges."""

    needs = (BackendClient,)
    part, needs_its_part = HEAD, False

    def record(self, reference: "Recorder") -> Head | None:
        from harness.reference.head import read_head

        if not (head := read_head(reference.path, reference.golden.facts.head)):
            return None
        answers = reference.client.by_group(reference.golden.group("text"))
        return replace(head, expected=np.concatenate([head.on_states(states) for _, states in answers]))

    def judge(self, evidence: Evidence) -> Iterator[object]:
        if evidence.golden.facts.task == "encoder":
            return _through_the_head(evidence)
        return _generated(evidence.golden, evidence.traces[0], evidence.inputs)


def _generated(golden: Golden, trace: Trace, case: Inputs) -> Iterator[object]:
    def text(tokens: Sequence[int]) -> str:
        return trace.text([token for token in tokens if token not in golden.facts.end_ids]).strip()

    own_options = trace.probes.get("production", ProbeRun()).outputs
    expected = dict(zip((entry.name for entry in golden.group("text")), case.expected, strict=False))
    rows = [
        OutputRow(
            input=golden[output.entry].text,
            reference_output=text(golden[output.entry].target[: output.limit]),
            output=text(output.tokens),
            expected=expected.get(output.entry),
        )
        for output in own_options or trace.probes.get("greedy", ProbeRun()).outputs
    ]
    effect = Effect(what="outputs", changed=sum(row.changed for row in rows), of=len(rows)) if rows else None
    whole = trace.probes.get("end-to-end", ProbeRun()).transcripts
    rows += [OutputRow(input=f"{name}, end to end", reference_output=None, output=x) for name, x in whole.items()]
    yield Outputs(rows, effect, texts=texts_of(golden, trace))
    if own_options:
        yield note("Its outputs were decoded with its own options, and the reference's greedily.")


def _through_the_head(evidence: Evidence) -> Iterator[object]:
    golden, details = evidence.golden, evidence.get(BackendDetails)
    entries, pooled = golden.group("text"), details.pooled if details else {}
    own = [pooled[name] for entry in entries if (name := f"{entry.name}, head") in pooled]
    has_own_head = len(own) == len(entries)
    # The reference's head is applied only where the artifact leaves that step to its caller, and is sound.
    leaves_the_head = not evidence.run(HEAD_PROBE).applies or not golden.group("head")
    is_sound = not any(finding.verdict.is_fault and finding.link in LINKS_IN_FILES for finding in evidence.findings)
    if not (has_own_head or (leaves_the_head and is_sound and all(entry.name in pooled for entry in entries))):
        return
    if why := evidence.missing.get(HEAD.name):
        what = f"{golden.facts.head} head" if golden.facts.head else "pooling"
        yield note(Message(f"Only hidden states were checked, and not the reference's {what}: ", why, "."))
    if not (head := golden.part(HEAD)):
        return
    inputs = [entry.text for entry in entries]
    if not head.poolings:
        yield from _by_token(golden, head, own) if has_own_head else ()
        return
    actual = np.array(own) if has_own_head else head.apply(np.array([pooled[entry.name] for entry in entries]))
    if not np.isfinite(actual).all():
        return
    if not head.labels:
        yield from _embeddings(inputs, head.expected, actual, has_own_head=has_own_head)
        return
    if len(head.labels) == 1:
        own_prompts = evidence.inputs.prompts, inputs, head.expected[:, 0], actual[:, 0]
        yield (outputs := _ranked(*_built_in_queries(golden, pooled) or own_prompts))
    else:
        yield (outputs := _labelled(evidence.inputs, inputs, head, actual))
    assert outputs.effect
    changed = f"{outputs.effect.changed} of {outputs.effect.of} {outputs.effect.what} changed."
    yield note(changed if has_own_head else f"{_HEAD_APPLIED} {changed}")


def _labelled(case: Inputs, inputs: list[str], head: Head, actual: Floats) -> Outputs:
    expected = case.expected or [None] * len(inputs)
    before, after = ([head.labels[row.argmax()] for row in scores] for scores in (head.expected, actual))
    rows = [
        OutputRow(input=text, reference_output=was, output=now, expected=wanted)
        for text, was, now, wanted in zip(inputs, before, after, expected, strict=True)
    ]
    return Outputs(rows, Effect(what="labels", changed=sum(row.changed for row in rows), of=len(rows)))


def _by_token(golden: Golden, head: Head, actual: Sequence[Floats]) -> Iterator[object]:
    """Each token's label, or the tokens that an answer starts and ends at."""

    def shown(scores: Floats) -> str:
        if golden.facts.head == ANSWERS:
            return "tokens {} to {}".format(*scores.argmax(axis=0) + 1)
        return " ".join(head.labels[label] for label in scores.argmax(axis=1))

    expected = np.split(head.expected, np.cumsum([len(each) for each in actual])[:-1])
    rows = [
        OutputRow(input=entry.text, reference_output=shown(was), output=shown(now))
        for entry, was, now in zip(golden.group("text"), expected, actual, strict=True)
    ]
    what, changed = "answers" if golden.facts.head == ANSWERS else "labellings", sum(row.changed for row in rows)
    yield Outputs(rows, Effect(what=what, changed=changed, of=len(rows)))
    yield note(f"{changed} of {len(rows)} {what} changed.")


def _built_in_queries(
    golden: Golden, own: Mapping[str, Floats]
) -> tuple[list[Prompt], list[str], Floats, Floats] | None:
    """`_ranked`'s arguments, where the artifact's own head has scored those."""
    pairs = {entry: pair for name, pair in rankings.pairs() if (entry := f"{name}, head") in own}
    if not pairs:
        return None
    unit = sketch_states(np.ones((1, SLICES))).values[0]  # an entry's sketch is its score times this
    expected = np.array([golden[name].sketch.values[0] @ unit / (unit @ unit) for name in pairs])
    return list(pairs.values()), [golden[x].text for x in pairs], expected, np.array([own[x][0] for x in pairs])


def _ranked(prompts: Sequence[Prompt], inputs: list[str], expected: Floats, actual: Floats) -> Outputs:
    """Pairs with the same first text are one query's. Where no query has two, all are ranked together."""
    queries = defaultdict(list)
    for index, prompt in enumerate(prompts):
        queries[prompt["text"] if isinstance(prompt, dict) else ""].append(index)
    groups = [group for group in queries.values() if len(group) > 1] or [list(range(len(inputs)))]
    places, changed = dict[int, tuple[int, int]](), 0
    for group in groups:
        before = sorted(group, key=lambda index: -expected[index])
        after = sorted(group, key=lambda index: -actual[index])
        moved = bool(np.abs(expected[before] - expected[after]).max() > _TIE)
        places |= {index: (before.index(index), (after if moved else before).index(index)) for index in group}
        changed += moved
    rows = [
        OutputRow(input=inputs[index], reference_output=f"place {was + 1}", output=f"place {now + 1}")
        for index, (was, now) in sorted(places.items())
    ]
    return Outputs(rows, Effect(what="rankings", changed=changed, of=len(groups)))


def _embeddings(inputs: list[str], expected: Floats, actual: Floats, *, has_own_head: bool) -> Iterator[object]:
    was, now = (x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12) for x in (expected, actual))
    cosine, rows = float((was * now).sum(axis=1).min()), []
    for index in range(len(inputs)) if len(inputs) > 1 else ():
        before, after = was @ was[index], now @ now[index]
        before[index] = after[index] = -np.inf
        nearest = after.argmax() if before.max() - before[after.argmax()] > _TIE else before.argmax()
        rows.append(OutputRow(input=inputs[index], reference_output=inputs[before.argmax()], output=inputs[nearest]))
    effect = Effect(what="nearest neighbours", changed=sum(row.changed for row in rows), of=len(rows))
    pooled = (
        "Pooled by the artifact"
        if has_own_head
        else "It gives hidden states. Pooled as the reference does, as your code must"
    )
    yield Outputs(rows, effect, cosine)
    yield note(
        f"{pooled}, the worst cosine to the reference's embedding is {cosine:.6f}, "
        f"and {effect.changed} of {effect.of} nearest neighbours changed."
    )
