"""A task's usual measure of outputs, with an interval, so that a few prompts do not read as proof."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from harness.report.exhibits import Effect, Score
from harness.report.model import CellResult
from harness.support.intervals import bootstrap

_Z = 1.96

# Takes outputs and the texts to hold them to. Gives the corpus's score, and each text's score and weight.
Measure = Callable[[Sequence[str], Sequence[str]], tuple[float, list[float], list[float]]]


def scores_of(cell: CellResult, task: str) -> list[Score]:
    if cell.worst_cosine is not None:
        return [Score(measure="worst cosine", against="reference", value=cell.worst_cosine)]
    rows = [row for row in cell.outputs if row.reference_output is not None]
    if not rows or not cell.effect or cell.effect.what == "rankings":
        return []
    name, measure = {"speech": ("WER", _wer), "encoder": ("accuracy", _accuracy)}.get(task, ("chrF", _chrf))
    value, each, weights = measure([row.output for row in rows], [row.reference_output or "" for row in rows])
    interval = bootstrap(value, each, weights, most=math.inf if name == "WER" else 100)
    scores = [Score(measure=name, against="reference", value=value, interval=interval)]
    if rows := [row for row in rows if row.expected is not None]:
        wanted = [row.expected or "" for row in rows]
        value, each, weights = measure([row.output for row in rows], wanted)
        own, of_reference, _ = measure([row.reference_output or "" for row in rows], wanted)
        interval = bootstrap(value - own, list(np.subtract(each, of_reference)), weights, least=-math.inf)
        scores.append(Score(measure=name, against="expected", value=value, interval=interval, of_reference=own))
    return scores


def share_interval(effect: Effect) -> tuple[float, float]:
    """Wilson's, which is not empty where nothing changed."""
    count = effect.of or 1
    centre = (effect.changed + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(effect.changed * (1 - effect.changed / count) + _Z**2 / 4) / (count + _Z**2)
    return max(centre - half, 0), min(centre + half, 1)


def _chrf(outputs: Sequence[str], texts: Sequence[str]) -> tuple[float, list[float], list[float]]:
    from sacrebleu.metrics import CHRF

    chrf = CHRF()
    each = [100 if a == b else chrf.sentence_score(a, [b]).score for a, b in zip(outputs, texts, strict=True)]
    whole = 100 if list(outputs) == list(texts) else chrf.corpus_score(outputs, [texts]).score
    return whole, each, [len(text) for text in texts]


def _wer(outputs: Sequence[str], texts: Sequence[str]) -> tuple[float, list[float], list[float]]:
    import jiwer

    each = [100 * jiwer.wer(text, output) for output, text in zip(outputs, texts, strict=True)]
    return 100 * jiwer.wer(list(texts), list(outputs)), each, [len(text.split()) for text in texts]


def _accuracy(outputs: Sequence[str], texts: Sequence[str]) -> tuple[float, list[float], list[float]]:
    each = [100.0 * (a.casefold() == b.casefold()) for a, b in zip(outputs, texts, strict=True)]
    return float(np.mean(each)), each, [1] * len(each)
