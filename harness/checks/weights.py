"""The weights link: compares an artifact's tensors with the reference's, by checksum or by value."""

import asyncio
import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from harness.artifact import open_address
from harness.core.check import Evidence, FileCheck
from harness.core.failures import NotMeasured
from harness.core.finding import WITH_THE_REFERENCE, Finding, Link, Probe, SkipCause, Verdict, not_examined, skipped
from harness.core.roundings import Address, AsArtifact
from harness.core.step import Context, step
from harness.golden.checksums import STORAGES, Weight
from harness.golden.golden import GoldenFiles
from harness.golden.parts import Packed, Part
from harness.protocol import Unsupported
from harness.reference.recorded_artifacts import RecordedArtifact, artifacts_in, as_recorded
from harness.report.exhibits import TensorError, TensorErrors
from harness.support.spelling import some_of
from harness.weights.by_checksum import compare_by_checksum, is_uniform
from harness.weights.calibrated import items_of_grids
from harness.weights.comparison import TensorComparison, Unpaired
from harness.weights.inspection import Inspection
from harness.weights.judge import judge_weights, wrong_tensors
from harness.weights.merges import as_shipped
from harness.weights.source import ChecksummedSource
from harness.weights.types import BASE_DTYPE
from harness.weights.unpaired import items_of

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder
    from harness.sources.recorded import Files

WEIGHTS = Probe[None]("weights", "the weights")
_NOT_FOUND = (Unpaired.MISSING, Unpaired.UNREAD)
_SHOWN = 12  # characters of a digest
_ANOTHER_TYPE = "Store the weights in a type that the harness reads."


class _ChecksumTable(Part[list[Weight]]):
    """Stored as a table, which takes 200 bytes a tensor."""

    def pack(self, value: list[Weight] | None) -> Packed:
        weights = value or []
        arrays = {
            "/sums": np.array([[x.sums.get(name, (0, 0)) for name in STORAGES] for x in weights], np.uint32),
            "/summaries": np.array([[x.norm, *x.projections] for x in weights], np.float32),
        }
        return Packed([[x.name, x.rows, x.width, x.form, x.quantized, x.expected, x.lossless] for x in weights], arrays)

    def unpack(self, packed: Packed) -> list[Weight]:
        return [
            Weight(
                name=name,
                rows=rows,
                width=width,
                form=form,
                quantized=quantized,
                expected=expected,
                lossless=tuple(lossless),
                sums=dict(zip(STORAGES, map(tuple, packed.arrays["/sums"][index].tolist()), strict=True)),
                norm=float(packed.arrays["/summaries"][index, 0]),
                projections=packed.arrays["/summaries"][index, 1:],
            )
            for index, (name, rows, width, form, quantized, expected, lossless) in enumerate(packed.description)
        ]


CHECKSUMS = _ChecksumTable("checksums", list[Weight], wanted_by=ChecksummedSource, per_model=True)


class Weights(FileCheck):
    probes = (WEIGHTS,)
    link = Link.WEIGHTS
    part, needs_its_part = CHECKSUMS, False

    def record(self, reference: "Recorder") -> list[Weight]:
        from harness.reference.recording.weights import describe_weights

        return describe_weights(reference.model, reference.share_done)

    async def ask(self, files: "Files") -> Inspection:
        if files.on_record and files.on_record.runs:
            return as_recorded(files.on_record)
        artifact, source, skip = files.artifact, None, None
        try:
            source = artifact.weights()
            if isinstance(source, ChecksummedSource):
                inspection = await self._by_checksum(files)
                return await _if_smoothed(files, source, inspection) or inspection
            if source:
                return await _by_value(files)
        except Unsupported as error:
            skip = not_examined(WEIGHTS.name, str(error), advice=_ANOTHER_TYPE)
        except NotMeasured as error:
            advice = WITH_THE_REFERENCE if error.cause is SkipCause.MACHINE else _ANOTHER_TYPE
            skip = replace(skipped(WEIGHTS.name, error.cause, error.reason), advice=advice)
            recorded = artifacts_in(files.recorded.golden)
            if error.cause is SkipCause.MACHINE and recorded and not files.on_record:
                skip = _not_the_recorded_one(skip, await files.recorded.digest_of(artifact), recorded)
        non_finite = await asyncio.to_thread(artifact.non_finite)  # other cells are supervised meanwhile
        return Inspection(non_finite, skip, lacks_checksums=isinstance(source, ChecksummedSource))

    async def _by_checksum(self, files: "Files") -> Inspection:
        recorded = await files.recorded.with_part(self)
        job = match_checksums(recorded.of_the_model, files.artifact.address)
        return await recorded.reference.run(job, "judging the weights", takes_torch=False)

    def judge(self, evidence: Evidence) -> Iterator[object]:
        inspection = evidence.get(Inspection) or Inspection()
        if inspection.has_stand_ins and any(x.verdict is Verdict.DRIFT and x.sharpness for x in evidence.findings):
            inspection = _with_unread_tensors_as_wrong(inspection)
        if inspection.finding:
            yield inspection.finding
            yield from (*items_of(inspection.tensors), *items_of_grids(inspection.tensors))
        yield _errors(inspection.tensors, has_a_fault=bool(inspection.finding and inspection.finding.verdict.is_fault))


