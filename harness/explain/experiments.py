"""Hypotheses that take another run of the reference, or of the engine."""

import json
from dataclasses import replace
from typing import Any

from harness.core.finding import SETTINGS
from harness.explain.steps import vary_inputs, vary_options, watch_activations
from harness.explain.subject import CLEAR_GAIN, Cause, Subject
from harness.golden.golden import FLOAT16_MAX
from harness.golden.sketch import Sketch

_IGNORED_OPTION_ADVICE = (
    "Try another release of the converter and the engine. If they ignore it too, report that, with the reproducer. "
    "Changing the reference's config would only hide the fault."
)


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
