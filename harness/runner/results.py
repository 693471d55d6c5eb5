"""Makes a cell's result of its judgement, and of what was observed as it ran."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from harness import registry
from harness.case.case import is_on_hub
from harness.case.terms import in_flags, in_keys
from harness.cluster.task import Outcome
from harness.compare.coverage import required_probes
from harness.compare.expectation import Expectation, NoExpectation
from harness.compare.inventory import Item, Standing
from harness.compare.judge import Judgement
from harness.compare.verdict import Link, SkipCause, Verdict
from harness.report.evidence import evidence_of, texts_of
from harness.report.model import CellResult, ProbeResult, RankResult, TensorError, Unexamined
from harness.runner.environments import Libraries, base_environment
from harness.runner.options import Settings
from harness.runner.outputs import Outputs
from harness.runner.plan import CellKey
from harness.runner.prepare import Prepared
from harness.runner.remarks import again, staging_note
from harness.support.dtypes import AS_SERVED, precision_name
from harness.support.errors import HarnessError
from harness.trace.trace import Trace
from harness.weights.comparison import TensorComparison, Unpaired
from harness.weights.judge import wrong_tensors
from harness.wire.jobs import Measured
from harness.wire.messages import Failure, FailureKind

_MOST_NOTES = 8  # report.json has the rest
_INTERFACE_ERRORS = ("AttributeError", "ImportError", "KeyError", "TypeError", "ValueError")


class ResultMaker:
    """Makes the results of one case's cells, under one set of libraries."""

    def __init__(self, prepared: Prepared, settings: Settings, libraries: Libraries) -> None:
        self._prepared, self._settings, self._libraries = prepared, settings, libraries

    def of(self, cell: CellKey, judgement: Judgement, *, device: str = "", converted: bool = True) -> CellResult:
        prepared, target = self._prepared, self._prepared.targets[cell.variant]
        variant, rehearsal = target.variant, target.variant.engine.sharding.rehearsal
        device = device or ("cpu" if prepared.planned(cell).rehearsed else prepared.device)
        sharded_on_cpu = cell.ranks > 1 and device == "cpu" and converted and judgement.verdict is not Verdict.SKIP
        is_altered = target.has_own_files or variant.url or variant.load or variant.env
        unexamined = _by_reason(judgement.items, Standing.NOT_EXAMINED)
        noted = list(dict.fromkeys(f"{x.reason}." for x in judgement.items if x.standing is Standing.NOTED))[
            :_MOST_NOTES
        ]
        # Advice names a setting as this user gives it.
        said = in_flags if prepared.reference.case.is_from_flags else in_keys
        findings = [replace(x, reason=said(x.reason), advice=said(x.advice)) for x in judgement.findings]
        return CellResult(
            case_shown_as=prepared.reference.case.title,
            shown_as=self._shown_as(cell),
            file_type=target.type_name,
            case=prepared.reference.case.name,
            variant=cell.variant,
            dtype=cell.dtype,
            ranks=cell.ranks,
            device=device,
            miniature=prepared.reference.miniature,
            backend=variant.backend,
            is_reference=variant.backend == registry.REFERENCE and not is_altered,
            converted=converted,
            rehearsed=sharded_on_cpu and rehearsal is not None,
            strict=self._settings.strict,
            versions={},
            asked=self._libraries.asked,
            again=self.again(cell),
            verdict=judgement.verdict,
            failed=judgement.verdict.is_fault,
            reason=said(judgement.reason),
            where=judgement.where,
            skip_cause=judgement.skip_cause,
            impossible=judgement.skip_cause is SkipCause.NOT_APPLICABLE,
            probes=[ProbeResult.of(finding) for finding in findings],
            kl=judgement.quality.kl if judgement.quality else None,
            changed_tokens=judgement.quality.changed_tokens if judgement.quality else None,
            quality=judgement.quality,
            hides_below=judgement.hides_below,
            checked=_by_reason(judgement.items, Standing.CHECKED),
            harmless=_by_reason(judgement.items, Standing.HARMLESS, Standing.NOTED),
            not_examined=[Unexamined(item=x, reason=said(why)) for why, names in unexamined.items() for x in names],
            notes=[*map(said, (*noted, *judgement.notes)), *([rehearsal.note] if rehearsal and sharded_on_cpu else [])],
        )

    def label(self, cell: CellKey) -> str:
        precision = precision_name(self._prepared.targets[cell.variant].type_name, cell.dtype)
        ranks = f" · {cell.ranks} ranks" if cell.ranks > 1 else ""
        return (self._shown_as(cell) or cell.variant) + ("" if cell.dtype == AS_SERVED else f" ({precision})") + ranks

    def _shown_as(self, cell: CellKey) -> str:
        case = self._prepared.reference.case
        if case.command[0] != "check":
            return ""
        variant = case.variants[cell.variant]
        if variant.path and not variant.url:
            return case.command[2] if is_on_hub(case.command[2], case.folder) else Path(variant.path).name
        return variant.url or variant.backend

    def again(self, cell: CellKey) -> str:
        return again(self._prepared, cell, self._settings, self._libraries.options)

    def skip(self, cell: CellKey, cause: SkipCause, reason: str) -> CellResult:
        return self.of(cell, Judgement(verdict=Verdict.SKIP, reason=reason, skip_cause=cause))

    def untestable(self, cell: CellKey, step: str, reason: str) -> CellResult:
        """A matrix has asked for versions that cannot "install", "convert" or "run"."""
        result = self.skip(cell, SkipCause.EARLIER_STEP, f"cannot {step}: {reason}")
        result.untestable = step
        return result

    def of_failure(self, cell: CellKey, failure: Failure, step: str) -> CellResult:
        """The worker that was to "convert" or "run" has failed. Raises HarnessError where that is no verdict."""
        in_matrix, kind, reason = bool(self._libraries.asked), failure.kind, failure.reason
        where = f"{self._prepared.reference.case.name}, variant {cell.variant}"
        if in_matrix and (kind is FailureKind.USER or (step == "convert" and self._versions_clash(failure))):
            result = self.untestable(cell, step, reason.removeprefix("the worker raised while converting: "))
        elif kind is FailureKind.USER:
            raise HarnessError(f"{where}: {reason}")
        elif kind is FailureKind.IMPORT and not in_matrix:
            raise HarnessError(f"{where}: {reason}. Install what it lacks.")
        elif kind is FailureKind.UNSUPPORTED:
            result = self.skip(cell, SkipCause.ENGINE, reason)
        else:
            if kind is FailureKind.IMPORT:
                kind, reason = FailureKind.CRASH, f"the release installs, but {reason}"
            result = self.of(cell, Judgement(verdict=Verdict(kind), reason=reason), converted=step != "convert")
        result.converted = step != "convert"
        result.details = "" if result.skip_cause is SkipCause.ENGINE else failure.details
        return result

    def _versions_clash(self, failure: Failure) -> bool:
        """Whether an older release trips over another's interface. A new one that breaks is what a nightly is for."""
        installed, converting = base_environment().versions, self._libraries.converter.versions
        older = any(Version(converting[name]) < Version(Version(version).public) for name, version in installed.items())
        return failure.kind is FailureKind.UNSUPPORTED or (older and failure.exception in _INTERFACE_ERRORS)


