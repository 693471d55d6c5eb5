"""Runs of the reference with a rounding that its golden does not have. Each is made on first need, and kept."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness.compare.verdict import SkipCause
from harness.install.environment import Environment
from harness.runner.environments import base_environment
from harness.runner.prepare import Prepared
from harness.support import cache
from harness.support.errors import HarnessError
from harness.trace import store
from harness.trace.golden import Beam, RoundingEffect
from harness.trace.noise import fold, measure_noise
from harness.trace.routes import routes_in
from harness.trace.sketch import Floats
from harness.wire.jobs import BackendsPrecision, Rounding, RunRounded
from harness.wire.messages import FailureKind, Job


class NotMeasured(Exception):
    def __init__(self, reason: str, cause: SkipCause) -> None:
        self.reason, self.cause = reason, cause


@dataclass(frozen=True)
class RoundedRun:
    differences: list[Floats]  # from the golden's sketches, by entry
    effect: RoundingEffect
    path: Path

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(difference).all() for difference in self.differences)


async def finite_run(prepared: Prepared, rounding: Rounding) -> RoundedRun | None:
    try:
        run = await rounded_run(prepared, rounding)
    except NotMeasured:
        return None
    return run if run.is_finite else None


async def rounded_run(
    prepared: Prepared, rounding: Rounding, environment: Environment | None = None, *, searches: bool | None = None
) -> RoundedRun:
    """By default the beams are searched again where only weights are rounded. Raises `NotMeasured`."""
    golden, environment = await prepared.recorded(), environment or base_environment()
    searches = not rounding.computing if searches is None else searches
    path = cache.result("rounded", prepared.golden_digest, asdict(rounding), environment.identity, searches)
    if isinstance(rounding, BackendsPrecision):
        path = prepared.reference.pool.folder / path.name  # the backend's code may change between runs
    doing = "measuring the kernels' noise" if rounding.computing else "running on rounded weights"
    job = partial(RunRounded, rounding=rounding, searches=searches)
    await on_the_reference(prepared, job, doing, environment, path, "rounded.safetensors")
    description, arrays = store.load(path, version=1)
    differences = np.split(arrays["differences"], np.cumsum([len(entry.target) for entry in golden.entries])[:-1])
    with np.errstate(all="ignore"):
        noise = measure_noise(differences, [entry.group for entry in golden.entries], arrays["overturned"].tolist())
        shifts = {entry.name: fold(moved) for entry, moved in zip(golden.entries, differences, strict=True)}
    noise = replace(noise, by_router=arrays.get("by_router", noise.by_router))
    effect = RoundingEffect(noise, shifts, [Beam(**beam) for beam in description["beams"]], routes_in(arrays))
    return RoundedRun(differences, effect, path)


async def on_the_reference(
    prepared: Prepared, job: Callable[..., Job[Any]], doing: str, environment: Environment, path: Path, file: str = ""
) -> None:
    """Runs a job that takes the reference and its golden, unless `path` has its result. Raises `NotMeasured`."""
    if cache.has(path):
        return
    reference = prepared.reference
    try:
        made = job(path=str(await reference.folder()), golden=str(prepared.golden_file.path))
        task = await reference.task_on_weights(made, doing)
    except HarnessError as error:
        raise NotMeasured("it takes the reference's weights, and they are not here", SkipCause.MACHINE) from error
    task = replace(task, import_paths=reference.case.import_paths, environment=environment)
    failure = await reference.cached(path, task, file)
    if failure and failure.kind is FailureKind.UNSUPPORTED:
        raise NotMeasured(failure.reason, SkipCause.ENGINE)
    reference.raise_for(failure, "run")
