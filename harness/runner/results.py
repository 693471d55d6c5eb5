"""Has a cell concluded, and puts the conclusion into words for the report."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from harness import registry
from harness.case.options import DEFAULT_TIMEOUT, Settings
from harness.compare.quality import Quality
from harness.core.cell import Cell, Scope
from harness.core.check import LongestInput
from harness.core.conclude.conclude import conclude
from harness.core.conclude.conclusion import Conclusion, EarlierCells
from harness.core.finding import OUTPUT_ITEM, WHOLE_MODEL, Finding, Link, SkipCause, Verdict
from harness.core.instance import RankState
from harness.core.trace import trace_bytes
from harness.engine import RUNTIME
from harness.report.evidence import error_plot
from harness.report.exhibits import Cost, ErrorPlot, Outputs, PixelExhibits, TensorErrors
from harness.report.model import CellResult, KnownFaultSeen, RankResult, Unexamined, keep_trace, link_text
from harness.report.status import NOT_RUN
from harness.runner.endings import Ran
from harness.runner.prepare import Prepared
from harness.sources.environments import Libraries
from harness.support.dtypes import AS_SERVED, precision_name


class ResultMaker:
    """Makes the results of one case's cells, under one set of libraries."""

    def __init__(self, prepared: Prepared, settings: Settings, libraries: Libraries) -> None:
        self._prepared, self._settings, self._libraries = prepared, settings, libraries
        self._case = prepared.reference.case

    def unjudged(self, ran: Ran) -> CellResult:
        """The result of a cell that has no golden and no versions, since nothing of it was begun."""
        judged = replace(ran.judged, accepted=self._accepted(ran.judged.cell))
        return self._result(ran, conclude(judged), judged.cell, {})

    def of(self, ran: Ran, earlier: EarlierCells) -> CellResult:
        prepared, observed, cell = self._prepared, ran.observed, ran.judged.cell
        driver, recorded_with = (
            prepared.drivers[cell.variant],
            prepared.golden.provenance.versions if prepared.golden else {},
        )
        if cell.precision == AS_SERVED and observed.traces:
            cell = replace(cell, precision=observed.traces[0].loaded.computed)
        versions = driver.target.versions(self._libraries) | dict(observed.versions)
        converting = {engine.installation.package for engine in registry.engines().values() if engine.converter}
        by_role = versions | {f"{name}.{RUNTIME}": x for name, x in versions.items() if name in converting}
        declarations = [
            x.declaration(layout=cell.layout, device=self._device(ran), versions=by_role) for x in driver.variant.xfail
        ]
        transformers = recorded_with.get("transformers")
        judged = replace(
            ran.judged,
            cell=cell,
            is_rounded=not set(observed.stored) <= {"float32"},
            is_reference=prepared.is_reference(cell.variant),
            accepted=self._accepted(cell),
            as_recorded=versions.get("transformers", transformers) == transformers,
        )
        result = self._result(ran, conclude(judged, earlier, declarations, ran.fresh), cell, versions)
        result.recorded_with, result.golden = recorded_with, prepared.golden_digest if prepared.golden else ""
        return result

    def _result(self, ran: Ran, conclusion: Conclusion, cell: Cell, versions: dict[str, str]) -> CellResult:
        prepared, case, observed, planned = self._prepared, self._case, ran.observed, ran.judged.cell
        driver, device, worded = prepared.drivers[cell.variant], self._device(ran), case.worded
        is_rehearsed = (
            cell.ranks > 1 and device == "cpu" and ran.judged.converted and conclusion.verdict is not Verdict.SKIP
        )
        rehearsal = driver.variant.engine.sharding.rehearsal if is_rehearsed else None
        findings = [replace(x, reason=worded(x.reason), advice=worded(x.advice)) for x in conclusion.findings]
        items, notes = (
            [x for x in findings if x.is_item],
            [x for x in findings if not x.subject and x.verdict is Verdict.PASS],
        )
        left_out = [x for x in findings if x.subject and x.skip_cause is SkipCause.OUT_OF_SCOPE]
        file_type, known = driver.target.type_name or observed.file_type, conclusion.known_fault
        seen, command = [worded(x, tags=False) for x in known.seen] if known else [], self._command(planned)
        has_a_cause_to_find = driver.can_be_explained or conclusion.verdict is Verdict.DRIFT
        has_a_cause_to_find &= Link.IMAGES not in conclusion.links  # their findings name it
        can_be_explained = conclusion.verdict.breaks_a_link and command[0] in ("run", "check") and has_a_cause_to_find
        explain = shlex.join(["harness", "explain", *(x for x in command[1:] if x != "--static")])
        result = CellResult(
            case=case.name,
            case_shown_as=case.title,
            variant=cell.variant,
            shown_as=prepared.shown_as(cell.variant),
            target="" if case.has_file else driver.address or driver.variant.path or "",
            is_users=driver.target.is_users,
            dtype=cell.dtype,
            precision=precision_name(file_type, (planned if file_type else cell).precision),
            file_type=file_type,
            ranks=cell.ranks,
            parallel=cell.parallel,
            device=device,
            miniature=prepared.reference.miniature,
            backend=driver.variant.backend,
            is_reference=prepared.is_reference(cell.variant),
            converted=ran.judged.converted,
            rehearsed=rehearsal is not None,
            files_only=cell.scope is Scope.FILES and ran.evidence is not None,
            strict=self._settings.strict,
            versions=versions,
            asked=self._libraries.asked,
            untestable=ran.untestable,
            again=shlex.join(["harness", *command]),
            explain=explain if can_be_explained else "",
            verdict=conclusion.verdict,
            failed=conclusion.failed,
            reason=worded(conclusion.reason),
            summary=worded(conclusion.reason, tags=False),
            where=conclusion.where,
            details=ran.log or observed.log,
            skip_cause=conclusion.skip_cause,
            tests=ran.judged.tests,
            link=link_text(conclusion.links),
            suspects=list(conclusion.suspects),
            cause=next((at for at, x in enumerate(conclusion.probes) if x is conclusion.cause), None),
            known_fault=KnownFaultSeen(reason=known.reason, seen=seen, link=known.link) if known else None,
            probes=[finding for finding in findings if finding.probe],
            hides_below=conclusion.hides_below,
            checked=_grouped([(x.checked_by[0], x) for x in items if x.checked_by]),
            harmless=_grouped([(str(x.reason), x) for x in items if x.is_listed]),
            not_examined=_gaps(findings),
            out_of_scope=_grouped([(str(x.reason), x) for x in left_out]),
            is_too_large=prepared.planned(planned).too_large,
            is_a_named_kind=self._is_a_named_kind(cell),
            may_be_skipped=NOT_RUN in self._accepted(cell),
            notes=[*dict.fromkeys(str(x.reason) for x in notes), *([rehearsal.note] if rehearsal else [])],
            clues=[str(x.reason) for x in notes if x.is_shown],
            server=observed.server,
            requests=observed.requests,
            seconds=observed.seconds,
            by_rank=list(map(_rank_result, observed.ranks)),
            whole_bytes=observed.ranks[0].loaded.whole_bytes if observed.ranks else 0,
        )
        self._add_measurements(result, ran)
        return result

    def _add_measurements(self, result: CellResult, ran: Ran) -> None:
        if not (evidence := ran.evidence):
            return
        outputs = evidence.get(Outputs) or Outputs()
        result.outputs, result.effect, result.worst_cosine = outputs.rows, outputs.effect, outputs.worst_cosine
        result.texts, result.speed, result.tensors = (
            outputs.texts,
            evidence.get(Cost),
            list(evidence.get(TensorErrors) or ()),
        )
        result.pixels = list(evidence.get(PixelExhibits) or ())
        # How far the first layers' output is from the reference's says nothing of the whole model.
        result.quality = evidence.get(Quality) if ran.judged.cell.scope is Scope.WHOLE else None
        result.stored, result.longest_input = (
            list(ran.observed.stored),
            max((x.tokens for x in evidence.details if isinstance(x, LongestInput)), default=0),
        )
        if evidence.traces:
            trace = evidence.traces[0]
            result.computed, result.evidence = trace.loaded.computed, evidence.get(ErrorPlot) or error_plot(evidence)
            if self._prepared.drivers[result.variant].can_be_explained:
                result.trace = keep_trace(trace_bytes(trace), self._settings.report_dir)

    def _accepted(self, cell: Cell) -> list[str]:
        return [*self._settings.accept, *self._case.variants[cell.variant].accept]

    def _is_a_named_kind(self, cell: Cell) -> bool:
        return bool(cell.parallel and (self._settings.parallel or self._case.variants[cell.variant].parallel))

    def _device(self, ran: Ran) -> str:
        return ran.observed.device or (
            "cpu" if self._prepared.planned(ran.judged.cell).rehearsed else self._prepared.device
        )

    def _command(self, cell: Cell) -> list[str]:
        """The arguments of `harness` that run the cell again."""
        case, settings, matrix = self._case, self._settings, self._libraries.options
        words = ["matrix" if matrix else case.command[0], *case.command[1:], *matrix]
        if case.has_file or len(case.variants) > 1:
            words += ["--variants", cell.variant]
        # The key of a quantized file's cell is not its type, and would only puzzle.
        is_only_a_key = self._prepared.drivers[cell.variant].target.type_name and not (case.has_file or settings.dtypes)
        if cell.precision != AS_SERVED and not is_only_a_key:
            words += ["--dtypes", cell.dtype]
        if cell.ranks > 1:
            words += ["--ranks", str(cell.ranks)]
        if cell.parallel and self._is_a_named_kind(cell):
            words += ["--parallel", cell.parallel.value]
        if self._prepared.reference.miniature:
            words.append("--miniature")
        if settings.device != "auto":
            words += ["--device", settings.device]
        if settings.timeout != DEFAULT_TIMEOUT:
            words += ["--timeout", f"{settings.timeout:g}"]
        words += [word for name in settings.accept for word in ("--accept", name)]
        if settings.max_memory:
            words += ["--max-memory", f"{settings.max_memory / (1 << 30):.6g}GiB"]
        return words + (["--goldens", str(settings.goldens)] if settings.goldens else [])


