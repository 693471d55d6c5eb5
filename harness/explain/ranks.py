"""Finds where a model that is split over ranks leaves the same model on one rank."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from harness.backends import lookup
from harness.backends.capabilities import TorchModules, declared_by
from harness.backends.client import client_for
from harness.core.finding import FaultKind
from harness.core.parallel import Parallel
from harness.core.step import Context, step
from harness.explain.subject import Cause, Subject
from harness.golden.golden import GoldenFiles
from harness.golden.noise import rms
from harness.golden.sketch import Floats
from harness.instances.backend.instance import Loading
from harness.protocol import Unsupported
from harness.support.spelling import plural

# Relative to a module's output. Sound sharding stays 10 to 100 times below.
_ASTRAY = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
_CALLS = 2  # of each module: for the prompt, and for the first decoding step


@dataclass(frozen=True)
class Call:
    """One call of one module."""

    output: Floats
    parameters: int  # of the module, as far as this rank has its submodules
    mask: tuple[int, ...]  # the shape of the attention mask that it was given, if any


Calls = dict[tuple[str, int], Call]  # by the module's name and the call's number, in the order in which they ended


async def place_of_the_fault(subject: Subject) -> Cause | None:
    """A probe of the experts or of the stages knows the place. Otherwise it is the first module that differs."""
    placed = (x for x in subject.cell.probes if x.verdict.is_fault and x.kind is FaultKind.SHARDING and x.used is None)
    if finding := next(placed, None):
        return Cause(f"In {subject.cell.parallel} parallel, {finding.reason}.", None, None, "")
    (whole,), sharded = [await _calls(subject, ranks) for ranks in (1, subject.cell.ranks)]
    is_a_pipeline, agreed = subject.cell.parallel is Parallel.PIPELINE, 0.0
    for key, wanted in whole.items():
        calls = {rank: each[key] for rank, each in enumerate(sharded) if key in each}
        if is_a_pipeline:  # a stage has placeholders for the modules of the others
            calls = {rank: call for rank, call in calls.items() if 0 < call.parameters == wanted.parameters}
        distances = {rank: _distance(call.output, wanted.output, rank, len(sharded)) for rank, call in calls.items()}
        errors = {rank: error for rank, error in distances.items() if error is not None}
        if astray := [rank for rank, error in errors.items() if not error <= _ASTRAY[subject.cell.dtype]]:
            text = _text(key, astray, is_a_pipeline) + _of_the_mask(key, sharded[astray[0]], whole)
            return Cause(text, max(errors[rank] for rank in astray), agreed, "in every module before it")
        agreed = max([agreed, *errors.values()])
    return None


def _text(key: tuple[str, int], astray: list[int], is_a_pipeline: bool) -> str:
    where = f"on {plural(len(astray), 'rank')} {', '.join(map(str, astray))}"
    where += f" (stage {astray[0]})" if is_a_pipeline else ""
    when = ", in the first decoding step" if key[1] else ""
    first = f"{key[0]} is the first module whose output leaves the one-rank run's"
    return f"{first}, {where}{when}. Errors are relative to the output."


def _of_the_mask(key: tuple[str, int], calls: Calls, whole: Calls) -> str:
    parent = (key[0].rpartition(".")[0], key[1])
    for each in (each for each in (key, parent) if each in calls and each in whole):
        if calls[each].mask != whole[each].mask and whole[each].mask:
            got = (
                f"an attention mask of the shape {list(calls[each].mask)}" if calls[each].mask else "no attention mask"
            )
            return f" {each[0]} is given {got}, where one rank gives it one of {list(whole[each].mask)}."
    return ""


async def _calls(subject: Subject, ranks: int) -> list[Calls]:
    """A fault of decoding may need the padding of a batch."""
    probe = subject.wrong[0] if subject.wrong else ""
    mode, entries = subject.mode_of(probe), list(subject.trace.probes[probe].sketches) if probe else ["random 2"]
    is_a_batch = mode != "forward" and subject.golden[entries[0]].group == "random"
    job = watch_modules(subject.loading, subject.run.recorded.files, entries if is_a_batch else entries[:1], mode)
    return await subject.values_of(subject.task(job, ranks=ranks))


def _distance(part: Floats, whole: Floats, rank: int, ranks: int) -> float | None:
    """A rank's distance from the whole output, or from its share of that. None where the shape fits neither."""
    if part.ndim != whole.ndim:
        return None
    split = [axis for axis in range(whole.ndim) if part.shape[axis] != whole.shape[axis]]
    wanted = np.array_split(whole, ranks, split[0])[rank] if len(split) == 1 else whole
    return float(rms(part - wanted) / (rms(wanted) or 1)) if part.shape == wanted.shape else None


@step
def watch_modules(context: Context, loading: Loading, files: GoldenFiles, entries: list[str], mode: str) -> Calls:
    """Every module's first calls for one batch, on one rank of a cell."""
    import torch

    backend_class, load = loading.backend_and_load(context, golden := files.load())
    backend, calls = backend_class(load), Calls()
    if TorchModules not in declared_by(backend):
        raise Unsupported("the backend declares no torch modules that could be watched")

    def keep(name: str, module: Any, _: Any, kwargs: dict[str, Any], output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        number = next((x for x in range(1 if mode == "forward" else _CALLS) if (name, x) not in calls), None)
        if torch.is_tensor(output) and output.is_floating_point() and number is not None:
            whole = output.full_tensor() if hasattr(output, "full_tensor") else output
            mask = tuple(getattr(kwargs.get("attention_mask"), "shape", ()))
            parameters = sum(each.numel() for each in module.parameters())
            calls[name, number] = Call(whole.float().cpu().clone().numpy(), parameters, mask)

    for name, module in backend.model.named_modules():
        if ".experts." not in name:  # inside the experts, each rank has other tokens
            module.register_forward_hook(partial(keep, name), with_kwargs=True)
    client_for(backend, golden).sketches([golden[name] for name in entries], mode)
    lookup.close(backend)
    return calls
