"""What a cell's users would see: its texts, or what the reference's head makes of its hidden states."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from harness.case.case import Case
from harness.report.model import Effect, OutputRow
from harness.runner.prepare import Prepared
from harness.support import cache
from harness.support.errors import HarnessError
from harness.trace import store
from harness.trace.golden import Golden
from harness.trace.head import Head, load_head
from harness.trace.sketch import Floats
from harness.trace.trace import ProbeRun, Trace
from harness.wire.jobs import FindHead
from harness.wire.messages import FailureKind

_TIE = 1e-5  # between two cosines or scores: float32 alone can turn such a pair round


@dataclass(frozen=True)
class Seen:
    outputs: list[OutputRow] = field(default_factory=list)
    effect: Effect | None = None
    worst_cosine: float | None = None
    notes: list[str] = field(default_factory=list)


def named(trace: Trace, prepared: Prepared) -> Trace:
    """Where the backend gives no vocabulary, the reference's names its tokens."""
    folder = prepared.reference.path
    if trace.pieces or not folder or not (folder / "tokenizer.json").exists():
        return trace
    from tokenizers import Tokenizer

    pieces = {str(x): piece for piece, x in Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab().items()}
    return replace(trace, pieces=pieces)


def generated(golden: Golden, trace: Trace, case: Case) -> Seen:
    def text(tokens: Sequence[int]) -> str:
        return trace.text([token for token in tokens if token not in golden.facts.end_ids]).strip()

    own_options = trace.probes.get("production", ProbeRun()).outputs
    expected = dict(zip((entry.name for entry in golden.group("text")), case.expected, strict=False))
    rows = [
        OutputRow(
            input=golden[output.entry].text,
            reference_output=text(golden[output.entry].target),
            output=text(output.tokens),
            expected=expected.get(output.entry),
        )
        for output in own_options or trace.probes.get("greedy", ProbeRun()).outputs
    ]
    effect = Effect(what="outputs", changed=sum(row.changed for row in rows), of=len(rows)) if rows else None
    whole = trace.probes.get("end-to-end", ProbeRun()).transcripts
    rows += [OutputRow(input=f"{name}, end to end", reference_output=None, output=x) for name, x in whole.items()]
    notes = ["Its outputs were decoded with its own options, and the reference's greedily."] if own_options else []
    return Seen(rows, effect, notes=notes)


async def through_the_head(golden: Golden, pooled: store.Arrays, prepared: Prepared) -> Seen:
    entries, case = golden.group("text"), prepared.reference.case
    if prepared.reference.seeded or len(pooled) < len(entries):
        return Seen()
    head = await _head(golden, prepared)
    if not isinstance(head, Head):
        what = f"{golden.facts.head} head" if golden.facts.head else "pooling"
        return Seen(notes=[f"Only hidden states were checked, and not the reference's {what}: {head}."] if head else [])
    actual, inputs = head.apply(np.array([pooled[entry.name] for entry in entries])), [entry.text for entry in entries]
    if not np.isfinite(actual).all():
        return Seen()
    if not head.labels:
        return _embeddings(inputs, head.expected, actual)
    seen = (
        _ranked(case, inputs, head.expected[:, 0], actual[:, 0])
        if len(head.labels) == 1
        else _labelled(case, inputs, head, actual)
    )
    assert seen.effect
    note = (
        "The engine gives hidden states and has no head, so the reference's head was applied to them, as your code "
        f"must. {seen.effect.changed} of {seen.effect.of} {seen.effect.what} changed."
    )
    return replace(seen, notes=[note])


async def _head(golden: Golden, prepared: Prepared) -> Head | str | None:
    """The head, why it cannot be had, or None where there is none."""
    reference = prepared.reference
    if golden.facts.head not in ("", "SequenceClassification"):
        return "the harness applies only heads for whole texts"
    if not golden.facts.head and not (reference.path and (reference.path / "modules.json").exists()):
        return None
    known = cache.entry("heads", prepared.golden_digest)

    async def find() -> str:
        try:
            path = await reference.folder()
        except HarnessError:
            return "its weights are not here"
        hub_model = None if reference.case.local else reference.case.reference.model
        job = FindHead(
            path=str(path), golden=str(prepared.golden_file.path), hub_model=hub_model, revision=reference.revision
        )
        async with reference.pool.run(reference.task(job, "reading its head")) as outcome:
            if outcome.failure and outcome.failure.kind is FailureKind.UNSUPPORTED:
                return outcome.failure.reason
            reference.value_of(outcome, "read the head of")
            cache.publish(outcome.folder / "0" / "head.safetensors", known)
        return ""

    return (not cache.has(known) and await reference.once(str(known), find)) or load_head(known)


def _labelled(case: Case, inputs: list[str], head: Head, actual: Floats) -> Seen:
    expected = case.expected or [None] * len(inputs)
    rows = [
        OutputRow(
            input=text, reference_output=head.labels[was.argmax()], output=head.labels[now.argmax()], expected=wanted
        )
        for text, was, now, wanted in zip(inputs, head.expected, actual, expected, strict=True)
    ]
    return Seen(rows, Effect(what="labels", changed=sum(row.changed for row in rows), of=len(rows)))


def _ranked(case: Case, inputs: list[str], expected: Floats, actual: Floats) -> Seen:
    """Pairs with the same first text are one query's. Where no query has two, all are ranked together."""
    queries = defaultdict(list)
    for index, prompt in enumerate(case.prompts):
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
    return Seen(rows, Effect(what="rankings", changed=changed, of=len(groups)))


def _embeddings(inputs: list[str], expected: Floats, actual: Floats) -> Seen:
    was, now = (x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12) for x in (expected, actual))
    cosine, rows = float((was * now).sum(axis=1).min()), []
    for index in range(len(inputs)) if len(inputs) > 1 else ():
        before, after = was @ was[index], now @ now[index]
        before[index] = after[index] = -np.inf
        nearest = after.argmax() if before.max() - before[after.argmax()] > _TIE else before.argmax()
        rows.append(OutputRow(input=inputs[index], reference_output=inputs[before.argmax()], output=inputs[nearest]))
    effect = Effect(what="nearest neighbours", changed=sum(row.changed for row in rows), of=len(rows))
    note = (
        f"Pooled as sentence-transformers does, the worst cosine to the reference's embedding is {cosine:.6f}, "
        f"and {effect.changed} of {effect.of} nearest neighbours changed."
    )
    return Seen(rows, effect, cosine, [note])
