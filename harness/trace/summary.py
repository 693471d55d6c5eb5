"""Makes a trace of what a backend said of itself and what its probes gave."""

from dataclasses import replace

from harness.protocol import Loaded
from harness.trace.golden import Golden
from harness.trace.sketch import vocabulary_digests
from harness.trace.trace import ProbeRun, Trace


def trace_of(loaded: Loaded, runs: dict[str, ProbeRun], non_finite: dict[str, int], golden: Golden) -> Trace:
    facts, vocabulary = golden.facts, loaded.vocabulary
    named = {*facts.end_ids, *facts.special_ids.values(), *loaded.special_ids.values(), *loaded.end_ids}
    for entry in golden.entries:
        named.update(entry.target, entry.ids.ravel().tolist())
    named.update(*(choices.tokens for choices in golden.choices))
    for run in runs.values():
        named.update(*(output.tokens for output in run.outputs), *(s.top.tolist() for s in run.sketches.values()))
    # One vocabulary serves both sides, and has to be right for both.
    source = loaded.source_vocabulary or (vocabulary if facts.source_vocabulary else ())
    return Trace(
        loaded=replace(loaded, vocabulary=(), source_vocabulary=()),
        vocabulary=vocabulary_digests(vocabulary, facts.tokens) if vocabulary else [],
        source_vocabulary=vocabulary_digests(source, facts.source_size) if source else [],
        non_finite=non_finite,
        pieces={str(token): vocabulary[token] for token in named if 0 <= token < len(vocabulary)},
        probes=runs,
    )
