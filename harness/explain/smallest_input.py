"""Holds the engine beside the reference, and makes a failing input as small as it can."""

import bisect
import io
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.backends import lookup
from harness.backends.batches import MOST_ROWS
from harness.backends.client import client_for
from harness.core.roundings import Rounding
from harness.core.step import Context
from harness.explain.observations import Shrunk
from harness.golden.golden import Golden, Input
from harness.golden.sketch import Floats
from harness.instances.backend.instance import Loading
from harness.reference import architecture, rounded
from harness.reference.model import load_reference

_PLAIN = 0.1  # a shrunk input keeps at least this fraction of the error


def smallest_input(
    context: Context,
    loading: Loading,
    golden: Golden,
    rounding: Rounding | None,
    names: list[str],
    mode: str,
    limit: float,
) -> Shrunk | None:
    backend_class, load = loading.backend_and_load(context, golden)
    # The reference first: once ranks have met, transformers would shard it too.
    reference = load_reference(context, golden.facts)
    trial = _Trial(context, golden, reference, backend_class(load), mode)
    with rounded.applied(rounding, reference.model):
        found = _search(trial, [golden[name] for name in names[:MOST_ROWS]], golden, limit)
    lookup.close(trial.engine.backend)
    if not found:
        return None
    features = io.BytesIO()
    if golden.facts.task == "speech":
        np.save(features, np.array([trial.engine.request(golden[name]).features for name in found.entries]))
    near = [x for x in architecture.length_limits(trial.config) if 0 <= found.length - x.length <= 2]
    past = f"the {near[0].name} of {near[0].length:,}" if near else ""
    return replace(found, mode=mode, limit=limit, raised=trial.raised, past=past, features=features.getvalue())


class _Trial:
    def __init__(self, context: Context, golden: Golden, reference: Any, engine: Any, mode: str) -> None:
        self.config, self.engine = reference.config, client_for(engine, golden, lambda: context.progress("explaining"))
        self._context, self._reference, self._mode, self._count = context, client_for(reference, golden), mode, 0
        self.raised = ""  # the kind of exception that the engine last raised

    def error(self, batch: Sequence[Input], row: int = 0) -> float:
        """The error of one row of the batch, over whole logits."""
        ((item, expected),) = self._reference.answers([batch[row]], "forward")
        try:
            _, actual = list(self.engine.answers(batch, self._mode))[row]
        except Exception as error:
            self.raised = type(error).__name__
            return self._agreed(math.inf)
        with np.errstate(all="ignore"):
            if actual.ndim == 1:
                expected = _normalised(expected)[range(len(actual)), item.target]
            elif item.kind == "logits":
                actual, expected = (_normalised(rows[:, : self.engine.facts.width]) for rows in (actual, expected))
            return self._agreed(float(np.nan_to_num(np.abs(actual - expected).max(), nan=np.inf, posinf=np.inf)))

    def _agreed(self, error: float) -> float:
        """The worst rank's, so that all ranks take the same next step."""
        self._count += 1
        return float(max(self._context.gather(f"error-{self._count}", error) or [error]))


def _search(trial: _Trial, items: Sequence[Input], golden: Golden, limit: float) -> Shrunk | None:
    if alone := next((item for item in items if trial.error([item]) > limit), None):
        return _shortened(trial, alone, golden.facts.task, limit)
    # The same request twice has no padding, so only its row can tell the two answers apart.
    for pair in ([item, item] for item in items):
        if (error := trial.error(pair, 1)) > limit >= (first := trial.error(pair)):
            return replace(_described(pair), wrong_row=1, error=error, first_row=first)
    for item in items:
        batch = [item, *(other for other in items if other is not item)]
        if trial.error(batch) > limit:
            pairs = ([item, other] for other in batch[1:])
            return _described(next((pair for pair in pairs if trial.error(pair) > limit), batch))
    for long in golden.group("long"):
        trial.error([long])
        if trial.error(items[:1]) > limit:
            return replace(_described(items[:1]), before=_described([long]).rows)
    return None


def _shortened(trial: _Trial, item: Input, task: str, limit: float) -> Shrunk:
    def cut(prompt: int, target: int) -> Input:
        target = prompt if item.kind == "states" else target
        return replace(
            item, prompt=item.prompt[:prompt], target=item.target[:target], token_types=item.token_types[:prompt]
        )

    # Whisper's prompt is its task, and an encoder has no target.
    whole = len(item.prompt)
    least = whole if task == "speech" else min(whole, 2)
    most = 1 if task == "encoder" else len(item.target)

    def smallest(over: float) -> tuple[int, int]:
        target = bisect.bisect_left(range(most), True, 1, key=lambda n: trial.error([cut(whole, n)]) > over)
        return bisect.bisect_left(range(whole), True, least, key=lambda n: trial.error([cut(n, target)]) > over), target

    error, (prompt, target) = trial.error([item]), smallest(limit)
    shorter = []
    if prompt > least:
        shorter.append(cut(prompt - 1, target))
    if target > 1:
        shorter.append(cut(prompt, target - 1))
    # Where the fault only just begins, a reproducer would convince nobody.
    plain = smallest(max(limit, error * _PLAIN)) if math.isfinite(error) else (prompt, target)
    return replace(
        _described([cut(*plain)]),
        error=error,
        onset=trial.error([cut(prompt, target)]),
        shorter=max((trial.error([each]) for each in shorter), default=None),
        length=prompt + target - 1 if task in ("decoder", "speech") else max(prompt, target),
    )


def _described(batch: Sequence[Input]) -> Shrunk:
    rows = [
        {"prompt": x.prompt, "target": x.target} | ({"token_types": x.token_types} if x.token_types else {})
        for x in batch
    ]
    return Shrunk(rows=rows, entries=[item.name for item in batch])


def _normalised(logits: Floats) -> Floats:
    return np.asarray(logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True))
