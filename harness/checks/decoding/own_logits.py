"""Holds generated tokens to the engine's own logits. That still works once they have left the reference's."""

import itertools
from collections.abc import Sequence

import numpy as np

from harness.compare.expectation import Expectation
from harness.compare.limit import float32_limit
from harness.core.finding import FaultKind, Finding, Verdict
from harness.core.trace import Output, Trace
from harness.golden.sketch import TOP_COLUMNS
from harness.support.spelling import quoted

# The same requests in a batch, alone, and through each of the engine's code paths.
_SAME_REQUESTS = ("random", "single", "forward", "cached", "prefill")
# docs/figures.md has how far behind the tokens of sound cells fall.
GAP_MULTIPLE = 2
LEAST_SHARE_OF_A_TIE = 0.1  # code paths that agreed on these requests may round differently on others


def _most_behind(trace: Trace, expectation: Expectation) -> float:
    """How far, in nats, a generated token may be behind the engine's best."""
    exact, tie = float32_limit(expectation.golden).token_tie, expectation.sharpest.token_tie
    if trace.loaded.computed == "float32":
        return exact
    if list(trace.loaded.modes) == ["forward"]:
        return tie  # it generates by a code path that cannot be measured
    return max(exact, LEAST_SHARE_OF_A_TIE * tie, min(tie, GAP_MULTIPLE * _gap_between_code_paths(trace)))


def compare_with_own_logits(probe: str, outputs: Sequence[Output], trace: Trace, expectation: Expectation) -> Finding:
    most = _most_behind(trace, expectation)
    steps = [(x, next((i for i, gap in enumerate(x.behind) if not gap <= most), None)) for x in outputs]
    if not (wrong := [(output, step) for output, step in steps if step is not None]):
        worst = max((gap for output in outputs for gap in output.behind), default=0)
        return Finding(probe, Verdict.PASS, ratios={"own logits": worst / most})
    output, step = wrong[0]
    reason = f"{len(wrong)} of {len(outputs)} outputs have a token that is not the engine's own best"
    gap = f"{output.behind[step]:.3g} lower in log-probability (limit {most:.3g})"
    where = f"First: {output.entry}, token {step + 1}: {quoted(trace.piece(output.tokens[step]))} is {gap}."
    return Finding(probe, Verdict.MISMATCH, reason, where, kind=FaultKind.TOKENS)


def _gap_between_code_paths(trace: Trace) -> float:
    """The most that the margin between the best token and another changes from one path to the next."""
    runs = [trace.probes[name].sketches for name in _SAME_REQUESTS if name in trace.probes]
    gaps = [0.0]
    for first, second in itertools.combinations(runs, 2):
        for name in first.keys() & second.keys():
            if not first[name].forced_only and not second[name].forced_only:
                difference = (first[name].values - second[name].values)[:, TOP_COLUMNS]
                gaps.append(float(np.abs(difference - difference[:, :1]).max()))
    return max(gaps)
