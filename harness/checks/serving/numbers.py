"""Holds a server's few top log-probabilities to the golden's, or to its own on another occasion."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.checks.serving.texts import RequestTexts, texts_in
from harness.compare.expectation import Expectation
from harness.compare.limit import EXACT, Limit
from harness.compare.logits import place, share_of_limit
from harness.compare.quality import Quality, quality_of
from harness.compare.routes import for_own_routes, typical_limit
from harness.core.finding import Finding, Sharpness, Verdict
from harness.golden.golden import Entry, Golden
from harness.golden.noise import rms
from harness.golden.sketch import FORCED, REST, TOP_COLUMNS, kl_divergence
from harness.instances.server.answers import UNREADABLE, Answer, Positions, Step, Token
from harness.support.spelling import quoted

_FEW_LISTED = 10  # the mean error of fewer is as uneven as a single token's


@dataclass(frozen=True)
class Listing:
    """One position, as it should be and as it is. A token that one side does not list lies below that side's floor."""

    place: str
    expected: Mapping[Token, float]
    expected_floor: float
    actual: Mapping[Token, float]
    actual_floor: float

    def differences(self) -> Iterator[tuple[Token, float, float]]:
        """Each token with its two values. For one that only one side lists, the least difference that is possible."""
        for token, value in self.actual.items():
            if token in self.expected or not value <= self.expected_floor:
                yield token, self.expected.get(token, self.expected_floor), value
        for token, wanted in self.expected.items():
            if token not in self.actual and wanted > self.actual_floor:
                yield token, wanted, self.actual_floor

    @property
    def error(self) -> float:
        return float(rms(np.array([value - wanted for _, wanted, value in self.differences()] or [0.0])))


def against_golden(positions: Positions, golden: Golden) -> list[Listing]:
    listings = [_listing(golden[name], at, step, golden) for name in positions for at, step in positions[name].items()]
    return [listing for listing in listings if listing.actual]


def against_itself(pairs: Sequence[tuple[Answer, Answer]]) -> list[Listing]:
    listings = []
    for number, (first, second) in enumerate(pairs, 1):
        for at, (before, after) in enumerate(zip(first.steps, second.steps, strict=False), 1):
            if before.top and after.top:
                listings.append(between(f"request {number}, token {at}", before, after))
            if before.token != after.token or UNREADABLE in str(before.token):
                break
    return listings


def between(where: str, before: Step, after: Step) -> Listing:
    expected, actual = ({x: y for x, y in step.top.items() if _is_one_token(x)} for step in (before, after))
    return Listing(where, expected, _floor(before), actual, _floor(after))


def between_occasions(
    probe: str, listings: Sequence[Listing], names: Sequence[str], expectation: Expectation
) -> Finding:
    """As `judge_listings`, where both sides are the server's, and so both are rounded."""
    return judge_listings(probe, listings, names, replace(expectation, limit=expectation.limit.between_cells()))


def judge_listings(probe: str, listings: Sequence[Listing], names: Sequence[str], expectation: Expectation) -> Finding:
    """`names` are the entries whose noise these positions have."""
    errors = np.array([listing.error for listing in listings])
    if broken := [x for x in listings if any(math.isnan(value) or value == math.inf for value in x.actual.values())]:
        reason = f"log-probabilities are not numbers at {len(broken)} of {len(listings)} positions"
        return Finding(probe, Verdict.DEGENERATE, reason, f"First: {broken[0].place}.")
    few = max(len(listing.actual) for listing in listings) < _FEW_LISTED
    limit = for_own_routes(expectation, names).limit
    level = limit.level(names, forced_only=few)
    ratios = {"rms": float(rms(errors)) / level.rms, "position": float(errors.max()) / level.position}
    used = max(ratios["rms"] / limit.multiples.rms, ratios["position"] / limit.multiples.position)
    if expectation.routes:
        used = max(used, float(np.quantile(errors, 0.25)) / typical_limit(expectation, names, len(errors), few))
    hides_below = limit.multiples.rms * limit.level(names).rms
    sharpness = Sharpness(hides_below, is_exact=limit.multiples == EXACT, too_wide=expectation.too_wide)
    size = f"{float(rms(errors)):.2g} nats RMS"
    if used <= 1:
        return Finding(
            probe, Verdict.PASS, f"{size} over {len(errors)} positions", ratios=ratios, used=used, sharpness=sharpness
        )
    worst = listings[int(errors.argmax())]
    token, wanted, value = max(worst.differences(), key=lambda each: abs(each[2] - each[1]))
    digits = 2 if abs(value - wanted) > 0.05 else 6
    known = texts_in(limit.golden)
    where = (
        f"Worst: {worst.place}: the log-probability of {quoted(text_of(token, known))} is "
        f"{'' if token in worst.actual else 'below '}{value:.{digits}f}, "
        f"and should be {'' if token in worst.expected else 'below '}{wanted:.{digits}f}."
    )
    reason = f"log-probabilities are off by {size}, which is {share_of_limit(used)} what rounding explains"
    return Finding(probe, Verdict.DRIFT, reason, where, ratios, used, sharpness=sharpness)