def _by_reason(items: Sequence[Item], *standings: Standing) -> dict[str, list[str]]:
    """A checked item's reason is its probe."""
    names: dict[str, dict[str, None]] = {}
    for item in (item for item in items if item.standing in standings):
        names.setdefault(item.reason or item.probes[0], {})[item.name] = None
    return {reason: list(own) for reason, own in names.items()}


def add_tensors(result: CellResult, tensors: Sequence[TensorComparison]) -> None:
    has_a_fault = Link.WEIGHTS in result.broken_links
    wrong = {x.name for x in wrong_tensors(tensors)} | {
        x.name for x in tensors if x.unpaired == Unpaired.MISSING or x.misplaced_as
    }
    result.tensors = [
        TensorError(
            name=x.name,
            error=None if x.unpaired or not math.isfinite(x.error) else float(f"{x.error:.3g}"),
            bound=float(f"{x.bound:.3g}"),
            wrong=bool(x.non_finite) or (has_a_fault and x.name in wrong),
        )
        for x in tensors
        if x.unpaired not in (Unpaired.EXTRA, Unpaired.LEFT_OUT)
    ]


def add_measurements(result: CellResult, outcome: Outcome[Measured], traces: Sequence[Trace]) -> None:
    loaded = traces[0].loaded
    result.stored, result.computed, result.whole_bytes = list(loaded.stored), loaded.computed, loaded.whole_bytes
    result.by_rank = [
        RankResult(
            weight_bytes=max(trace.loaded.rank_bytes, 0),
            split_layers=len(trace.loaded.split_layers),
            load_peak_bytes=measured.load_peak_bytes,
            resident_bytes=measured.resident_bytes,
            device_bytes=measured.device_bytes,
            gpu=measured.gpu,
            load_seconds=measured.load_seconds,
            probe_seconds=measured.probe_seconds,
            curve=ending.curve,
            log=ending.log,
        )
        for measured, trace, ending in zip(outcome.values, traces, outcome.endings, strict=True)
    ]
    result.notes += staging_note(result.by_rank, loaded.whole_bytes)
    if why := outcome.values[0].lacks_cuda:
        result.notes.append(f"The backend cannot use this machine's GPU, so it ran on the CPU: {why}.")


def add_outputs(result: CellResult, expectation: Expectation | NoExpectation, trace: Trace, outputs: Outputs) -> None:
    for probe in result.probes:
        probe.required = probe.probe in required_probes(expectation.golden.facts.task, trace.loaded)
    if isinstance(expectation, Expectation):
        result.evidence = evidence_of(expectation, trace, result.findings)
    result.texts = texts_of(expectation.golden, trace)
    result.outputs, result.effect, result.worst_cosine = outputs.rows, outputs.effect, outputs.worst_cosine
    result.notes += outputs.notes
