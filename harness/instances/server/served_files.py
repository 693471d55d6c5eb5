"""Gets a file to hold a running server to, where the user has named none."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from harness import registry
from harness.artifact import Artifact
from harness.core.failures import StepFailed
from harness.core.finding import note
from harness.instances.server.answers import SAME_SIZE, Description, NamedWeights
from harness.protocol import Loaded
from harness.reference.recorded_artifacts import RecordedArtifact, artifacts_in, as_recorded
from harness.runner.cell_run import CellRun
from harness.runner.driver import driver_of
from harness.sources.targets import Conversion
from harness.support.disk import free_disk
from harness.support.errors import HarnessError
from harness.weights.inspection import Inspection

_DISK_MULTIPLE = 2  # of what converting takes, so that a serving host keeps its room


async def with_the_named_file(run: CellRun, named: NamedWeights) -> CellRun | None:
    """The cell with the file that a server on this host names, if that is a model of this kind and can be checked."""
    path, reference = Path(named.path), run.prepared.reference
    has_records = bool(artifacts_in(run.recorded.golden))
    if _is_on_its_golden_alone(run) and not has_records:
        return None
    with contextlib.suppress(HarnessError, OSError, ValueError):
        # A folder can bring code, which only the user's own word may allow. Where it is relative, only a size can
        # show that it is the server's.
        is_safe = path.is_file() or (path.is_dir() and not reference.case.reference.trust_remote_code)
        if not (is_safe and (path.is_absolute() or named.size) and (engine := registry.owner_of(path))):
            return None
        variant = run.driver.variant.model_copy(update={"backend": engine.name, "path": str(path.absolute())})
        if run.recorded.golden.facts.task not in engine.tasks or engine.installation.lacks(variant):
            return None
        if not has_records:
            await reference.folder()  # without the reference's weights or a record, a file is of no use
        found = await CellRun.open(run.prepared, run.settings, run.libraries, run.cell, driver_of(variant))
        if not _has_the_size(found, named.size):
            return None
        found = await found.with_files_examined()
        inspection = found.observation(Inspection)
        if inspection.was_checked or inspection.non_finite or (has_records and not reference.is_here):
            said = note(f"The server names {path}, which is on this host, so that was checked as its weights.")
            return replace(found, of_files=[*found.of_files, said])
    return None


async def may_be_another_release(given: CellRun, named: NamedWeights) -> bool:
    """Whether the server names a file that has the given one's kind and size, and other bytes.

    Two releases of a fine-tune can differ by less than the server's limit. A file of another size fails by that.
    """
    path, engine, inspection = Path(named.path), given.driver.variant.engine, given.observation(Inspection)
    if inspection.non_finite or (inspection.finding and inspection.finding.verdict.is_fault):
        return False
    with contextlib.suppress(HarnessError, OSError, ValueError):
        if path.samefile(given.artifact.path) or not (engine.recognises(path) and _has_the_size(given, named.size)):
            return False
        served = engine.open(path, given.driver.variant)
        return await given.recorded.digest_of(served) != await given.recorded.digest_of(given.artifact)
    return False


class _OnRecord(Artifact):
    """A file that is not here, as far as the golden knows it."""

    def __init__(self, recorded: RecordedArtifact) -> None:
        self.path, self._recorded = Path(recorded.name), recorded
        self.has_own_rounding = recorded.has_own_rounding
        self.computes_as_the_reference = recorded.computes_as_the_reference
        self.kernel_options, self.kernels_vary_with = tuple(recorded.kernel_options), tuple(recorded.kernels_vary_with)

    def precisions(self, device: str) -> list[str]:
        return self._recorded.precisions

    def contents(self) -> Loaded:
        return Loaded(computed="", stored=self._recorded.stored, whole_bytes=self._recorded.weight_bytes)


def with_each_recorded_file(run: CellRun, said: Description) -> Iterator[CellRun]:
    """The cell with each of the golden's files that the server may have, by what it says of its weights."""
    for recorded in (each for each in artifacts_in(run.recorded.golden) if each.runs):
        likely = replace(run, artifact=_OnRecord(recorded), of_files=[as_recorded(recorded)])
        if _has_the_size(likely, said.weight_bytes if recorded.weight_bytes else None):
            yield likely


async def with_a_plain_quantization(run: CellRun, said: Description) -> CellRun | None:
    """The cell with the reference quantized to the type that the server names, by the server's own tools."""
    if not (recipe := said.precision.recipe) or _is_on_its_golden_alone(run):
        return None
    engine, reference = registry.find(recipe.engine), run.prepared.reference
    variant = run.driver.variant.model_copy(update={"backend": engine.name})
    if not engine.converter or engine.installation.lacks(variant):
        return None
    driver = driver_of(variant)
    driver.target = target = Conversion(variant, engine.converter, recipe.options)
    with contextlib.suppress(HarnessError, StepFailed):
        has_room = free_disk() > _DISK_MULTIPLE * target.needs(await reference.shape()).disk
        if not (has_room or target.is_made(reference, run.libraries)):
            return None
        made = await CellRun.open(run.prepared, run.settings, run.libraries, run.cell, driver)
        return await made.with_files_examined() if _has_the_size(made, said.weight_bytes) else None
    return None


def _is_on_its_golden_alone(run: CellRun) -> bool:
    """Under --frozen, no reference is downloaded for this."""
    reference = run.prepared.reference
    return run.settings.frozen and not (reference.seeded or "weights" in reference.fingerprint)


def _has_the_size(run: CellRun, size: int | None) -> bool:
    contents = run.artifact.contents()
    return not size or bool(contents and abs(contents.whole_bytes / size - 1) <= SAME_SIZE)
