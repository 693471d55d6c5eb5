"""Holds an engine's vocabulary and special tokens to the reference's tokenizer."""

from harness.compare.logits import quoted
from harness.compare.verdict import Finding, Verdict
from harness.trace.golden import Facts
from harness.trace.sketch import slice_edges
from harness.trace.trace import Trace

_ROLES = {"end": "end", "start": "decoder's start", "bos": "beginning", "unk": "unknown"}


def audit(trace: Trace, facts: Facts) -> Finding:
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
    return Finding("audit", Verdict.PASS, f"{facts.tokens:,} tokens")
