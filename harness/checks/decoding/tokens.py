"""Holds generated tokens to the reference's, up to the first tie."""

import itertools
import math
from collections.abc import Sequence

from harness.compare.expectation import Expectation
from harness.compare.limit import Limit
from harness.compare.logits import Piece, place
from harness.core.finding import FaultKind, Finding, Verdict
from harness.core.trace import Output, first_difference
from harness.golden.golden import ANY_TOKEN, Golden
from harness.support.spelling import quoted

STUCK_LENGTH = 4  # fewer equal tokens than this are an ordinary answer
_UNEXPLAINED = "by more than rounding explains"


def compare_greedy(probe: str, outputs: Sequence[Output], limit: Limit, piece: Piece) -> Finding:
    golden, tie = limit.golden, limit.token_tie
    steps = [first_difference(output, golden) for output in outputs]
    unexplained = [
        (output, step)
        for output, step in zip(outputs, steps, strict=True)
        if step is not None and golden[output.entry].margin(step, output.tokens[step]) > tie
    ]
    if finding := _degenerate(probe, outputs, [output for output, _ in unexplained], golden, piece):
        return finding
    if finding := _wrong_stop(probe, outputs, golden):
        return finding
    if unexplained:
        output, step = unexplained[0]
        entry, token = golden[output.entry], output.tokens[step]
        reason = f"{len(unexplained)} of {len(outputs)} outputs differ from the reference's {_UNEXPLAINED}"
        tokens = f"{quoted(piece(entry.target[step]))} expected, {quoted(piece(token))} here"
        gap = f"{entry.margin(step, token):.3g} lower in log-probability (limit {tie:.3g})"
        return _wrong_tokens(probe, reason, f"First: {place(entry, step)}: {tokens}, {gap}.")
    ties = sum(step is not None for step in steps)
    return Finding(probe, Verdict.PASS, _at_ties(ties, len(outputs)))


def compare_choices(probe: str, outputs: Sequence[Output], limit: Limit, piece: Piece) -> Finding:
    """Compares tokens that rules chose among the logits, so that the sketch's best token says nothing."""
    golden, ties = limit.golden, 0
    if finding := _wrong_stop(probe, outputs, golden):
        return finding
    tie = limit.token_tie
    for output, expected in zip(outputs, (x for x in golden.choices if x.probe == probe), strict=True):
        pairs = zip(output.tokens, expected.tokens, expected.rivals, strict=False)
        for step, (token, wanted, rivals) in enumerate(pairs):
            if token == wanted:
                continue
            farthest = max((gap for name, gap in rivals.items() if name != ANY_TOKEN), default=math.inf)
            if min(rivals.get(str(token), farthest or math.inf), rivals.get(ANY_TOKEN, math.inf)) > tie:
                found = f"{quoted(piece(wanted))} expected, {quoted(piece(token))} here"
                where = f"First: {output.entry}, token {step + 1}: {found}."
                return _wrong_tokens(probe, f"the output differs from the reference's {_UNEXPLAINED}", where)
            ties += 1
            break
        else:
            if expected.score is not None and not abs((output.score or 0) - expected.score) <= tie + 4 * limit.step:
                reason = f"{quoted(piece(expected.tokens[0]))} scores {output.score}, not {expected.score:.6f}"
                return _wrong_tokens(probe, reason, f"First: {output.entry}.")
    return Finding(probe, Verdict.PASS, _at_ties(ties, len(outputs)))


def compare_production(probe: str, outputs: Sequence[Output], golden: Golden, piece: Piece) -> Finding:
    """Options that steer the search change the tokens on purpose, so only their health is judged."""
    return (
        _degenerate(probe, outputs, outputs, golden, piece)
        or _wrong_stop(probe, outputs, golden)
        or Finding(probe, Verdict.PASS, "judged for degenerate output and stopping only")
    )


def unhealthy(probe: str, outputs: Sequence[Output], golden: Golden, piece: Piece) -> Finding | None:
    """What is wrong with outputs in any precision."""
    return _degenerate(probe, outputs, [], golden, piece) or _wrong_stop(probe, outputs, golden)