def _grouped(items: Sequence[tuple[str, Finding]]) -> dict[str, list[str]]:
    names: dict[str, dict[str, None]] = {}
    for key, item in items:
        names.setdefault(key, {})[item.title] = None
    return {key: list(own) for key, own in names.items()}


def _gaps(findings: Sequence[Finding]) -> list[Unexamined]:
    """A probe that did not run is left out where an item tells of the same gap."""
    told = {finding.gap for finding in findings if finding.is_item}
    gaps = {(x.title, x.reason): x for x in findings if x.gap and (x.is_item or x.gap not in told)}
    return [
        Unexamined(
            item=OUTPUT_ITEM if gap.subject == WHOLE_MODEL else gap.title,
            reason=str(gap.reason),
            never_asked=gap.skip_cause is SkipCause.UNFINISHED,
            waits=gap.skip_cause is SkipCause.EARLIER_STEP,
            name=gap.gap,
            advice=str(gap.advice),
            accepted=gap.is_accepted,
        )
        for gap in gaps.values()
    ]


def _rank_result(rank: RankState) -> RankResult:
    measured = {name: value for name, value in vars(rank).items() if name != "loaded"}
    return RankResult(
        weight_bytes=max(rank.loaded.rank_bytes, 0), split_layers=len(rank.loaded.split_layers), **measured
    )