def _not_the_recorded_one(skip: Finding, own: str, recorded: Sequence[RecordedArtifact]) -> Finding:
    known = some_of([f"{each.digest[:_SHOWN]} for {each.name}" for each in recorded])
    reason = f"this is not the file that was recorded: its digest is {own[:_SHOWN]}, and the golden has {known}"
    advice = "Use the recorded file, or run `harness record` on this one where the reference is available."
    return replace(skip, reason=reason, advice=advice)


def _with_unread_tensors_as_wrong(inspection: Inspection) -> Inspection:
    """A tensor that pairs with nothing may only be laid out in another way. Wrong output shows that it is not."""
    tensors = [replace(x, unpaired=Unpaired.MISSING) if x.is_unread_and_rounded else x for x in inspection.tensors]
    return replace(inspection, tensors=tensors, finding=judge_weights(tensors))


@step
def match_checksums(_: Context, files: GoldenFiles, address: Address) -> Inspection:
    artifact = open_address(address)
    if non_finite := artifact.non_finite():
        return Inspection(non_finite)
    source = artifact.weights()
    assert isinstance(source, ChecksummedSource)
    tensors, recipe = compare_by_checksum(source, weights := (golden := files.load()).part(CHECKSUMS) or [])
    uniform_in = [dtype for dtype in STORAGES if recipe and is_uniform(recipe, weights, dtype)]
    if recipe and not uniform_in and (half := golden.declared.values(BASE_DTYPE)):
        recipe = as_shipped(recipe, weights, half[0])
    return Inspection({}, judge_weights(tensors), tensors, recipe, uniform_in=uniform_in)


@step
def compare_values(
    context: Context, files: GoldenFiles, artifact: Address, *, is_merged: bool
) -> list[TensorComparison]:
    from harness.reference.compare_weights import compare_tensors

    return compare_tensors(context, files.load(), artifact, is_merged=is_merged)


async def _if_smoothed(files: "Files", source: ChecksummedSource, by_checksum: Inspection) -> Inspection | None:
    """SmoothQuant changes norms and the matrices after them, which no checksum survives. Their values show it."""
    changed = [*wrong_tensors(by_checksum.tensors), *(x for x in by_checksum.tensors if x.unpaired in _NOT_FOUND)]
    if any(source.smoothable()) and any(x.width for x in changed) and sum(not x.width for x in changed) > 1:
        with contextlib.suppress(NotMeasured):
            by_value = await _by_value(files, runs_the_reference=True)
            return by_value if any(x.smoothed for x in by_value.tensors) else None
    return None


async def _by_value(files: "Files", *, runs_the_reference: bool = False) -> Inspection:
    artifact, recorded, environment = files.artifact, files.recorded, files.with_engine
    golden = recorded.files if artifact.is_held_to_activations or runs_the_reference else recorded.of_the_model
    is_merged = bool(recorded.reference.base)
    job = compare_values(golden, artifact.address, is_merged=is_merged)
    tensors = await recorded.reference.measure(job, "judging the weights", environment)
    if recorded.reference.case.static and any(x.smoothed for x in tensors):
        # These tensors are not the reference's, and only running it can show that their scales cancel.
        job = compare_values((await recorded.with_positions()).files, artifact.address, is_merged=is_merged)
        tensors = await recorded.reference.measure(job, "judging the weights", environment)
    # A tensor that is all NaN resembles none of the reference's, and goes by the artifact's name for it.
    non_finite = {x.name: x.non_finite for x in tensors if x.non_finite} or await asyncio.to_thread(artifact.non_finite)
    finding = None if non_finite else judge_weights(tensors)
    return Inspection(non_finite, finding, tensors, read_back=AsArtifact(artifact=artifact.address))


def _errors(tensors: Sequence[TensorComparison], *, has_a_fault: bool) -> TensorErrors:
    wrong = {x.name for x in wrong_tensors(tensors)}
    wrong |= {x.name for x in tensors if x.unpaired == Unpaired.MISSING or x.misplaced_as}
    return TensorErrors(
        TensorError(
            name=x.name,
            error=None if x.unpaired or not math.isfinite(x.error) else float(f"{x.error:.3g}"),
            bound=float(f"{x.bound:.3g}"),
            wrong=bool(x.non_finite) or (has_a_fault and x.name in wrong),
        )
        for x in tensors
        if x.unpaired not in (Unpaired.EXTRA, Unpaired.LEFT_OUT, Unpaired.UNUSED)
    )
