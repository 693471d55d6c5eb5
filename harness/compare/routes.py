"""Judges a mixture of experts (MoE). Where rounding turns a router's tie, a token moves far more than by other noise.

An engine that can be made to take the reference's routes is held to the usual limit, and its own choices to the
reference's margins. Output that took its own routes has a wider limit, but only from a tie on.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from harness.compare.expectation import Expectation
from harness.compare.limit import ROUNDED, Limit
from harness.compare.logits import Piece, Sketches, compare_logits, place, share_of_limit
from harness.core.finding import Finding, Verdict
from harness.golden.noise import FLIPPED, position_errors, rms
from harness.golden.routes import Routes
from harness.golden.sketch import FORCED, Floats

AFTER_TIES = "after ties"  # among a finding's ratios: the share of its positions that had the wider limit
_CLEAR = 0.6  # of the limit: rounding alone reaches about half
_FEWEST_POSITIONS = 16  # for their mean error to mean anything
_WORST_TO_TYPICAL = 4  # of the noise of a router's margins


def for_own_routes(expectation: Expectation, names: Sequence[str]) -> Expectation:
    """The expectation with flipped routes in its noise, if these entries have a tie."""
    if not expectation.routes or not any(_ties(expectation, expectation.routes, name).any() for name in names):
        return expectation
    flips = math.sqrt(max(1, _flips_a_token(expectation.sharpest, expectation.routes)))

    def widened(limit: Limit) -> Limit:
        added = limit.golden.noise[FLIPPED].scaled(flips * ROUNDED.position / limit.multiples.position)
        return replace(limit, parts=(*limit.parts, added))

    same = expectation.same_weights
    return replace(
        expectation, limit=widened(expectation.limit), same_weights=same and replace(same, limit=widened(same.limit))
    )


def compare_own_routes(
    probe: str, actual: Sketches, expected: Sketches, expectation: Expectation, piece: Piece
) -> Finding:
    """As `compare_logits`, for output whose routes are not known."""
    sharp, names = compare_logits(probe, actual, expected, expectation, piece), list(actual)
    wide = for_own_routes(expectation, names)
    if (
        wide is expectation
        or sharp.verdict is Verdict.DEGENERATE
        or (sharp.verdict is Verdict.PASS and (sharp.used or 0) < _CLEAR)
    ):
        return sharp
    if (finding := compare_logits(probe, actual, expected, wide, piece)).verdict.is_fault:
        return sharp if sharp.verdict is Verdict.PASS else finding
    assert expectation.routes
    limit, forced_only = expectation.sharpest, bool(expectation.same_weights) or actual[names[0]].forced_only
    level, by_entry = limit.level(names, forced_only=forced_only), _errors(actual, expected, expectation)
    most = limit.multiples.rms * level.rms
    excused = np.concatenate(
        [_after_a_tie(by_entry[x] > most, _ties(expectation, expectation.routes, x)) for x in names]
    )
    errors = np.concatenate(list(by_entry.values()))
    before = np.where(excused, 0, errors)
    mean = float(rms(before)) * math.sqrt(len(errors) / max((~excused).sum(), _FEWEST_POSITIONS))
    typical = typical_limit(expectation, names, len(errors), forced_only)
    used = max(
        mean / most, before.max() / (limit.multiples.position * level.position), np.quantile(errors, 0.25) / typical
    )
    if sharp.verdict is Verdict.PASS:
        return replace(sharp, used=min(sharp.used or 0, max(float(used), finding.used or 0)))
    if used <= 1:
        return replace(
            finding,
            ratios=finding.ratios | {AFTER_TIES: float(excused.mean())},
            used=max(float(used), finding.used or 0),
        )
    places = [(limit.golden[name], step) for name in names for step in range(len(actual[name]))]
    reason = f"log-probabilities are off by {share_of_limit(used)} what rounding explains"
    reason += ", and no tie between experts accounts for it"
    where = f"Worst: {place(*places[int((before if before.any() else errors).argmax())])}."
    return Finding(probe, Verdict.DRIFT, reason, where, sharp.ratios, float(used))


def typical_limit(expectation: Expectation, names: Sequence[str], positions: int, forced_only: bool) -> float:
    """The limit for the lower quartile of errors. Flips move some tokens much, where a fault moves them all."""
    assert expectation.routes
    limit = expectation.sharpest
    most = limit.multiples.rms * limit.level(names, forced_only=forced_only).rms
    flipped = Limit(limit.golden, (limit.golden.noise[FLIPPED],), ROUNDED).level(names, forced_only=forced_only).rms
    flips = max(_flips_a_token(limit, expectation.routes), 1 / positions)
    return math.hypot(most, ROUNDED.rms * flipped * math.sqrt(flips))


def _errors(actual: Sketches, expected: Sketches, expectation: Expectation) -> dict[str, Floats]:
    differences = {name: actual[name].values.astype(np.float64) - expected[name].values for name in actual}
    if same := expectation.same_weights:
        return {name: np.abs(x[:, FORCED] - same.shifts([name])[:, 0]) for name, x in differences.items()}
    return {name: position_errors(x) for name, x in differences.items()}


def _ties(expectation: Expectation, routes: Routes, name: str) -> NDArray[np.bool_]:
    """For the entry's prompt before its last token, and then for each of its positions, whether it has a tie."""
    entry = expectation.golden[name]
    margins = routes.margins_of([*entry.prompt, *entry.target[:-1]])
    tied = np.asarray((margins <= expectation.sharpest.route_ties).any(axis=1))
    return np.asarray(np.r_[tied[: len(entry.prompt) - 1].any(), tied[len(entry.prompt) - 1 :]])


def _after_a_tie(is_off: NDArray[np.bool_], ties: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A flip shows at its own token, and then in all that attend to it."""
    return np.asarray(np.logical_or.accumulate(is_off & ties[1:]) | (ties[0] and is_off.any()))


def _flips_a_token(limit: Limit, routes: Routes) -> float:
    return float((routes.margins < limit.route_ties / limit.multiples.rms / _WORST_TO_TYPICAL).sum(axis=1).mean())
