"""The weights link: holds an artifact's tensors to the reference's, once for all of its cells."""

import asyncio
from dataclasses import dataclass, field

from harness.artifact import Artifact
from harness.compare.verdict import Finding, Link, SkipCause, Verdict, skipped
from harness.install.environment import Environment
from harness.protocol import Unsupported
from harness.runner.environments import base_with_build
from harness.runner.prepare import Prepared
from harness.runner.rounded import NotMeasured, RoundedRun, rounded_run
from harness.support import cache
from harness.support.files import read_json, stamp, write_json
from harness.trace.golden import Golden
from harness.weights.by_checksum import Recipe, compare_by_checksum
from harness.weights.judge import judge_weights
from harness.weights.source import ChecksummedSource
from harness.wire.jobs import AsArtifact


@dataclass(frozen=True)
class Inspection:
    non_finite: dict[str, int] = field(default_factory=dict)
    finding: Finding | None = None
    # There are two ways to give the reference the artifact's weights: to round its own alike, or to read them back.
    recipe: Recipe | None = None
    read_back: tuple[AsArtifact, RoundedRun] | None = None
    golden_lacks_checksums: bool = False

    @property
    def was_checked(self) -> bool:
        return self.finding is not None and self.finding.verdict is not Verdict.SKIP


async def inspect(prepared: Prepared, artifact: Artifact, runtime: Environment) -> Inspection:
    key = f"inspect {type(artifact).__name__} {artifact.path} {runtime.identity}"
    return await prepared.reference.once(key, lambda: _inspect(prepared, artifact, runtime))


async def _inspect(prepared: Prepared, artifact: Artifact, runtime: Environment) -> Inspection:
    """Files are read in a thread, so that other cells are supervised meanwhile."""
    try:
        source, skip = artifact.weights(), None
    except Unsupported as error:
        source, skip = None, skipped("weights", SkipCause.ENGINE, str(error), Link.WEIGHTS)
    if isinstance(source, ChecksummedSource):
        golden = await prepared.recorded()
        return await asyncio.to_thread(_by_checksum, artifact, source, golden, prepared.golden_digest)
    non_finite = await asyncio.to_thread(artifact.non_finite)
    if not source:
        return Inspection(non_finite, skip)

    rounding = AsArtifact(artifact=artifact.address, stamp=stamp(artifact.files()))
    try:
        run = await rounded_run(prepared, rounding, base_with_build(runtime))
    except NotMeasured as error:
        return Inspection(non_finite, skipped("weights", error.cause, error.reason, Link.WEIGHTS))
    # A tensor that is all NaN resembles none of the reference's, and goes by the artifact's name for it.
    non_finite = {tensor.name: tensor.non_finite for tensor in run.tensors if tensor.non_finite} or non_finite
    return Inspection(non_finite, None if non_finite else judge_weights(run.tensors), read_back=(rounding, run))


def _by_checksum(artifact: Artifact, source: ChecksummedSource, golden: Golden, golden_digest: str) -> Inspection:
    # A sound artifact is not read again while its files are untouched.
    path = cache.result("weights", stamp(artifact.files()), golden_digest)
    if cache.has(path):
        reason, recipe = read_json(path)
        return Inspection({}, Finding("weights", Verdict.PASS, reason, link=Link.WEIGHTS), recipe)
    if (non_finite := artifact.non_finite()) or not golden.weights:
        return Inspection(non_finite, golden_lacks_checksums=not golden.weights)
    tensors, recipe = compare_by_checksum(source, golden.weights)
    if (finding := judge_weights(tensors)).verdict is Verdict.PASS:
        write_json(path, [finding.reason, recipe])
    return Inspection({}, finding, recipe)
