"""The part of a trace that a reader wants to see, kept in the report so that it can be drawn again."""

import itertools
from collections.abc import Sequence

import numpy as np

from harness.compare.expectation import Expectation
from harness.compare.logits import expected_sketches, place
from harness.core.check import Evidence
from harness.core.trace import ProbeRun, Trace, first_difference
from harness.golden.golden import Golden
from harness.golden.noise import position_errors
from harness.golden.sketch import FORCED, Floats
from harness.report.exhibits import ErrorPlot, Position, Texts

_MOST_POINTS = 400
_MOST_TEXTS = 8
_MOST_PROMPT = 300  # characters
_WORST_POSITIONS = 3
_TOP_TOKENS = 3


def error_plot(evidence: Evidence) -> ErrorPlot | None:
    """The errors of the probe that came closest to its limit, or went farthest past it."""
    expectation, trace = evidence.expectation, evidence.traces[0]
    measured = [x for x in evidence.findings if x.probe and x.used is not None and evidence.run(x.probe).sketches]
    if not (measured and isinstance(expectation, Expectation)):
        return None
    probe = max(measured, key=lambda finding: finding.used or 0).subject
    golden, sketches, limit = expectation.golden, trace.probes[probe].sketches, expectation.sharpest
    expected, forced_only = expected_sketches(golden, sketches), next(iter(sketches.values())).forced_only
    difference = np.concatenate([sketches[name].values - expected[name].values for name in sketches])
    errors, has_top = position_errors(difference), next(iter(sketches.values())).top[0] >= 0
    if expectation.same_weights:
        # The verdict is against the reference with the same weights, of which only the forced token is known.
        errors = np.abs(difference[:, FORCED] - expectation.same_weights.shifts(list(sketches))[:, 0])
        forced_only, has_top = True, False
    places = [(golden[name], step) for name in sketches for step in range(len(sketches[name]))]
    worst = []
    for entry, step in (places[index] for index in np.argsort(-errors)[: _WORST_POSITIONS if has_top else 0]):
        wanted, actual = entry.sketch.values[step], sketches[entry.name].values[step]
        tokens = [(trace.piece(int(entry.ids[step, k])), wanted[1 + k], actual[1 + k]) for k in range(_TOP_TOKENS)]
        top = trace.piece(int(sketches[entry.name].top[step]))
        worst.append(Position(place=place(entry, step), tokens=tokens, top=top))
    return ErrorPlot(
        probe=probe,
        errors=points_to_plot(errors),
        limit=limit.multiples.position * limit.level(list(sketches), forced_only=forced_only).position,
        worst=worst,
    )


def points_to_plot(errors: Sequence[float] | Floats) -> list[float]:
    """The worst of each stretch of positions, so that no fault falls between two points."""
    stretches = np.array_split(np.asarray(errors), min(len(errors), _MOST_POINTS))
    return [float(f"{stretch.max():.3g}") for stretch in stretches]


def texts_of(golden: Golden, trace: Trace) -> list[Texts]:
    """The greedy outputs beside the reference's, with the differing ones first."""

    def pieces(tokens: Sequence[int]) -> list[str]:
        # A character may be spread over several tokens. It stands with the one that completes it.
        texts = [trace.text(tokens[:count]).rstrip("\ufffd") for count in range(len(tokens) + 1)]
        return [after[len(before) :] for before, after in itertools.pairwise(texts)]

    outputs = trace.probes.get("greedy", ProbeRun()).outputs
    texts = []
    for output in sorted(outputs, key=lambda x: x.tokens == golden[x.entry].target)[:_MOST_TEXTS]:
        entry, step = golden[output.entry], first_difference(output, golden)
        target = entry.target[: output.limit]
        if step is None and output.tokens != target:
            step = min(len(output.tokens), len(target))
        prompt = entry.text if len(entry.text) <= _MOST_PROMPT else entry.text[:_MOST_PROMPT] + "…"
        texts.append(Texts(prompt=prompt, expected=pieces(target), actual=pieces(output.tokens), parts_at=step))
    return texts