def compare_beams(probe: str, outputs: Sequence[Output], expectation: Expectation) -> Finding:
    """Beams are judged by their scores: near-equal ones may end in quite different tokens."""
    golden, (beams, limit) = expectation.golden, expectation.beams
    if finding := _wrong_stop(probe, outputs, golden):
        return finding
    tie = limit.token_tie
    for output, beam in itertools.zip_longest(outputs, beams):
        score, forced = output.score, output.forced_score
        if score is None or forced is None or not math.isfinite(score + forced):
            reason = f"the beam's score for {output.entry} is not finite"
            return Finding(probe, Verdict.DEGENERATE, reason, kind=FaultKind.TOKENS)
        most = math.sqrt(output.limit) * (tie + 2 * limit.step * abs(beam.score if beam else forced))
        wanted = {"its own tokens, teacher-forced, give": forced}
        if beam and (output.tokens == beam.tokens or beam.margin > most):
            wanted["the reference's search finds"] = beam.score
        for source, expected in wanted.items():
            if abs(score - expected) > most:
                reason = f"beam search scores {output.entry} at {score:.5f}, but {source} {expected:.5f}"
                return _wrong_tokens(probe, f"{reason} (limit {most:.2g})")
    return Finding(probe, Verdict.PASS)


def _at_ties(ties: int, count: int) -> str:
    return f"{ties} of {count} outputs differ, each from a token that rounding could turn" if ties else ""


def _wrong_tokens(probe: str, reason: str, where: str = "") -> Finding:
    return Finding(probe, Verdict.MISMATCH, reason, where, kind=FaultKind.TOKENS)


def _end_ids(output: Output, golden: Golden) -> list[int]:
    return golden.facts.end_ids if output.end_id is None else [output.end_id]


def _wrong_stop(probe: str, outputs: Sequence[Output], golden: Golden) -> Finding | None:
    for output in outputs:
        count = len(output.tokens)
        ends = [step for step, token in enumerate(output.tokens) if token in _end_ids(output, golden)]
        if count > output.limit:
            problem = f"has {count} tokens, past the limit of {output.limit}"
        elif ends and ends[0] != count - 1:
            problem = f"goes on after the EOS token, which is token {ends[0] + 1}"
        elif not ends and count < output.limit:
            problem = f"stops after {count} of {output.limit} tokens, with no EOS token"
        else:
            continue
        return Finding(probe, Verdict.MISMATCH, f"the output for {output.entry} {problem}", kind=FaultKind.STOPPING)
    return None


def _symptom(tokens: Sequence[int], end_ids: Sequence[int], pad_id: int | None) -> str:
    body = [token for token in tokens if token not in end_ids]
    if not body:
        return "empty"
    if set(body) == {pad_id}:
        return "only padding"
    return "one token, repeated" if len(set(body)) == 1 and len(body) >= STUCK_LENGTH else ""


def _degenerate(
    probe: str, outputs: Sequence[Output], unexplained: Sequence[Output], golden: Golden, piece: Piece
) -> Finding | None:
    """Most outputs have to be ill: any fault makes the odd one stick, and that is drift."""
    pad_id = golden.facts.special_ids.get("pad")
    ill = [
        (output, symptom)
        for output in outputs
        if (symptom := _symptom(output.tokens, golden.facts.end_ids, pad_id))
        and symptom != _symptom(golden[output.entry].target, golden.facts.end_ids, pad_id)
        # After a tie, a sound model may repeat itself or stop, but it does not answer in padding.
        and (output in unexplained or not output.tokens or symptom == "only padding")
    ]
    # The stopping probe cuts its outputs short on purpose.
    if probe == "stopping" or 2 * len(ill) <= len(outputs):
        return None
    output, symptom = ill[0]
    reason = f"{len(ill)} of {len(outputs)} outputs are {symptom}"
    where = f"First: {output.entry}: {quoted(''.join(map(piece, output.tokens[:8])))}."
    return Finding(probe, Verdict.DEGENERATE, reason, where, kind=FaultKind.TOKENS)
