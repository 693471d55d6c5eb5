"""Runs of the reference with a rounding that its golden does not have. Each is made on first need, and kept."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness.artifact import Artifact
from harness.compare.verdict import SkipCause
from harness.install.environment import Environment
from harness.runner.environments import base_environment
from harness.runner.prepare import Prepared
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import read_json, stamp
from harness.trace import store
from harness.trace.golden import Beam, RoundingEffect
from harness.trace.noise import fold, measure_noise
from harness.trace.sketch import Floats
from harness.weights.comparison import TensorComparison
from harness.wire.jobs import AsArtifact, BackendsPrecision, CompareWeights, Rounding, RunRounded
from harness.wire.messages import FailureKind, Job


class NotMeasured(Exception):
    def __init__(self, reason: str, cause: SkipCause) -> None:
        self.reason, self.cause = reason, cause


@dataclass(frozen=True)
class RoundedRun:
    differences: list[Floats]  # from the golden's sketches, by entry
    effect: RoundingEffect
    tensors: list[TensorComparison]  # where the weights are an artifact's

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(difference).all() for difference in self.differences)


async def finite_run(prepared: Prepared, rounding: Rounding) -> RoundedRun | None:
    try:
        run = await rounded_run(prepared, rounding)
    except NotMeasured:
        return None
    return run if run.is_finite else None


async def rounded_run(prepared: Prepared, rounding: Rounding, environment: Environment | None = None) -> RoundedRun:
    """Raises `NotMeasured`."""
    golden, environment = await prepared.recorded(), environment or base_environment()
    path = cache.result("rounded", prepared.golden_digest, asdict(rounding), environment.identity)
    if isinstance(rounding, BackendsPrecision):
        path = prepared.reference.pool.folder / path.name  # the backend's code may change between runs
    if not cache.has(path):
        doing = "reading weights" if isinstance(rounding, AsArtifact) and not rounding.computing else "measuring noise"
        job = partial(RunRounded, rounding=rounding)
        await _on_the_reference(prepared, job, doing, environment, path, "rounded.safetensors")
    description, arrays = store.load(path, version=1)
    differences = np.split(arrays["differences"], np.cumsum([len(entry.target) for entry in golden.entries])[:-1])
    with np.errstate(all="ignore"):
        noise = measure_noise(differences, [entry.group for entry in golden.entries], arrays["overturned"].tolist())
        shifts = {entry.name: fold(moved) for entry, moved in zip(golden.entries, differences, strict=True)}
    effect = RoundingEffect(noise, shifts, [Beam(**beam) for beam in description["beams"]])
    return RoundedRun(differences, effect, [TensorComparison(**tensor) for tensor in description["tensors"]])


async def compared_weights(prepared: Prepared, artifact: Artifact, environment: Environment) -> list[TensorComparison]:
    """The weights link alone, with no run. Raises `NotMeasured`."""
    path = cache.result("compared", prepared.golden_digest, stamp(artifact.files()), environment.identity)
    if not cache.has(path):
        job = partial(CompareWeights, artifact=artifact.address)
        await _on_the_reference(prepared, job, "reading weights", environment, path)
    return [TensorComparison(**tensor) for tensor in read_json(path)]


async def _on_the_reference(
    prepared: Prepared, job: Callable[..., Job[Any]], doing: str, environment: Environment, path: Path, file: str = ""
) -> None:
    reference = prepared.reference
    try:
        source, memory = await reference.folder(), (await reference.shape()).recording_bytes
    except HarnessError as error:
        raise NotMeasured("it takes the reference's weights, and they are not here", SkipCause.MACHINE) from error
    task = reference.task(job(path=str(source), golden=str(prepared.golden_file.path)), doing)
    task = replace(task, memory=memory, import_paths=reference.case.import_paths, environment=environment)
    failure = await reference.cached(path, task, file)
    if failure and failure.kind is FailureKind.UNSUPPORTED:
        raise NotMeasured(failure.reason, SkipCause.ENGINE)
    reference.raise_for(failure, "round")
