"""Holds teacher-forced log-probabilities to their limit."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from harness.compare.expectation import Expectation, SameWeights
from harness.compare.limit import Limit
from harness.core.finding import Finding, Verdict
from harness.golden.golden import Entry, Golden
from harness.golden.noise import fold, position_errors, rms
from harness.golden.sketch import FORCED, LOG_PROBABILITIES, REST, SUMS, Floats, Sketch, slice_edges
from harness.support.spelling import quoted

Sketches = Mapping[str, Sketch]
Piece = Callable[[int], str]

_MEASURES = {
    "rms": "log-probabilities are",
    "position": "log-probabilities at one position are",
    "slice": "log-probabilities in one part of the vocabulary are",
    "rounded": "against the reference with rounded weights, log-probabilities are",
}
_OF_STATES = {measure: text.replace("log-probabilities", "hidden states") for measure, text in _MEASURES.items()}
_OF_STATES["slice"] = "some dimensions of the hidden states are"


def expected_sketches(golden: Golden, like: Sketches) -> dict[str, Sketch]:
    """The golden's sketches, in the form that the engine's have."""
    expected = {}
    for name, actual in like.items():
        entry = golden[name]
        score = entry.sketch.values[:, :1] + entry.inside[:, None]
        expected[name] = Sketch(score, actual.top) if actual.forced_only else entry.sketch
    return expected


def not_finite(probe: str, actual: Sketches, golden: Golden) -> Finding | None:
    places = [(golden[name], step) for name, sketch in actual.items() for step in range(len(sketch))]
    broken = np.concatenate([~np.isfinite(sketch.values).all(axis=1) for sketch in actual.values()])
    if not broken.any():
        return None
    subject = "logits" if places[0][0].kind == "logits" else "hidden states"
    reason = f"{subject} are not finite at {broken.sum()} of {len(places)} positions"
    return Finding(probe, Verdict.DEGENERATE, reason, f"First: {place(*places[broken.argmax()])}.")


def compare_logits(probe: str, actual: Sketches, expected: Sketches, expectation: Expectation, piece: Piece) -> Finding:
    golden, names, limit, same_weights = expectation.golden, list(actual), expectation.limit, expectation.same_weights
    places = [(golden[name], step) for name in names for step in range(len(actual[name]))]
    states = golden[names[0]].kind != "logits"
    values = np.concatenate([actual[name].values for name in names]).astype(np.float64)
    wanted = np.concatenate([expected[name].values for name in names])
    if broken := not_finite(probe, actual, golden):
        return broken

    forced_only = values.shape[1] == 1
    level, difference = limit.level(names, forced_only=forced_only), values - wanted
    errors = position_errors(difference)
    ratios = {"rms": float(rms(errors)) / level.rms, "position": float(errors.max()) / level.position}
    multiples = vars(limit.multiples) | {"rounded": expectation.sharpest.multiples.rms}
    worst = int(errors.argmax())
    where = _worst_token(*places[worst], values[worst], wanted[worst], piece)
    if not forced_only:
        slices = rms(difference[:, SUMS], axis=0) / level.slices
        ratios["slice"] = float(slices.max())
    if same_weights:
        ratios["rounded"] = _against_same_weights(difference, names, same_weights)

    shares = {measure: ratio / multiples[measure] for measure, ratio in ratios.items()}
    used = max(shares.values())
    if same_weights and (used <= 1 or shares["rounded"] > 1):
        used = shares["rounded"]  # the others are mostly the weights' own rounding, which is as it should be
    if used <= 1:
        if wrong := _wrong_top_token(actual, limit, piece):
            return Finding(probe, Verdict.MISMATCH, "a top token is not the reference's", wrong, ratios, used)
        reason = "forced token's score only" if forced_only else ""
        return Finding(probe, Verdict.PASS, reason, ratios=ratios, used=used)
    measure = next(x for x in ("rounded", *shares) if not shares.get(x, 0) <= 1)
    if measure == "slice":
        edges, index = slice_edges(golden.facts.embedding_width if states else golden.facts.width), int(slices.argmax())
        where = f"Worst: {'dimensions' if states else 'ids'} {edges[index]} to {edges[index + 1] - 1}."
    if measure == "rounded" and same_weights:
        # Only the forced token's score is known for the reference with rounded weights.
        due = wanted[:, FORCED] + same_weights.shifts(names)[:, 0]
        worst = int(np.abs(values[:, FORCED] - due).argmax())
        where = _worst_token(*places[worst], values[worst, :1], due[worst : worst + 1], piece)
    subject = (_OF_STATES if states else _MEASURES)[measure]
    if golden[names[0]].kind == "head":
        subject, where = "the outputs of its pooling or head are", f"Worst: {input_name(places[worst][0].name)}."
    reason = f"{subject} off by {share_of_limit(used)} what rounding explains"
    return Finding(probe, Verdict.DRIFT, reason, where, ratios, used)


def place(entry: Entry, step: int) -> str:
    return f"{input_name(entry.name)}, token {step + 1}"


def input_name(name: str) -> str:
    """A golden's name for an entry, in words."""
    name = re.sub(r"^long (\d+)", r"a long random input of \1 tokens", name)
    return (
        re.sub(r"^(random|short) ", "random input ", name).replace(", pooled", ", pooled output").removesuffix(", head")
    )


def share_of_limit(used: float | None) -> str:
    """An error as messages and the page give it: a share within the limit, and a multiple beyond."""
    if used is None:
        return ""
    return f"{used:.0%}" if used <= 1 else times(used)


def times(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):,.0f}×" if 100 <= ratio < 1e9 else f"{ratio:.3g}×"


def _against_same_weights(difference: Floats, names: list[str], same_weights: SameWeights) -> float:
    shifts, limit = same_weights.shifts(names), same_weights.limit
    forced = float(rms(difference[:, FORCED] - shifts[:, 0])) / limit.level(names, forced_only=True).rms
    if difference.shape[1] == 1:
        return forced
    return max(forced, float(rms(fold(difference)[:, 1] - shifts[:, 1]) / rms(limit.level(names).slices)))


def _wrong_top_token(actual: Sketches, limit: Limit, piece: Piece) -> str:
    """Finds a winner that the sketch cannot see, such as a row of padding."""
    tie = limit.tie(list(actual))
    for name, sketch in actual.items():
        entry = limit.golden[name]
        for step in np.flatnonzero((sketch.top != entry.sketch.top) & (sketch.top >= 0)).tolist():
            if entry.margin(step, token := int(sketch.top[step])) > tie:
                wanted = quoted(piece(int(entry.sketch.top[step])))
                return f"First: {place(entry, step)}: {wanted} expected, {quoted(piece(token))} here."
    return ""


def _worst_token(entry: Entry, step: int, actual: Floats, expected: Floats, piece: Piece) -> str:
    if entry.kind != "logits":
        return f"Worst: {place(entry, step)}, {quoted(piece(entry.target[step]))}."
    column = int(np.abs(actual - expected)[LOG_PROBABILITIES][:REST].argmax())
    token = entry.target[step] if column == FORCED else int(entry.ids[step, column - 1])
    digits = 2 if abs(actual[column] - expected[column]) > 0.05 else 6
    return (
        f"Worst: {place(entry, step)}: the log-probability of {quoted(piece(token))} is "
        f"{actual[column]:.{digits}f}, and should be {expected[column]:.{digits}f}."
    )
