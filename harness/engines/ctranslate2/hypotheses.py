"""Hypotheses about the converted folder itself."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.compare.judge import judge
from harness.compare.verdict import Verdict
from harness.engine import CONVERTER
from harness.engines.ctranslate2.folder import Folder, read_folder
from harness.explain.subject import Cause, Subject, Untested
from harness.support.spelling import counted
from harness.trace.trace import Trace

_MOST_NAMES = 6


async def non_finite_weights(subject: Subject) -> Cause | None:
    folder = read_folder(subject.path)
    counts = folder.non_finite()
    if not counts:
        return None
    text = f"Weights are not finite: {_listed([f'{count:,} in {name}' for name, count in counts.items()])}."
    try:
        after = _error(subject, *await subject.rerun(path=str(await _fresh(subject, folder))))
    except Untested:
        after = None
    return Cause(text, _error(subject, subject.trace), after, "with a fresh conversion")


async def unlike_a_fresh_conversion(subject: Subject) -> Cause | None:
    folder = read_folder(subject.path)
    fresh = read_folder(await _fresh(subject, folder))
    if not (differences := _differences(folder, fresh)):
        return None
    (trace,) = await subject.rerun(path=str(fresh.path))
    if judge(subject.judged_by, [trace]).verdict is not Verdict.PASS:
        return None
    text = f"The folder differs from a fresh conversion, which passes: {'; '.join(differences)}."
    return Cause(text, _error(subject, subject.trace), _error(subject, trace), "with the fresh conversion")


async def split_at_the_wrong_rows(subject: Subject) -> Cause | None:
    """With `multi_query_attention`, the engine takes the queries' width from the first fused tensor's last axis."""
    folder = read_folder(subject.path)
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


async def _fresh(subject: Subject, folder: Folder) -> Path:
    """Stored as the folder is, so that equal weights are equal bytes."""
    stored = "_".join(sorted(folder.stored, key=lambda dtype: dtype != "int8"))
    variant = subject.variant.model_copy(update={"path": None, "convert": {"quantization": stored}})
    made = await subject.run.prepared.reference.conversion(variant, subject.run.environment(variant, CONVERTER))
    if made.failure:
        raise Untested(f"no fresh conversion: {made.failure.reason}")
    return made.path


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
    if name not in folder.tensors:
        return "unset"
    return f"{folder.content(name).view(folder.tensors[name].dtype.replace('bfloat', 'uint'))[0]:g}"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + (
        f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    )
