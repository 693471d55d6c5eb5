"""Hypotheses that the trace alone can settle."""

import math

import numpy as np

from harness.core.finding import Verdict
from harness.explain.subject import CLEAR_GAIN, Cause, Subject, Untested
from harness.golden.noise import rms
from harness.golden.sketch import SUMS, Floats, centring, slice_edges

_MOST_SLICES = 4
_TELLING = 4  # tokens. A shorter answer, such as a bare EOS token, may be another prompt's by chance.
_GENERATING = ("greedy", "stopping", "beam", "timestamps")
# A probe that fails, the one that differs from it in one thing alone, and that thing.
_CONTRASTS = (
    ("random", "single", "in a batch of mixed lengths", "with the same requests one at a time"),
    ("single", "random", "for a request that is alone", "with the same requests in one batch"),
    ("repeated", "random", "after another, long request has been served", "with the same requests before it"),
    ("concurrent", "single", "when requests run at the same time", "with the same requests in turn"),
    ("random", "unoptimized", "in the engine's optimized graph", "with its optimizations switched off"),
    ("cached", "random", "when decoding token by token", "with the same requests in one pass"),
    ("prefill", "random", "when a prompt is prefilled and then decoded", "with the same requests in one pass"),
    ("chunked", "random", "when a prompt is fed in chunks", "with the same requests in one pass"),
    ("forward", "random", "in one forward pass", "with the same requests token by token"),
)


async def one_factor(subject: Subject) -> Cause | None:
    actual, expected, limits = _sums(subject)
    factor = float((actual * expected).sum() / (expected**2).sum())
    if not factor > 0:
        return None
    before, rest = _largest(actual - expected), actual / factor - expected
    if (rms(rest, axis=0) > limits).any() or _largest(rest) * CLEAR_GAIN > before:
        return None
    width, text = subject.golden.facts.embedding_width, f"All logits are multiplied by {factor:.6g}"
    if math.isclose(abs(math.log(factor)), math.log(width) / 2, rel_tol=2e-3):
        root = f"1/√{width}" if factor < 1 else f"√{width}"
        text += f", which is {root}: the scale of an output layer that is tied to the embedding"
    return Cause(f"{text}.", subject.errors[subject.wrong[0]], _largest(rest), "with that factor divided out")


async def few_slices(subject: Subject) -> Cause | None:
    actual, expected, limits = _sums(subject)
    difference, width = actual - expected, subject.golden.facts.width
    order = np.argsort(-rms(difference, axis=0) / limits)
    for count in range(1, _MOST_SLICES + 1):
        others = order[count:]
        # Wrong logits move the mean, which every slice is centred on.
        leak = centring(width)[others]
        rest = difference[:, others] - np.outer(difference[:, others] @ leak / (leak @ leak), leak)
        if (rms(rest, axis=0) <= limits[others]).all() and _largest(rest) * CLEAR_GAIN < _largest(difference):
            edges = slice_edges(width)
            ids = " and ".join(f"{edges[index]} to {edges[index + 1] - 1}" for index in sorted(order[:count]))
            text = f"Only one part of the vocabulary is wrong: among ids {ids}."
            return Cause(text, _largest(difference), _largest(rest), "over all other ids")
    return None


async def one_way_of_serving(subject: Subject) -> Cause | None:
    if not subject.errors:
        raise Untested("no probe gave logits")
    for failing, sound, when, without in _CONTRASTS:
        if failing in subject.wrong and sound in subject.errors and sound not in subject.wrong:
            # The single probe has a text prompt too, so only the requests that both have count.
            first, second = (subject.trace.probes[name].sketches for name in (failing, sound))
            both = [{name: own[name] for name in first if name in second} for own in (first, second)]
            before, after = map(subject.error_in, both)
            if before > after * CLEAR_GAIN:
                return Cause(f"The fault shows only {when}.", before, after, without, is_a_clue=True)
    return None


async def only_in_generation(subject: Subject) -> Cause | None:
    faults = [probe for probe in subject.cell.probes if probe.verdict.breaks_a_link]
    is_alone = all(x.subject in _GENERATING and x.verdict is not Verdict.CRASH for x in faults)
    if not (faults and is_alone and subject.errors and subject.baseline.sharpness.is_exact):
        return None
    outputs = subject.trace.probes["greedy"].outputs if "greedy" in subject.trace.probes else []
    answers = [subject.expectation.golden[output.entry].target[:_TELLING] for output in outputs]
    starts = [(output.tokens[:_TELLING], own) for output, own in zip(outputs, answers, strict=True)]
    if (moved := sum(len(x) == _TELLING and x != own and x in answers for x, own in starts)) > 1:
        text = f"It gives a batch's answers in another order: {moved} of {len(outputs)} are those of another prompt."
        return Cause(text, None, None, "")
    text = "The fault lies in its generation loop. Where it is fed the reference's tokens, all its logits are right."
    return Cause(text, None, None, "")


def _sums(subject: Subject) -> tuple[Floats, Floats, Floats]:
    """The actual sums, the expected ones, and each slice's limit. Sums are linear in the logits, and cover all."""
    sketches, limit = subject.sketches, subject.baseline.limit
    if next(iter(sketches.values())).top[0] < 0:
        raise Untested("the engine gives no whole logits")
    actual = np.concatenate([sketch.values[:, SUMS] for sketch in sketches.values()])
    expected = np.concatenate([subject.golden[name].sketch.values[:, SUMS] for name in sketches])
    return actual.astype(float), expected.astype(float), limit.multiples.slice * limit.level(list(sketches)).slices


def _largest(values: Floats) -> float:
    return float(np.abs(values).max())
