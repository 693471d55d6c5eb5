"""Hypotheses that take another run of the reference, or of the engine."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from harness.core.finding import SETTINGS
from harness.explain.steps import vary_inputs, vary_options, watch_activations, watch_modules
from harness.explain.subject import CLEAR_GAIN, Cause, Subject
from harness.golden.golden import FLOAT16_MAX
from harness.golden.noise import rms
from harness.golden.sketch import Floats, Sketch
from harness.support.spelling import plural

_IGNORED_OPTION_ADVICE = (
    "Try another release of the converter and the engine. If they ignore it too, report that, with the reproducer. "
    "Changing the reference's config would only hide the fault."
)
# Relative to a module's output. Sound sharding stays 10 to 100 times below.
_ASTRAY = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}


async def ignored_option(subject: Subject) -> Cause | None:
    sketches = subject.some_sketches()
    before = subject.error_in(sketches)
    matches: list[tuple[Any, ...]] = []
    job = vary_options(subject.run.recorded.files, list(sketches), subject.rounding)
    for change, values in await subject.on_reference(job):
        expected = {name: Sketch(values[name], sketches[name].top) for name in sketches}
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
        if any(x.subject == SETTINGS and x.verdict.is_fault for x in subject.cell.probes):
            advice = ""  # the result above has named the file's setting, and what to do
        else:
            text += f" Either the converted model has that value, or {engine} ignores `{key}`."
    return Cause(text, before, least, f"against the reference with {used}", advice)


async def changed_input(subject: Subject) -> Cause | None:
    sketches = subject.some_sketches(2)
    job = vary_inputs(subject.run.recorded.files, list(sketches), list(subject.sketches), subject.rounding)
    if not (match := subject.best_of(await subject.on_reference(job), sketches)):
        return None
    fault, before, after = match
    (probe,) = (x for x in subject.cell.probes if x.subject == subject.wrong[0])
    when = "" if probe.subject in ("batched", "random") else f", in the probe of {probe.title}"
    return Cause(f"{subject.variant.engine.title} {fault}{when}.", before, after, "against the reference that does so")


async def overflow(subject: Subject) -> Cause | None:
    if not subject.golden.facts.overflows_float16:
        return None
    largest = await subject.on_reference(watch_activations(subject.run.recorded.files))
    name, peak = next((name, peak) for name, peak in largest if peak > FLOAT16_MAX)
    (trace,) = (await subject.rerun(dtype="float32")).traces
    wider = replace(subject, trace=trace)
    if wider.wrong or not wider.errors:
        return None
    text = f"{name} is the first module to overflow: it reaches {peak:,.0f}, and float16 ends at {FLOAT16_MAX:,.0f}."
    return Cause(text, subject.largest_error, wider.largest_error, "in float32", "Use bfloat16, or float32.")


async def module_astray(subject: Subject) -> Cause | None:
    ranks = subject.cell.ranks
    entry = next(iter(subject.trace.probes[subject.wrong[0]].sketches)) if subject.wrong else "random 2"
    (whole,), sharded = [await _outputs(subject, degree, entry) for degree in (1, ranks)]
    agreed = 0.0
    for name in whole:
        errors = {
            rank: error
            for rank, outputs in enumerate(sharded)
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


async def _outputs(subject: Subject, ranks: int, entry: str) -> list[dict[str, Floats]]:
    job = watch_modules(subject.loading, subject.run.recorded.files, entry)
    return await subject.values_of(subject.task(job, ranks=ranks))


def _distance(part: Floats, whole: Floats, rank: int, ranks: int) -> float | None:
    """A rank's distance from the whole output, or from its share of that. None where the shape fits neither."""
    if part.ndim != whole.ndim:
        return None
    split = [axis for axis in range(whole.ndim) if part.shape[axis] != whole.shape[axis]]
    wanted = np.array_split(whole, ranks, split[0])[rank] if len(split) == 1 else whole
    return float(rms(part - wanted) / (rms(wanted) or 1)) if part.shape == wanted.shape else None
