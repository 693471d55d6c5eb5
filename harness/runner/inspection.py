"""The weights link: holds an artifact's tensors to the reference's, once for all of its cells."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from harness.artifact import Artifact
from harness.compare.verdict import Finding, Link, SkipCause, Verdict, skipped
from harness.install.environment import Environment
from harness.protocol import Unsupported
from harness.runner.environments import base_with_build
from harness.runner.prepare import Prepared
from harness.runner.rounded import NotMeasured, RoundedRun, compared_weights, rounded_run
from harness.support import cache
from harness.support.files import read_json, stamp, write_json
from harness.trace.golden import Golden
from harness.weights.by_checksum import Recipe, compare_by_checksum
from harness.weights.comparison import TensorComparison
from harness.weights.judge import judge_weights
from harness.weights.source import ChecksummedSource
from harness.wire.jobs import AsArtifact


@dataclass(frozen=True)
class Inspection:
    non_finite: dict[str, int] = field(default_factory=dict)
    finding: Finding | None = None
    tensors: Sequence[TensorComparison] = ()
    # There are two ways to give the reference the artifact's weights: to round its own alike, or to read them back.
    recipe: Recipe | None = None
    read_back: tuple[AsArtifact, RoundedRun] | None = None
    golden_lacks_checksums: bool = False

    @property
    def was_checked(self) -> bool:
        return self.finding is not None and self.finding.verdict is not Verdict.SKIP

    @property
    def has_stand_ins(self) -> bool:
        """Whether some rounded tensors could not be read, so that the reference has noise in their place."""
        return any(x.is_unread_and_rounded for x in self.tensors)


async def inspect(prepared: Prepared, artifact: Artifact, runtime: Environment) -> Inspection:
    key = f"inspect {type(artifact).__name__} {artifact.path} {runtime.identity}"
    return await prepared.reference.once(key, lambda: _inspect(prepared, artifact, runtime))


async def _inspect(prepared: Prepared, artifact: Artifact, runtime: Environment) -> Inspection:
    """Files are read in a thread, so that other cells are supervised meanwhile."""
    try:
        source, skip = artifact.weights(), None
    except Unsupported as error:
        source, skip = None, skipped("weights", SkipCause.ENGINE, str(error), Link.WEIGHTS)
    golden = await prepared.recorded()
    if isinstance(source, ChecksummedSource) and golden.weights:
        return await asyncio.to_thread(_by_checksum, artifact, source, golden, prepared.golden_digest)
    non_finite = await asyncio.to_thread(artifact.non_finite)
    if not source:
        return Inspection(non_finite, skip)

    environment, read_back = base_with_build(runtime), None
    lacks_checksums = isinstance(source, ChecksummedSource)
    try:
        if lacks_checksums or prepared.reference.case.static:
            tensors = await compared_weights(prepared, artifact, environment)
        else:
            rounding = AsArtifact(artifact=artifact.address, stamp=stamp(artifact.files()))
            read_back = rounding, await rounded_run(prepared, rounding, environment)
            tensors = read_back[1].tensors
    except NotMeasured as error:
        skip = skipped("weights", error.cause, error.reason, Link.WEIGHTS)
        return Inspection(non_finite, skip, golden_lacks_checksums=lacks_checksums)
    # A tensor that is all NaN resembles none of the reference's, and goes by the artifact's name for it.
    non_finite = {tensor.name: tensor.non_finite for tensor in tensors if tensor.non_finite} or non_finite
    finding = None if non_finite else judge_weights(tensors)
    return Inspection(non_finite, finding, tensors, read_back=read_back, golden_lacks_checksums=lacks_checksums)


def _by_checksum(artifact: Artifact, source: ChecksummedSource, golden: Golden, golden_digest: str) -> Inspection:
    # An artifact is not read again while its files are untouched.
    path = cache.result("weights", stamp(artifact.files()), golden_digest)
    if not cache.has(path):
        if non_finite := artifact.non_finite():
            return Inspection(non_finite)
        compared, recipe = compare_by_checksum(source, golden.weights)
        write_json(path, [list(map(asdict, compared)), recipe])
    described, recipe = read_json(path)
    tensors = [TensorComparison(**tensor) for tensor in described]
    return Inspection({}, judge_weights(tensors), tensors, recipe)
