"""What a cell's users would see: its texts, or what the reference's head makes of its hidden states."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from harness.case.case import Case
from harness.report.model import Effect, OutputRow
from harness.runner.environments import base_environment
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
_HEAD_APPLIED = (
    "The engine gives hidden states and has no head, so the reference's head was applied to them, as your code must."
)


@dataclass(frozen=True)
class Outputs:
    rows: list[OutputRow] = field(default_factory=list)
    effect: Effect | None = None
    worst_cosine: float | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def measures(self) -> dict[str, float]:
        """By the keys of a case's `limits`."""
        changed = {"changed_outputs": self.effect.changed / self.effect.of} if self.effect and self.effect.of else {}
        return changed | ({} if self.worst_cosine is None else {"min_cosine": self.worst_cosine})


def with_token_names(trace: Trace, prepared: Prepared) -> Trace:
    """Where the backend gives no vocabulary, the reference's names its tokens."""
    folder = prepared.reference.path
    if trace.pieces or not folder or not (folder / "tokenizer.json").exists():
        return trace
    from tokenizers import Tokenizer

    pieces = {str(x): piece for piece, x in Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab().items()}
    return replace(trace, pieces=pieces)


async def outputs_of(golden: Golden, trace: Trace, pooled: store.Arrays, prepared: Prepared) -> Outputs:
    if golden.facts.task == "encoder":
        return await _through_the_head(golden, pooled, prepared)
    return _generated(golden, trace, prepared.reference.case)


def _generated(golden: Golden, trace: Trace, case: Case) -> Outputs:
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
    notes = ["Its outputs were decoded with its own options, and the reference's greedily."] if own_options else []
    return Outputs(rows, effect, notes=notes)


async def _through_the_head(golden: Golden, pooled: store.Arrays, prepared: Prepared) -> Outputs:
    entries, case = golden.group("text"), prepared.reference.case
    own = [pooled[name] for entry in entries if (name := f"{entry.name}, head") in pooled]
    has_own_head = len(own) == len(entries)
    if prepared.reference.seeded or not (has_own_head or all(entry.name in pooled for entry in entries)):
        return Outputs()
    head = await _head(golden, prepared)
    if not isinstance(head, Head):
        what = f"{golden.facts.head} head" if golden.facts.head else "pooling"
        note = f"Only hidden states were checked, and not the reference's {what}: {head}."
        return Outputs(notes=[note] if head else [])
    inputs = [entry.text for entry in entries]
    actual = np.array(own) if has_own_head else head.apply(np.array([pooled[entry.name] for entry in entries]))
    if not np.isfinite(actual).all():
        return Outputs()
    if not head.labels:
        return _embeddings(inputs, head.expected, actual, has_own_head=has_own_head)
    if len(head.labels) == 1:
        outputs = _ranked(case, inputs, head.expected[:, 0], actual[:, 0])
    else:
        outputs = _labelled(case, inputs, head, actual)
    assert outputs.effect
    changed = f"{outputs.effect.changed} of {outputs.effect.of} {outputs.effect.what} changed."
    return replace(outputs, notes=[changed if has_own_head else f"{_HEAD_APPLIED} {changed}"])


async def _head(golden: Golden, prepared: Prepared) -> Head | str | None:
    """The head, why it cannot be had, or None where there is none."""
    reference = prepared.reference
    if not golden.facts.head and not (reference.path and (reference.path / "modules.json").exists()):
        return None
    path = cache.result("heads", prepared.golden_digest, base_environment().identity)
    if not cache.has(path):
        try:
            source = await reference.folder()
        except HarnessError:
            return "its weights are not here"
        job = FindHead(path=str(source), golden=str(prepared.golden_file.path))
        failure = await reference.cached(
            path, await reference.task_on_weights(job, "reading its head"), "head.safetensors"
        )
        if failure and failure.kind is FailureKind.UNSUPPORTED:
            return failure.reason
        reference.raise_for(failure, "read the head of")
    return load_head(path)


def _labelled(case: Case, inputs: list[str], head: Head, actual: Floats) -> Outputs:
    expected = case.expected or [None] * len(inputs)
    before, after = ([head.labels[row.argmax()] for row in scores] for scores in (head.expected, actual))
    rows = [
        OutputRow(input=text, reference_output=was, output=now, expected=wanted)
        for text, was, now, wanted in zip(inputs, before, after, expected, strict=True)
    ]
    return Outputs(rows, Effect(what="labels", changed=sum(row.changed for row in rows), of=len(rows)))


def _ranked(case: Case, inputs: list[str], expected: Floats, actual: Floats) -> Outputs:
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
    return Outputs(rows, Effect(what="rankings", changed=changed, of=len(groups)))


def _embeddings(inputs: list[str], expected: Floats, actual: Floats, *, has_own_head: bool) -> Outputs:
    was, now = (x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12) for x in (expected, actual))
    cosine, rows = float((was * now).sum(axis=1).min()), []
    for index in range(len(inputs)) if len(inputs) > 1 else ():
        before, after = was @ was[index], now @ now[index]
        before[index] = after[index] = -np.inf
        nearest = after.argmax() if before.max() - before[after.argmax()] > _TIE else before.argmax()
        rows.append(OutputRow(input=inputs[index], reference_output=inputs[before.argmax()], output=inputs[nearest]))
    effect = Effect(what="nearest neighbours", changed=sum(row.changed for row in rows), of=len(rows))
    pooler = "the artifact itself" if has_own_head else "sentence-transformers"
    note = (
        f"Pooled as {pooler} does, the worst cosine to the reference's embedding is {cosine:.6f}, "
        f"and {effect.changed} of {effect.of} nearest neighbours changed."
    )
    return Outputs(rows, effect, cosine, [note])
