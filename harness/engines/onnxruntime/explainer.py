"""Hypotheses about the inputs of an ONNX graph."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from harness.backends.client import client_for
from harness.core.step import Context, step
from harness.explain.explainer import Explainer, Hypothesis
from harness.explain.subject import CLEAR_GAIN, Cause, Subject
from harness.golden.golden import GoldenFiles
from harness.golden.sketch import Sketch
from harness.instances.backend.instance import Loading

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_ONLY_BATCHES_NEED = ("attention_mask", "position_ids")


@dataclass(frozen=True)
class _Inputs:
    ignored: list[str]
    swapped: dict[tuple[str, str], dict[str, Sketch]]  # the output with each pair given the other way round


class OnnxExplainer(Explainer):
    def first_hypotheses(self) -> Iterator[Hypothesis]:
        yield "a graph's inputs swapped or ignored", _inputs_of_the_graph


async def _inputs_of_the_graph(subject: Subject) -> Cause | None:
    sketches = subject.some_sketches()
    (found,) = await subject.values_of(
        subject.task(try_inputs(subject.loading, subject.run.recorded.files, list(sketches)))
    )
    before = subject.error_in(sketches)
    for (first, second), swapped in found.swapped.items():
        if CLEAR_GAIN * (after := subject.error_in(swapped)) < before and subject.fits(swapped):
            return Cause(
                f"The graph's inputs {first} and {second} are swapped.", before, after, "with them swapped back"
            )
    if found.ignored and "single" in subject.errors and "single" not in subject.wrong:
        text = f"The graph takes {' and '.join(found.ignored)}, and ignores it, so a batch with padding goes wrong."
        return Cause(text, before, subject.errors["single"], "for requests that are alone")
    return None


@step
def try_inputs(context: Context, loading: Loading, files: GoldenFiles, names: list[str]) -> _Inputs:
    """Runs the export with each of its inputs changed, and with each pair of them swapped."""
    from harness.engines.onnxruntime.session import Changes

    backend_class, load = loading.backend_and_load(context, golden := files.load())
    client = client_for(backend := backend_class(load), golden, context.progress)

    def run(change: Any) -> dict[str, Sketch] | None:
        try:
            with backend.unoptimized(Changes(feed=change)):
                return client.forced([golden[name] for name in names], "forward").sketches
        except Exception:  # such as an id past the end of a table
            return None

    inputs, plain = [name for name in _INPUTS if name in backend.inputs], run(lambda feed: feed) or {}
    changed = {name: run(partial(_changed, name)) for name in inputs if name in _ONLY_BATCHES_NEED}
    ignored = [
        name
        for name, own in changed.items()
        if own and all(np.array_equal(own[x].values, plain[x].values) for x in plain)
    ]
    swapped = {pair: run(partial(_swapped, *pair)) for pair in itertools.combinations(inputs, 2)}
    return _Inputs(ignored, {pair: own for pair, own in swapped.items() if own})


def _changed(name: str, feed: dict[str, Any]) -> dict[str, Any]:
    """With every second column zeroed."""
    return feed | {name: feed[name] * (np.arange(feed[name].shape[1]) % 2)} if name in feed else feed


def _swapped(first: str, second: str, feed: dict[str, Any]) -> dict[str, Any]:
    return feed | {first: feed[second], second: feed[first]} if first in feed and second in feed else feed
