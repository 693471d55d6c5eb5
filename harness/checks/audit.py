"""Holds all that a variant's own files decide to the reference: vocabularies, special tokens and finite weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from harness.backends.client import BackendClient
from harness.core.check import Evidence, FileCheck
from harness.core.finding import FaultKind, Finding, Link, Probe, SkipCause, Verdict, skipped
from harness.core.trace import Trace, trace_of
from harness.golden.golden import Facts, Golden
from harness.golden.sketch import slice_edges
from harness.protocol import Loaded
from harness.support.spelling import quoted
from harness.weights.inspection import Inspection

if TYPE_CHECKING:
    from harness.sources.recorded import Files

_ROLES = {"end": "EOS", "start": "decoder's start", "bos": "BOS", "unk": "unknown"}
_ADDED_AT = {"source_start": 0, "source_end": -1}


@dataclass(frozen=True)
class Contents:
    """What an artifact's files say of its vocabulary, special tokens and types, read without loading it."""

    name: str
    loaded: Loaded | None
    has_own_files: bool


class Audit(FileCheck):
    """It audits what each rank of a backend has loaded, and otherwise what can be read from the files."""

    probes = (Probe[None]("audit", "the audit of its vocabulary", required=False),)
    link = Link.SETTINGS

    async def ask(self, files: "Files") -> Contents:
        return Contents(files.artifact.path.name, files.artifact.contents(), files.has_own_files)

    def judge(self, evidence: Evidence) -> list[Finding]:
        golden, contents = evidence.golden, evidence.get(Contents)
        non_finite = (evidence.get(Inspection) or Inspection()).non_finite
        if BackendClient in evidence.offers:
            traces = [replace(trace, non_finite=trace.non_finite | non_finite) for trace in evidence.traces]
        else:
            traces = [trace_of(contents.loaded, {}, non_finite, golden)] if contents and contents.loaded else []
        audits = [audit(trace, golden) for trace in traces]
        return max(audits, key=lambda findings: sum(finding.verdict.is_fault for finding in findings), default=[])


def audit(trace: Trace, golden: Golden) -> list[Finding]:
    """One finding for each thing that is wrong, or else one that says what was checked."""
    facts = golden.facts
    tokens = [*_vocabularies(trace, facts), *_special_tokens(trace, facts), *_added_tokens(trace, golden)]
    problems = [*_weights(trace), *tokens, *_settings(trace, facts), *map(_mismatch, trace.loaded.defects)]
    if problems:
        return problems
    if facts.image_shape:
        return [Finding("audit", Verdict.PASS, "its weights are finite")]
    if not trace.vocabulary:
        return [skipped("audit", SkipCause.ENGINE, "the backend does not give its vocabulary")]
    audited = [name for name in facts.settings if name in trace.loaded.settings]
    return [Finding("audit", Verdict.PASS, ", ".join([f"{facts.tokens:,} tokens", *audited]))]


def _mismatch(reason: str, where: str = "") -> Finding:
    return Finding("audit", Verdict.MISMATCH, reason, where, kind=FaultKind.FILES)


def _weights(trace: Trace) -> Iterator[Finding]:
    if trace.non_finite:
        name, count = next(iter(trace.non_finite.items()))
        others = f", and more in {len(trace.non_finite) - 1} other tensors" if len(trace.non_finite) > 1 else ""
        reason = f"stored weights are not finite: {count:,} in {name}{others}"
        yield Finding("audit", Verdict.DEGENERATE, reason, kind=FaultKind.FILES, link=Link.WEIGHTS)


def _vocabularies(trace: Trace, facts: Facts) -> Iterator[Finding]:
    sides = [
        ("vocabulary", trace.vocabulary, facts.vocabulary, facts.tokens),
        ("source vocabulary", trace.source_vocabulary, facts.source_digests, facts.source_size),
    ]
    for name, actual, expected, size in sides:
        if wrong := [index for index, digest in enumerate(actual) if digest != expected[index]]:
            edges = slice_edges(size)
            yield _mismatch(
                f"the {name} differs from the tokenizer's in {len(wrong)} of {len(expected)} ranges of ids",
                f"First: among ids {edges[wrong[0]]} to {edges[wrong[0] + 1] - 1}.",
            )


def _special_tokens(trace: Trace, facts: Facts) -> Iterator[Finding]:
    if trace.vocabulary and trace.vocabulary != facts.vocabulary and -1 in trace.loaded.special_ids.values():
        return  # they went missing along with the vocabulary
    expected = {role: [token] for role, token in facts.special_ids.items()} | {"end": facts.end_ids}
    # Converters fill these two with whichever special token is at hand, and no number depends on them.
    for role in {"bos", "unk"} & set(expected):
        expected[role] += [*facts.end_ids, *facts.special_ids.values()]
    for role, token in trace.loaded.special_ids.items():
        if role in _ROLES and expected.get(role) and token not in expected[role]:
            actual = quoted(trace.piece(token)) if token >= 0 else "missing from the vocabulary"
            finding = _mismatch(f"the {_ROLES[role]} token is {actual}, not {quoted(trace.piece(expected[role][0]))}")
            yield replace(finding, moves_numbers=role == "start")
            return
    if trace.loaded.end_ids and set(trace.loaded.end_ids) != set(facts.end_ids):
        actual, wanted = (
            ", ".join(quoted(trace.piece(x)) for x in ids) for ids in (trace.loaded.end_ids, facts.end_ids)
        )
        yield _mismatch(f"the EOS tokens are {actual}, not {wanted}")


def _added_tokens(trace: Trace, golden: Golden) -> Iterator[Finding]:
    if golden.is_seeded:
        return  # a seeded model's prompts never met a tokenizer
    for role, index in _ADDED_AT.items():
        added = trace.loaded.special_ids.get(role)
        if added is not None and any(entry.prompt[index] != added for entry in golden.group("text")):
            yield _mismatch(f"the engine adds {quoted(trace.piece(added))} to each source, and the tokenizer does not")


def _settings(trace: Trace, facts: Facts) -> Iterator[Finding]:
    for name, value in facts.settings.items():
        if (found := trace.loaded.settings.get(name, value)) != value:
            yield _mismatch(f"{name}: not as in the reference", _difference(value, found))


def _difference(expected: Any, actual: Any) -> str:
    if not (isinstance(expected, list) and isinstance(actual, list)):
        return f"{expected} expected, {actual} here."
    lacking, extra = ([x for x in own if x not in other][:8] for own, other in ((expected, actual), (actual, expected)))
    return f"It lacks {lacking or 'none'}, and adds {extra or 'none'}."
