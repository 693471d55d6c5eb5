"""The weights link: holds an artifact's tensors to the reference's, once for all of its cells."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

from harness.artifact import Artifact
from harness.compare.verdict import Finding, Link, SkipCause, Verdict, skipped
from harness.install.environment import Environment
from harness.protocol import Unsupported
from harness.runner.environments import base_environment, base_with_build
from harness.runner.prepare import Prepared
from harness.runner.rounded import NotMeasured, on_the_reference
from harness.support import cache
from harness.support.files import digest, read_json, stamp, write_json
from harness.trace.checksums import Weight
from harness.trace.golden import Golden, load_golden
from harness.weights.by_checksum import Recipe, compare_by_checksum
from harness.weights.comparison import TensorComparison
from harness.weights.judge import judge_weights
from harness.weights.source import ChecksummedSource
from harness.wire.jobs import AddChecksums, AsArtifact, CompareWeights


@dataclass(frozen=True)
class Inspection:
    non_finite: dict[str, int] = field(default_factory=dict)
    finding: Finding | None = None
    tensors: Sequence[TensorComparison] = ()
    # There are two ways to give the reference the artifact's weights: to round its own alike, or to read them back.
    recipe: Recipe | None = None
    read_back: tuple[AsArtifact, Environment] | None = None
    lacks_checksums: bool = False  # the golden has none, and the reference is not here

    @property
    def was_checked(self) -> bool:
        return self.finding is not None and self.finding.verdict is not Verdict.SKIP

    @property
    def may_be_read_back(self) -> bool:
        """On weights that are wrong, the artifact would vouch for itself."""
        return self.finding is not None and (self.finding.may_be_a_layout or not self.finding.verdict.is_fault)

    @property
    def has_stand_ins(self) -> bool:
        """Whether some rounded tensors could not be read, so that the reference has noise in their place."""
        return any(x.is_unread_and_rounded for x in self.tensors)


async def inspect(prepared: Prepared, artifact: Artifact, runtime: Environment) -> Inspection:
    key = f"inspect {type(artifact).__name__} {artifact.path} {runtime.identity}"
    key += f" {prepared.golden_file.destination}" if artifact.is_held_to_activations else ""
    return await prepared.reference.once(key, lambda: _inspect(prepared, artifact, runtime))


async def _inspect(prepared: Prepared, artifact: Artifact, runtime: Environment) -> Inspection:
    """Files are read in a thread, so that other cells are supervised meanwhile."""
    try:
        source, skip = artifact.weights(), None
    except Unsupported as error:
        source, skip = None, skipped("weights", SkipCause.ENGINE, str(error), Link.WEIGHTS)
    golden = await prepared.recorded()
    try:
        if isinstance(source, ChecksummedSource):
            weights = golden.weights or await _checksums(prepared, golden)
            return await asyncio.to_thread(_by_checksum, artifact, source, weights, _model_of(golden))
        if source:
            return await _by_value(prepared, artifact, base_with_build(runtime), _model_of(golden))
    except NotMeasured as error:
        skip = skipped("weights", error.cause, error.reason, Link.WEIGHTS)
    non_finite = await asyncio.to_thread(artifact.non_finite)
    return Inspection(non_finite, skip, lacks_checksums=isinstance(source, ChecksummedSource))


def _model_of(golden: Golden) -> str:
    """The weights link does not depend on the inputs."""
    return digest([golden.provenance.fingerprint | {"inputs": ""}, golden.provenance.versions])


async def _checksums(prepared: Prepared, golden: Golden) -> list[Weight]:
    path = cache.result("checksums", _model_of(golden))
    await on_the_reference(prepared, AddChecksums, "taking checksums", base_environment(), path, "golden.safetensors")
    return load_golden(path).weights


async def _by_value(prepared: Prepared, artifact: Artifact, environment: Environment, model: str) -> Inspection:
    rounding = AsArtifact(artifact=artifact.address, stamp=stamp(artifact.files()))
    inputs = prepared.golden_digest if artifact.is_held_to_activations else ""
    path = cache.result("compared", model, rounding.stamp, environment.identity, inputs)
    job = partial(CompareWeights, artifact=artifact.address, is_merged=prepared.reference.is_merged)
    await on_the_reference(prepared, job, "judging the weights", environment, path)
    tensors = [TensorComparison(**tensor) for tensor in read_json(path)]
    # A tensor that is all NaN resembles none of the reference's, and goes by the artifact's name for it.
    non_finite = {x.name: x.non_finite for x in tensors if x.non_finite} or await asyncio.to_thread(artifact.non_finite)
    finding = None if non_finite else judge_weights(tensors)
    return Inspection(non_finite, finding, tensors, read_back=(rounding, environment))


def _by_checksum(artifact: Artifact, source: ChecksummedSource, weights: list[Weight], model: str) -> Inspection:
    # An artifact is not read again while its files are untouched.
    path = cache.result("weights", stamp(artifact.files()), model)
    if not cache.has(path):
        if non_finite := artifact.non_finite():
            return Inspection(non_finite)
        compared, recipe = compare_by_checksum(source, weights)
        write_json(path, [list(map(asdict, compared)), recipe])
    described, recipe = read_json(path)
    tensors = [TensorComparison(**tensor) for tensor in described]
    return Inspection({}, judge_weights(tensors), tensors, recipe)
