"""The noise of a folder that rounds only some of its weights. A golden has that of rounding them all."""

from dataclasses import replace
from pathlib import Path

from harness import cache
from harness.errors import HarnessError
from harness.files import digest
from harness.folder import read_folder
from harness.protocol import Loaded
from harness.runner.prepare import Prepared
from harness.trace import store
from harness.trace.golden import Golden
from harness.trace.noise import Noise, stored_only


async def for_mixed_types(golden: Golden, path: Path, loaded: Loaded, prepared: Prepared) -> tuple[Golden, str]:
    """The golden with the noise of what the folder stores, or else unchanged, and why that cannot be measured."""
    if len(loaded.stored) < 2 or not (path / "model.bin").is_file() or loaded.computed != "float32":
        return golden, ""
    if not (partly := [x for x in read_folder(path).partly_stored() if stored_only(x) in golden.noise]):
        return golden, ""
    stat = (path / "model.bin").stat()
    known = cache.entry("noise", digest([prepared.golden_digest, str(path), stat.st_size, stat.st_ctime_ns]))
    if not cache.has(known):
        try:
            source = await prepared.reference.folder()
        except HarnessError:
            return golden, f"only some weights are stored as {partly[0]}, and measuring their noise takes the reference"
        arguments = {"path": str(source), "golden": str(prepared.golden_file.path), "converted": str(path)}
        await prepared.reference.make("partial_noise", "measuring noise", known, dtypes=partly, **arguments)
    names, arrays = store.load(known, version=1)
    noise = {stored_only(name): Noise(arrays[f"{name}/by_sequence"], arrays[f"{name}/by_slice"]) for name in names}
    return replace(golden, noise=golden.noise | noise), ""
