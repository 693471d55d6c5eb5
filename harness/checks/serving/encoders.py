"""An embedder on /v1/embeddings, or a reranker on /rerank: alone, in batches, and on long inputs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from harness.checks.serving.heard import refused
from harness.checks.serving.texts import SENTENCES
from harness.compare.expectation import Expectation
from harness.compare.logits import compare_logits, expected_sketches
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
from harness.core.inputs import Prompt
from harness.core.instance import Instance
from harness.golden.declared import longest_text_in
from harness.golden.golden import Golden, Input
from harness.golden.head import pool
from harness.golden.parts import Part
from harness.golden.sketch import SLICES, Floats, Sketch, sketch_states
from harness.instances.server.answers import Description, Encoded
from harness.instances.server.client import EncoderClient
from harness.instances.server.connection import InternalError, Refused
from harness.support.spelling import quoted
from harness.tokenizer.request import AWKWARD, has_marks, lacks_marks

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder

Outputs = dict[str, list[float]]  # by entry

ALONE = Probe[Outputs]("head", "single requests", sees_every_token=True)
BATCHED = Probe[Outputs]("batched", "requests with many texts", sees_every_token=True)
LONG = Probe[Outputs]("long", "long inputs", is_long=True)

_COUNT = Probe[int | None]("count")  # of the last short text's tokens, which can only explain a fault

_SHORT, _LONG = "served", "long served"  # the groups of its entries
_QUERIES = ("How tall is the lighthouse?", "When does the ferry run?")
_MOST_OWN, _BATCH = 64, 8
_POOLINGS = {"cls": "takes its first token", "mean": "takes the mean", "lasttoken": "takes its last token"}
_UNIT = 1e-2  # by which the length of a normalized vector in half precision may miss 1


@dataclass(frozen=True, kw_only=True)
class Text:
    parts: list[str]  # a text, or a query and a document
    length: float  # of the reference's output, as a vector
    pooled_otherwise: dict[str, Floats] = field(default_factory=dict)  # the direction of its sketch, by pooling


def _is_an_encoder(golden: Golden, _: object) -> bool:
    return golden.facts.task == "encoder"


TEXTS = Part[dict[str, Text]]("served texts", dict[str, Text], EncoderClient, _is_an_encoder, with_entries=True)


class Encoders(ModelCheck):
    probes = (ALONE, BATCHED, LONG)
    link = Link.MODEL
    needs = (EncoderClient,)
    part = TEXTS

    def record(self, reference: "Recorder") -> dict[str, Text]:
        from harness.tokenizer.tokenizing import token_types, tokenize

        golden, tokenizer, head = reference.golden, reference.recording.tokenizer, reference.recording.head()
        if golden.is_seeded or not head or len(head.labels) > 1 or not head.poolings or golden.facts.image_shape:
            return {}
        has_types, texts = getattr(reference.model.config, "type_vocab_size", 1) > 1, {}
        for name, group, prompt in _prompts(reference, in_pairs=bool(head.labels)):
            (ids,) = tokenize(tokenizer, [prompt], None, None)
            types = token_types(tokenizer, prompt) if has_types and isinstance(prompt, dict) else []
            item = Input(name=name, group=group, kind="head", prompt=ids, target=ids[:1], token_types=types)
            texts[name] = item, [*prompt.values()] if isinstance(prompt, dict) else [str(prompt)]
        reference.add([item for item, _ in texts.values()])
        recorded = {}
        for item, states in reference.client.by_group(
            [replace(x, kind="states", target=x.prompt) for x, _ in texts.values()]
        ):
            others = [
                x for x in _POOLINGS if [x] != list(head.poolings) and len(head.poolings) == 1 and not head.labels
            ]
            vectors = {x: replace(head, poolings=[x]).apply(pool(states)[None])[0] for x in others}
            recorded[item.name] = Text(
                parts=texts[item.name][1],
                length=float(np.linalg.norm(reference.client.heads[item.name])),
                pooled_otherwise={x: _sketch(y / np.linalg.norm(y)).values for x, y in vectors.items()},
            )
        return recorded

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        client, texts = instance[EncoderClient], golden.part(TEXTS) or {}
        short, long = ([entry.name for entry in golden.group(group)] for group in (_SHORT, _LONG))
        batches = [
            names[at : at + _BATCH]
            for _, own in itertools.groupby(short, key=lambda name: texts[name].parts[:-1])
            for names in [list(own)]
            for at in range(0, len(names), _BATCH)
        ]
        if texts:
            yield ALONE, partial(_outputs, client, texts, [[name] for name in short])
            yield _COUNT, lambda: _encoded(client, [texts[short[-1]]]).prompt_tokens
            yield BATCHED, partial(_outputs, client, texts, batches)
            yield LONG, partial(_long_outputs, client, texts, long, short[-1])

    def judge(self, evidence: Evidence) -> Iterator[object]:
        texts, said, golden = evidence.golden.part(TEXTS), evidence.get(Description), evidence.golden
        assert said
        if not texts:
            why = "the reference is neither an embedder whose files say how it pools, nor a reranker"
            advice = "Name a model with sentence-transformers' modules.json, or a classifier with one output."
            yield not_examined(ALONE.name, why, advice=advice, gap="output")
            return
        alone = _judge(ALONE, evidence, texts, said)
        yield alone
        for probe in (BATCHED, LONG):
            finding = _judge(probe, evidence, texts, said)
            if finding.verdict.is_fault and alone.verdict is Verdict.PASS:
                when = "in a batch" if probe is BATCHED else "on long inputs"
                reason = f"short texts alone are right, and {when} {finding.reason}"
                finding = replace(finding, reason=reason, link=Link.SERVING if probe is BATCHED else None)
            yield finding
        answered = [name for probe in self.probes for name in evidence.answer(probe) or {}]
        yield LongestInput(golden.longest(answered))
        for name in (x.name for x in golden.group(_LONG) if x.name not in answered and not evidence.run(LONG).skipped):
            advice = said.advice.get("long-texts", "Give it a longer context.")
            yield not_examined(
                f"an input of {golden.longest([name]):,} tokens", "it is refused", advice=advice, gap="long"
            )
        if not any(has_marks(text.parts[-1]) for text in texts.values()):
            yield out_of_scope("text in Hangul, or with combining marks", "this vocabulary is not made for it")
        if left_out := len(evidence.inputs.prompts) - sum(name.startswith("prompt") for name in texts):
            why = f"the server is asked the first {_MOST_OWN} that are of its kind, texts or pairs, and fit the model"
            yield from [out_of_scope(f"{left_out} of the prompts", why)] * evidence.inputs.own_prompts


def _prompts(reference: "Recorder", *, in_pairs: bool) -> Iterator[tuple[str, str, Prompt]]:
    """The longest has as many tokens as sentence-transformers takes, which would cut a longer one."""
    from harness.tokenizer.tokenizing import tokenize

    def length(prompt: Prompt) -> int:
        return len(tokenize(reference.recording.tokenizer, [prompt], None, None)[0])

    def of(text: str, query: str = _QUERIES[0]) -> Prompt:
        return {"text": query, "text_pair": text} if in_pairs else text

    limits = longest_text_in(Path(reference.path)), reference.recording.source.longest, reference.inputs.long_cap
    longest = min(filter(None, limits))
    own = [(n, x) for n, x in enumerate(reference.inputs.prompts, 1) if isinstance(x, dict if in_pairs else str)]
    yield from ((f"prompt {n}, as text", _SHORT, x) for n, x in own[:_MOST_OWN] if length(x) <= longest)
    is_unmade = lacks_marks(reference.recording.vocabulary)
    for text in AWKWARD:
        if text.strip() and length(of(text)) <= longest and not (is_unmade and has_marks(text)):
            yield f"the text {quoted(text)}", _SHORT, of(text)
    for n, (query, text) in enumerate(itertools.product(_QUERIES[: 1 + in_pairs], SENTENCES), 1):
        yield f"sentence {n}", _SHORT, of(text, query)
    words = " ".join(itertools.islice(itertools.cycle(SENTENCES), longest)).split()
    for most in (longest // 2, 3 * longest // 4, longest - 1):
        count = next(x for x in range(most, 0, -max(most // 256, 1)) if length(of(" ".join(words[:x]))) <= most)
        yield f"a text of up to {most} tokens", _LONG, of(" ".join(words[:count]))


def _encoded(client: EncoderClient, texts: Sequence[Text]) -> Encoded:
    client.progress()
    (*query, _), given = texts[0].parts, [text.parts[-1] for text in texts]
    return client.dialect.rerank(query[0], given) if query else client.dialect.embed(given)


def _outputs(client: EncoderClient, texts: dict[str, Text], batches: Sequence[Sequence[str]]) -> Outputs:
    outputs: Outputs = {}
    for names in batches:
        rows = _encoded(client, [texts[name] for name in names]).rows
        outputs |= {
            name: [np.nan if x is None else float(x) for x in row] for name, row in zip(names, rows, strict=True)
        }
    return outputs


def _long_outputs(client: EncoderClient, texts: dict[str, Text], long: Sequence[str], short: str) -> Outputs:
    """A server that refuses a long text does not hide that, as one that cuts it does."""
    outputs: Outputs = {}
    for name in long:
        try:
            outputs |= _outputs(client, texts, [[name]])
        except (Refused, InternalError):
            _outputs(client, texts, [[short]])  # it has to be still there
    return outputs


def _sketch(values: Floats) -> Sketch:
    return sketch_states(np.resize(values, (1, max(len(values), SLICES))))


def _judge(probe: Probe[Outputs], evidence: Evidence, texts: dict[str, Text], said: Description) -> Finding:
    outputs, expectation, width = evidence.answer(probe) or {}, evidence.expectation, evidence.golden.facts.head_outputs
    if not outputs:
        return refused(evidence, probe) or not_examined(
            probe.name, "the server refuses them", gap="long", advice=said.advice.get("long-texts", "")
        )
    for values in (x for x in outputs.values() if len(x) != width):
        reason = f"{said.title} gives {len(values)} values for a text, and the reference {width}"
        return Finding(probe.name, Verdict.MISMATCH, reason, kind=FaultKind.SHAPE)
    if not isinstance(expectation, Expectation):
        return skipped(probe.name, SkipCause.EARLIER_STEP, expectation.reason)
    findings = []
    for reading in _readings({name: np.array(x) for name, x in outputs.items()}, texts, evidence.golden):
        sketches = {name: _sketch(values) for name, values in reading.items()}
        findings.append(
            compare_logits(probe.name, sketches, expected_sketches(expectation.golden, sketches), expectation, str)
        )
    finding = min(findings, key=lambda each: each.used or np.inf)
    if finding.verdict is not Verdict.DRIFT:
        return finding
    finding = replace(
        finding,
        reason=str(finding.reason).replace(
            "the outputs of its pooling or head", "its scores" if width == 1 else "its embeddings"
        ),
    )
    count, due = evidence.answer(_COUNT), len(evidence.golden.group(_SHORT)[-1].prompt)
    if count not in (None, due):
        where = f"{finding.where} It counts {count} tokens in an input for which the reference has {due}."
        return replace(finding, where=where, advice=said.advice.get("pairs" if width == 1 else "tokenizer", ""))
    if pooling := _other_pooling(outputs, texts, expectation.golden):
        reason = f"{said.title} pools in another way than the reference: it {_POOLINGS[pooling]}"
        return replace(finding, reason=reason, kind=FaultKind.SERVER, advice=said.advice.get("pooling", ""))
    return finding


def _readings(outputs: dict[str, Floats], texts: dict[str, Text], golden: Golden) -> Iterator[dict[str, Floats]]:
    """Servers normalize each embedding, and some give a score's sigmoid. Neither changes a ranking."""
    yield outputs
    rows = np.array(list(outputs.values()))
    if rows.shape[1] == 1 and ((rows > 0) & (rows < 1)).all():
        yield {name: np.log(x / (1 - x)) for name, x in outputs.items()}
    elif not golden.facts.head_normalizes and np.allclose(np.linalg.norm(rows, axis=1), 1, atol=_UNIT):
        yield {name: x * texts[name].length for name, x in outputs.items()}


def _other_pooling(outputs: Outputs, texts: dict[str, Text], golden: Golden) -> str:
    """The pooling with which the reference gives these embeddings, if it comes clearly nearer than its own."""
    own = np.vstack([_sketch(np.array(x) / np.linalg.norm(x)).values for x in outputs.values()])
    wanted = np.vstack([golden[name].sketch.values / texts[name].length for name in outputs])
    errors = {
        pooling: np.linalg.norm(own - np.vstack([texts[name].pooled_otherwise[pooling] for name in outputs]))
        for pooling in texts[next(iter(outputs))].pooled_otherwise
    }
    return next((x for x in sorted(errors, key=errors.__getitem__) if 3 * errors[x] < np.linalg.norm(own - wanted)), "")
