"""The noise of an artifact that rounds only some of its weights. A golden has that of rounding them all."""

from dataclasses import replace
from pathlib import Path

from harness import cache, registry
from harness.cluster.pool import Pool
from harness.errors import HarnessError
from harness.files import digest
from harness.jobs import MeasurePartialNoise
from harness.protocol import Loaded
from harness.runner.prepare import Prepared
from harness.trace import store
from harness.trace.golden import Golden
from harness.trace.noise import Noise, stored_only


async def for_mixed_types(
    golden: Golden, path: Path, loaded: Loaded, prepared: Prepared, pool: Pool
) -> tuple[Golden, str]:
    """The golden with the noise of what the artifact stores, or else unchanged, and why that cannot be measured."""
    if len(loaded.stored) < 2 or loaded.computed != "float32" or not (engine := registry.owner_of(path)):
        return golden, ""
    if not (marks := engine.partly_rounded(path)):
        return golden, ""
    reference, dtypes = prepared.reference, list(marks)
    known = cache.entry("noise", digest([prepared.golden_digest, {name: x.tolist() for name, x in marks.items()}]))
    if not cache.has(known):
        try:
            source, memory = await reference.folder(), (await reference.shape()).recording_bytes
        except HarnessError:
            return golden, f"only some weights are stored as {dtypes[0]}, and measuring their noise takes the reference"
        with cache.work_folder() as scratch:
            store.save(scratch / "marks", version=1, description=dtypes, arrays=marks)
            job = MeasurePartialNoise(
                path=str(source), golden=str(prepared.golden_file.path), marks=str(scratch / "marks")
            )
            async with pool.run(replace(reference.task(job, "measuring noise"), memory=memory)) as outcome:
                reference.value_of(outcome, "run")
                cache.publish(outcome.folder / "0" / "noise.safetensors", known)
    _, arrays = store.load(known, version=1)
    noise = {stored_only(name): Noise(arrays[f"{name}/by_sequence"], arrays[f"{name}/by_slice"]) for name in dtypes}
    return replace(golden, noise=golden.noise | noise), ""
