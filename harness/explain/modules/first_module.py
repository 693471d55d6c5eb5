"""The hypothesis that names the first module whose output differs."""

import re
from collections.abc import Sequence
from dataclasses import replace

from harness.compare.limit import EXACT, ROUNDED
from harness.core.roundings import BuiltInNoise, Rounding
from harness.core.step import Job
from harness.explain.modules.steps import compare_inner_values, silence_modules
from harness.explain.observations import Part, Stage, StageError
from harness.explain.subject import Cause, Subject, Untested
from harness.golden.checksums import layer_of
from harness.golden.noise import BUILT_IN_NOISES
from harness.report.exhibits import LayerPlot
from harness.weights.inspection import Inspection

_MOST_VALUES = 20_000_000  # positions × width × layers. An engine shows some twenty such values a layer.
_DWARFED = 30  # a stage that is this much nearer to its limit than the worst one is not the fault


async def by_inner_values(subject: Subject) -> Cause | None:
    noise = _noise_of(subject)
    job = compare_inner_values(
        subject.loading, subject.run.recorded.files, await _entry(subject), subject.rounding, noise
    )
    errors, multiple = await _measured(subject, job), (ROUNDED if noise else EXACT).position
    least = max(multiple, max(x.error / x.noise for x in errors if x.error < float("inf")) / _DWARFED)
    if not (wrong := [x for x in errors if x.error > least * x.noise]):
        return None
    first, text = wrong[0], f"The first module that differs is {wrong[0].stage}."
    off = [x for x in errors if x.error > multiple * x.noise]
    if len(off) > 1 and all((x.stage.part, x.stage.side) == (first.stage.part, first.stage.side) for x in off):
        text += f" Each given the same input, {len(off)} such modules differ, and no others do."
    elif len(off) == 1:
        text += " Given the same input, no other does."
    return _cause(text, first, errors, multiple, "each module's output, given the same input")


async def by_silencing(subject: Subject, silencer: str) -> Cause | None:
    if not subject.baseline.sharpness.is_exact:
        raise Untested("it takes a run in float32")
    files, multiple = subject.run.recorded.files, EXACT.position
    job = silence_modules(subject.loading, files, await _entry(subject), subject.rounding, silencer, multiple)
    errors = await _measured(subject, job)
    if not (first := next((x for x in errors if x.error > multiple * x.noise), None)):
        return None
    if first is errors[0]:
        text = f"The fault lies in {_outside(subject, first.stage)}: it shows with the layers' modules switched off."
    elif first.stage.part is Part.CROSS and first.stage.layer == 0:
        text = f"The first module that differs is the encoder's embedding, one of its norms, or {first.stage}."
    else:
        text = f"The first module that differs is {first.stage}, or its norm."
    return _cause(text, first, errors, multiple, "the model's output, with the modules after it switched off")


def _outside(subject: Subject, stage: Stage) -> Stage:
    """Logits cannot tell a head whose columns are wrong from wrong hidden states. The weights link can."""
    wrong = [x.name for x in subject.cell.tensors if x.wrong and layer_of(x.name) is None]
    if any("lm_head" in name for name in wrong):
        return Stage("lm_head", Part.HEAD, None, "")
    norms = [name for name in wrong if re.search(r"norm|\bln_f\b", name)] if stage.part is Part.NORM_OR_HEAD else []
    return replace(stage, name=norms[0].rpartition(".")[0], part=Part.NORM) if norms else stage


def _noise_of(subject: Subject) -> Rounding | None:
    """What makes the reference compute in the cell's precision. None for float32."""
    if subject.baseline.sharpness.is_exact:
        return None
    computed, read_back = subject.cell.computed, subject.run.observation(Inspection).read_back
    if subject.golden.routes or computed == "float32":
        raise Untested("it takes a run in float32, on weights that the reference can be given")
    if read_back and subject.artifact.has_own_rounding:
        options = {key: x for key, x in subject.run.load_options.items() if key in subject.artifact.kernel_options}
        on_gpu, saturates = subject.cell.device == "cuda", subject.trace.loaded.saturates
        return replace(
            read_back, computing=True, computed=computed, options=options, on_gpu=on_gpu, saturates=saturates
        )
    if computed not in BUILT_IN_NOISES:
        raise Untested(f"the noise of {computed} is not known")
    return BuiltInNoise(name=computed, computing=True)


async def _entry(subject: Subject) -> str:
    """The input whose output is worst."""
    golden, sketches, shape = subject.golden, subject.sketches, await subject.run.recorded.reference.shape()
    names = [name for name in sketches if golden[name].kind in ("logits", "states")]
    if not (names := [x for x in names if golden.longest([x]) * shape.width * shape.layers <= _MOST_VALUES]):
        raise Untested("the inputs that fail are too long to watch, or only the head's output differs")
    return max(names, key=lambda name: subject.error_in({name: sketches[name]}))


async def _measured(subject: Subject, job: Job[list[StageError]]) -> list[StageError]:
    if not (errors := await subject.beside_the_reference(job)):
        raise Untested("none of the engine's values has the shape of the reference's")
    return errors


def _cause(text: str, first: StageError, errors: Sequence[StageError], multiple: float, measure: str) -> Cause:
    plot = LayerPlot(
        measure=measure,
        places=[_label(x.stage) for x in errors],
        errors=[float(f"{min(x.error, 1e6):.3g}") for x in errors],
        noises=[float(f"{x.noise:.3g}") for x in errors],
        multiple=multiple,
    )
    effect = f"It is off by {first.error:.2g} of its size, where rounding moves it by {first.noise:.1g}."
    return Cause(f"{text} {effect}", None, None, "", plot=plot)


def _label(stage: Stage) -> str:
    return " ".join(filter(None, (stage.side, "" if stage.layer is None else str(stage.layer), stage.part)))
