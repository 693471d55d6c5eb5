"""Hypotheses about a converted folder, and settings that may avoid a fault of tensor parallel."""

import math
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.core.failures import StepFailed
from harness.core.trace import Trace
from harness.engines.ctranslate2.folder import Folder, read_folder, with_config
from harness.explain.explainer import Workaround
from harness.explain.subject import Cause, Subject, Untested
from harness.sources.targets import Conversion
from harness.support import cache
from harness.support.spelling import counted

_MOST_NAMES = 6


async def non_finite_weights(subject: Subject) -> Cause | None:
    counts = [f"{count:,} in {name}" for name, count in subject.artifact.non_finite().items()]
    return Cause(f"Weights are not finite: {_listed(counts)}.", None, None, "")


async def unlike_a_fresh_conversion(subject: Subject) -> Cause | None:
    folder = read_folder(subject.artifact.path)
    fresh = read_folder(await _fresh(subject))
    if not (differences := _differences(folder, fresh)):
        return None
    if subject.faults_in(observed := await subject.rerun(path=str(fresh.path))):
        return None
    text = f"The folder differs from a fresh conversion, which passes: {'; '.join(differences)}."
    before = _error(subject, subject.trace) if subject.wrong else None
    return Cause(text, before, _error(subject, *observed.traces), "with the fresh conversion")


async def split_at_the_wrong_rows(subject: Subject) -> Cause | None:
    """With `multi_query_attention`, the engine takes the queries' width from the first fused tensor's last axis."""
    folder = read_folder(subject.artifact.path)
    fused = [name for name in folder.tensors if "/self_attention/linear_0/" in name]
    if not subject.wrong or not fused or not folder.config.get("multi_query_attention"):
        return None
    taken = folder.tensors[fused[0]].shape[-1]
    queries = folder.tensors[fused[0].partition("linear_0")[0] + "linear_1/weight"].shape[-1]
    if taken == queries:
        return None
    text = (
        f"The fused query, key and value weights are split at the wrong rows. The engine takes {taken} rows for "
        f"queries, from the shape of {fused[0]}, and the model has {queries}."
    )
    return Cause(text, subject.largest_error, None, "")


async def workarounds(subject: Subject) -> AsyncIterator[Workaround]:
    folder = read_folder(subject.artifact.path)
    grouped = not folder.config.get("multi_query_attention")
    with cache.work_folder() as scratch:
        changed = with_config(folder, {"multi_query_attention": grouped}, scratch)
        change = f'set "multi_query_attention": {str(grouped).lower()} in the converted folder\'s config.json'
        yield (flipped := await _tried(subject, change, path=str(changed)))
    if not flipped.works and folder.task == "encoder-decoder":
        decode = subject.loading.decode | {"max_batch_size": 1}
        yield await _tried(subject, "send one request at a time, or decode with max_batch_size=1", decode=decode)


async def _tried(subject: Subject, change: str, **loading: Any) -> Workaround:
    try:
        observed = await subject.rerun(ranks=subject.cell.ranks, **loading)
    except Untested:
        return Workaround(change, subject.largest_error, math.inf, ["loading"])
    return Workaround(change, subject.largest_error, _error(subject, observed.traces[0]), subject.faults_in(observed))


async def _fresh(subject: Subject) -> Path:
    """A new conversion that is stored as the folder is, so that equal weights are equal bytes."""
    converter = subject.variant.engine.converter
    assert converter
    conversion = Conversion(subject.variant, converter, converter.options_for(subject.artifact, subject.variant.dtypes))
    try:
        return (await conversion.open(subject.run.recorded.reference, subject.run.libraries)).path
    except StepFailed as error:
        raise Untested(f"no fresh conversion: {error}") from error


def _error(subject: Subject, trace: Trace) -> float:
    return replace(subject, trace=trace).largest_error


def _differences(folder: Folder, fresh: Folder) -> list[str]:
    weights, settings = [], []
    for name in sorted(folder.tensors.keys() | fresh.tensors.keys()):
        both = name in folder.tensors and name in fresh.tensors
        if both and np.array_equal(folder.content(name), fresh.content(name)):
            continue
        if (folder.tensors.get(name) or fresh.tensors[name]).shape:
            weights.append(name)
        else:
            settings.append(f"{name} is {_scalar(folder, name)}, not {_scalar(fresh, name)}")
    for key in sorted(folder.config.keys() & fresh.config.keys()):
        if folder.config[key] != fresh.config[key]:
            settings.append(f"{key} is {folder.config[key]!r:.60}, not {fresh.config[key]!r:.60}")
    found = [f"{counted(len(weights), 'tensor')} ({_listed(weights)})"] if weights else []
    if folder.vocabulary() != fresh.vocabulary():
        found.append("the vocabulary")
    if settings:
        # What only one release writes matters least.
        found.append(_listed(sorted(settings, key=lambda text: "unset" in text)))
    return found


def _scalar(folder: Folder, name: str) -> str:
    return f"{folder.scalar(name):g}" if name in folder.tensors else "unset"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
