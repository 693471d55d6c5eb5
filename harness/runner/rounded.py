"""Runs of the reference with a rounding that its golden does not have. Each is made on first need, and kept."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from harness import registry
from harness.runner.prepare import Prepared
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import digest, stamp
from harness.trace import store
from harness.trace.closeness import Closeness
from harness.trace.golden import Beam, Golden
from harness.trace.noise import Noise, measure_noise
from harness.trace.sketch import Floats
from harness.wire.jobs import Rounding, RunRounded
from harness.wire.messages import FailureKind


@dataclass(frozen=True)
class RoundedRun:
    differences: list[Floats]  # from the golden's sketches, by entry
    noise: Noise
    beams: list[Beam]
    tensors: list[Closeness]  # where the weights are an artifact's

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(difference).all() for difference in self.differences)


class RoundedRuns:
    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self._reference = prepared, prepared.reference

    async def get(self, golden: Golden, rounding: Rounding) -> RoundedRun | None:
        run = await self.attempt(golden, rounding)
        return run if isinstance(run, RoundedRun) and run.is_finite else None

    async def attempt(
        self, golden: Golden, rounding: Rounding, variables: Mapping[str, str] | None = None
    ) -> RoundedRun | str:
        """The run, or why there is none."""
        artifact = Path(rounding.artifact)
        owner = registry.owner_of(artifact) if rounding.artifact else None
        name = digest([self._prepared.golden_digest, asdict(rounding), owner and stamp(owner.files(artifact))])
        # A backend's own code may change between runs.
        known = (self._reference.pool.folder if rounding.precision else cache.root() / "rounded") / name
        if not cache.has(known) and (
            why := await self._reference.once(str(known), lambda: self._make(rounding, known, dict(variables or {})))
        ):
            return why
        description, arrays = store.load(known, version=1)
        differences = np.split(arrays["differences"], np.cumsum([len(entry.target) for entry in golden.entries])[:-1])
        with np.errstate(all="ignore"):
            noise = measure_noise(differences, [x.group for x in golden.entries], arrays["overturned"].tolist())
        beams, tensors = [Beam(**x) for x in description["beams"]], [Closeness(**x) for x in description["tensors"]]
        return RoundedRun(differences, noise, beams, tensors)

    async def _make(self, rounding: Rounding, destination: Path, variables: dict[str, str]) -> str:
        reference = self._reference
        try:
            source, memory = await reference.folder(), (await reference.shape()).recording_bytes
        except HarnessError:
            return "it takes the reference's weights, and they are not here"
        job = RunRounded(path=str(source), golden=str(self._prepared.golden_file.path), rounding=rounding)
        task = reference.task(
            job, "reading weights" if rounding.reader and not rounding.inputs_too else "measuring noise"
        )
        environment = replace(task.environment, variables=variables)
        paths = (str(reference.case.folder), str(Path.cwd()))
        async with reference.pool.run(
            replace(task, memory=memory, import_paths=paths, environment=environment)
        ) as outcome:
            if outcome.failure and outcome.failure.kind is FailureKind.UNSUPPORTED:
                return outcome.failure.reason
            reference.value_of(outcome, "round")
            cache.publish(outcome.folder / "0" / "rounded.safetensors", destination)
        return ""
