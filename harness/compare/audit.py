"""Holds an engine's vocabulary and special tokens to the reference's tokenizer."""

import itertools
from collections.abc import Sequence
from typing import Any

from harness.compare.logits import quoted
from harness.compare.verdict import Finding, Verdict
from harness.trace.golden import Golden
from harness.trace.sketch import slice_edges
from harness.trace.trace import Trace

_ROLES = {"end": "end", "start": "decoder's start", "bos": "beginning", "unk": "unknown"}


def audit(trace: Trace, golden: Golden) -> Finding:
    facts = golden.facts
    if not trace.vocabulary:
        return Finding("audit", Verdict.SKIP, "the backend has no vocabulary of its own")
    edges = slice_edges(facts.tokens)
    pairs = zip(trace.vocabulary, facts.vocabulary, strict=True)
    if wrong := [index for index, (actual, expected) in enumerate(pairs) if actual != expected]:
        return Finding(
            "audit",
            Verdict.MISMATCH,
            f"the vocabulary differs from the tokenizer's in {len(wrong)} of {len(facts.vocabulary)} slices",
            f"First: among ids {edges[wrong[0]]} to {edges[wrong[0] + 1] - 1}.",
        )
    expected = {role: [token] for role, token in facts.special_ids.items()} | {"end": facts.end_ids}
    # Converters fill these two with whichever special token is at hand, and no number depends on them.
    for role in {"bos", "unk"} & set(expected):
        expected[role] += [*facts.end_ids, *facts.special_ids.values()]
    for role, token in trace.loaded.special_ids.items():
        if expected.get(role) and token not in expected[role]:
            actual = quoted(trace.piece(token)) if token >= 0 else "missing from the vocabulary"
            wanted = quoted(trace.piece(expected[role][0]))
            return Finding("audit", Verdict.MISMATCH, f"the {_ROLES[role]} token is {actual}, not {wanted}")
    # A seeded model's prompts never met a tokenizer.
    for role, index in () if golden.provenance.model == "seeded" else (("source_start", 0), ("source_end", -1)):
        added = trace.loaded.special_ids.get(role)
        if added is not None and any(entry.prompt[index] != added for entry in golden.group("text")):
            reason = f"the engine adds {quoted(trace.piece(added))} to each source, and the tokenizer does not"
            return Finding("audit", Verdict.MISMATCH, reason)
    for name, value in facts.settings.items():
        if (found := trace.loaded.settings.get(name, value)) != value:
            return Finding("audit", Verdict.MISMATCH, f"{name}: not as in the reference", _difference(value, found))
    audited = [name for name in facts.settings if name in trace.loaded.settings]
    return Finding("audit", Verdict.PASS, ", ".join([f"{facts.tokens:,} tokens", *audited]))


def compare_tokenized(golden: Golden, rows: Sequence[Sequence[int]], version: str) -> Finding:
    pairs = zip(golden.group("text"), rows, strict=True)
    if not (changed := [(entry, list(row)) for entry, row in pairs if entry.prompt != list(row)]):
        return Finding("tokenizer", Verdict.PASS, f"the same ids under transformers {version}")
    entry, row = changed[0]
    at = next(i for i, pair in enumerate(itertools.zip_longest(entry.prompt, row)) if pair[0] != pair[1])
    return Finding(
        "tokenizer",
        Verdict.MISMATCH,
        f"transformers {version} gives other ids for {len(changed)} of {len(rows)} prompts",
        f"First: {entry.name}, from token {at}: {entry.prompt[at : at + 4]} expected, {row[at : at + 4]} here.",
    )


def _difference(expected: Any, actual: Any) -> str:
    if not (isinstance(expected, list) and isinstance(actual, list)):
        return f"{expected} expected, {actual} here."
    lacking, extra = ([x for x in own if x not in other][:8] for own, other in ((expected, actual), (actual, expected)))
    return f"It lacks {lacking or 'none'}, and adds {extra or 'none'}."
