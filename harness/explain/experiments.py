"""Hypotheses that take another run of the reference, or of the engine."""

import json
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from harness.cluster.task import Task
from harness.compare.inventory import SETTINGS
from harness.explain.subject import CLEAR_GAIN, Cause, Subject, Untested, values_of
from harness.support.spelling import plural
from harness.trace import store
from harness.trace.golden import FLOAT16_MAX
from harness.trace.noise import rms
from harness.trace.sketch import Floats, Sketch
from harness.wire.jobs import VaryOptions, WatchActivations, WatchModules
from harness.wire.messages import Job

T = TypeVar("T")

_MOST_ENTRIES = 4
_IGNORED_OPTION_ADVICE = (
    "Convert it again from the reference, with the newest release. If that fails too, the engine cannot serve this "
    "model: report it, with the reproducer. Changing the reference's config would only hide the fault."
)
# Relative to a module's output. Sound sharding stays 10 to 100 times below.
_ASTRAY = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}


async def ignored_option(subject: Subject) -> Cause | None:
    sketches = dict(list(subject.sketches.items())[:_MOST_ENTRIES])
    if next(iter(sketches.values())).forced_only:
        raise Untested("the engine gives no whole logits")
    before = subject.error_in(sketches)
    matches: list[tuple[Any, ...]] = []
    path, golden = await _reference_files(subject)
    job = VaryOptions(path=path, golden=golden, entries=list(sketches), rounding=subject.rounding)
    async with subject.run.pool.run(await _on_reference(subject, job)) as outcome:
        values_of(outcome)
        changes, arrays = store.load(outcome.folder / "0" / "options.safetensors", version=1)
    for number, change in enumerate(changes):
        expected = {name: Sketch(arrays[f"{number}/{name}"], sketches[name].top) for name in sketches}
        after = subject.error_in(sketches, expected)
        if after * CLEAR_GAIN < before and subject.fits(sketches, expected):
            matches.append((after, change[0], *map(json.dumps, change[1:])))
    if not matches:
        return None
    least, key, given, used = min(matches)
    engine = subject.variant.engine.title
    text = f"{engine} ignores `{key}`: the config says {given}, and it computes as if it were {used}."
    advice = _IGNORED_OPTION_ADVICE
    if subject.target.is_users:  # a fresh conversion has the config's value, and a user's file may not
        text = f"It computes as if `{key}` were {used}, and the reference's config says {given}."
        if any(x.probe == SETTINGS and x.verdict.is_fault for x in subject.cell.probes):
            advice = ""  # the result above has named the file's setting, and what to do
        else:
            text += f" Either the converted model has that value, or {engine} ignores `{key}`."
    return Cause(text, before, least, f"against the reference with {used}", advice)


async def overflow(subject: Subject) -> Cause | None:
    if not subject.golden.facts.overflows_float16:
        return None
    path, golden = await _reference_files(subject)
    async with subject.run.pool.run(
        await _on_reference(subject, WatchActivations(path=path, golden=golden))
    ) as outcome:
        (largest,) = values_of(outcome)
    name, peak = next((name, peak) for name, peak in largest if peak > FLOAT16_MAX)
    (trace,) = await subject.rerun(dtype="float32")
    wider = replace(subject, trace=trace)
    if wider.wrong or not wider.errors:
        return None
    text = f"{name} is the first module to overflow: it reaches {peak:,.0f}, and float16 ends at {FLOAT16_MAX:,.0f}."
    return Cause(f"{text} Use bfloat16.", subject.largest_error, wider.largest_error, "in float32")


async def module_astray(subject: Subject) -> Cause | None:
    ranks = subject.cell.ranks
    entry = next(iter(subject.trace.probes[subject.wrong[0]].sketches)) if subject.wrong else "random 2"
    ((order, whole),), sharded = [await _outputs(subject, degree, entry) for degree in (1, ranks)]
    agreed = 0.0
    for name in order:
        errors = {
            rank: error
            for rank, (_, outputs) in enumerate(sharded)
            if name in outputs and (error := _distance(outputs[name], whole[name], rank, ranks)) is not None
        }
        if astray := [rank for rank, error in errors.items() if not error <= _ASTRAY[subject.cell.dtype]]:
            text = (
                f"{name} is the first module whose output leaves the one-rank run's, on "
                f"{plural(len(astray), 'rank')} {', '.join(map(str, astray))}. Errors are relative to the output."
            )
            return Cause(text, max(errors[rank] for rank in astray), agreed, "in every module before it")
        agreed = max([agreed, *errors.values()])
    return None


async def _reference_files(subject: Subject) -> tuple[str, str]:
    prepared = subject.run.prepared
    return str(await prepared.reference.folder()), str(prepared.golden_file.path)


async def _on_reference(subject: Subject, job: Job[T]) -> Task[T]:
    prepared = subject.run.prepared
    return await prepared.reference.task_on_weights(job, "explaining", prepared.device)


async def _outputs(subject: Subject, ranks: int, entry: str) -> list[tuple[list[str], store.Arrays]]:
    task = subject.task(WatchModules(loading=subject.loading, entry=entry), ranks=ranks)
    async with subject.run.pool.run(task) as outcome:
        values_of(outcome)
        return [store.load(outcome.folder / str(rank) / "modules.safetensors", version=1) for rank in range(ranks)]


def _distance(part: Floats, whole: Floats, rank: int, ranks: int) -> float | None:
    """A rank's distance from the whole output, or from its share of that. None where the shape fits neither."""
    if part.ndim != whole.ndim:
        return None
    split = [axis for axis in range(whole.ndim) if part.shape[axis] != whole.shape[axis]]
    wanted = np.array_split(whole, ranks, split[0])[rank] if len(split) == 1 else whole
    return float(rms(part - wanted) / (rms(wanted) or 1)) if part.shape == wanted.shape else None