def position_limit(limit: Limit, names: Sequence[str]) -> float:
    return limit.multiples.position * limit.level(names).position


def quality_of_positions(positions: Positions, golden: Golden) -> Quality | None:
    """KL is a lower bound: a likely token that the server does not list is put at its floor, and the rest are one."""
    sequences = []
    for entry in (golden[name] for name in positions if positions[name]):
        rows = []
        for at, step in positions[entry.name].items():
            listing, wanted = _listing(entry, at, step, golden), entry.target[at]
            pairs = [(due, value) for token, due, value in listing.differences() if token in listing.expected]
            first, second = np.exp(np.array(pairs).reshape(-1, 2)).T
            first, second = (np.maximum(np.r_[x, 1 - x.sum()], 1e-9) for x in (first, second))
            key = wanted if isinstance(step.token, int) else texts_in(golden).piece(wanted)
            best = max(step.top, key=step.top.__getitem__)
            kl = float(kl_divergence(np.log(first), np.log(second)))
            rows.append([kl, best != key, -step.top.get(key, listing.actual_floor), -entry.sketch.values[at, FORCED]])
        sequences.append(np.array(rows))
    is_finite = sequences and all(np.isfinite(each).all() for each in sequences)
    return quality_of(sequences, on_text=False) if is_finite else None


def text_of(token: Token, known: RequestTexts) -> str:
    return token if isinstance(token, str) else known.piece(token)


def _listing(entry: Entry, at: int, step: Step, golden: Golden) -> Listing:
    # A server's numbers count the vocabulary's padding too.
    inside = float(entry.inside[at])
    values = entry.sketch.values[at].astype(np.float64) + inside
    floor = math.log(math.exp(values[REST]) + max(-math.expm1(inside), 1e-300))
    expected: dict[Token, float] = dict(zip(entry.ids[at].tolist(), values[TOP_COLUMNS].tolist(), strict=True))
    actual = dict(step.top)
    if step.token == entry.target[at] and step.token not in actual:
        expected[step.token], actual[step.token] = float(values[FORCED]), step.logprob
    if isinstance(step.token, str):
        known = texts_in(golden)
        texts = Counter(text_of(token, known) for token in expected)
        unclear = {*map(known.piece, known.added), *(text for text, count in texts.items() if count > 1)}
        expected = {text_of(token, known): value for token, value in expected.items()}
        expected, actual = (
            {x: y for x, y in z.items() if _is_one_token(x) and x not in unclear} for z in (expected, actual)
        )
    return Listing(place(entry, at), expected, floor, actual, _floor(step))


def _is_one_token(token: Token) -> bool:
    """As text, all parts of characters read alike, and so do the special tokens that a server hides."""
    return isinstance(token, int) or (token != "" and UNREADABLE not in token)


def _floor(step: Step) -> float:
    """A server may add the chosen token to its list, however unlikely that is."""
    return min((value for token, value in step.top.items() if token != step.token), default=step.logprob)
