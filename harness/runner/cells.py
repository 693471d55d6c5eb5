"""Runs a prepared case's cells: opens each one's target, runs its probes, and judges it once."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from harness import registry
from harness.artifact import Artifact
from harness.cluster.task import Outcome, Task
from harness.compare.expectation import Expectation, NoExpectation
from harness.compare.judge import Demands, Judgement, OneRank, failed, judge
from harness.compare.quality import Quality
from harness.compare.verdict import FaultKind, Finding, SkipCause, Verdict
from harness.protocol import Unsupported
from harness.report.model import CellResult, ProbeResult, RankResult, keep_trace
from harness.runner import outputs
from harness.runner.environments import WITHOUT_TORCH, Libraries, with_torch
from harness.runner.expectations import LoadedCell, expectation_of, routes_file
from harness.runner.files import Examined, examine
from harness.runner.options import Settings
from harness.runner.passages import passages_file, quality_on_text
from harness.runner.plan import CellKey, Planned
from harness.runner.prepare import Prepared
from harness.runner.remarks import apply_known_faults
from harness.runner.results import ResultMaker, add_measurements, add_outputs, add_tensors
from harness.runner.rounded import NotMeasured
from harness.runner.targets import Conversion, ConversionFailed, Target
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import digest, stamp
from harness.trace import store
from harness.trace.answers import Transcript
from harness.trace.golden import Golden
from harness.trace.trace import ProbeRun, Trace, load_trace
from harness.wire.jobs import Loading, Measured, RunProbes
from harness.wire.messages import Job

T = TypeVar("T")

_STATIC = "--static runs no model"


class CaseRun:
    def __init__(
        self,
        prepared: Prepared,
        settings: Settings,
        libraries: Libraries,
        *,
        only: tuple[str, ...] = (),
        saves_time: bool = False,
        whole: Examined | None = None,
    ) -> None:
        """`only` and `saves_time` are those of `RunProbes`. `whole` has the files that this model is cut down from."""
        self._only, self._saves_time, self._whole = only, saves_time, whole
        self.prepared, self.case, self.settings, self.libraries = prepared, prepared.reference.case, settings, libraries
        self.pool, self.results = prepared.reference.pool, ResultMaker(prepared, settings, libraries)
        self.expectations: dict[CellKey, Expectation | NoExpectation] = {}  # of the cells that have been judged
        self.transcripts: dict[CellKey, Transcript] = {}  # of the servers among them
        self._tasks: dict[CellKey, asyncio.Task[CellResult]] = {}
        self._routes: dict[str, str] = {}  # by variant, as `Loading` has them

    def start(
        self, plan: list[Planned], on_result: Callable[[CellKey, CellResult], None], resumable: Mapping[str, CellResult]
    ) -> dict[CellKey, asyncio.Task[CellResult]]:
        async def run(planned: Planned) -> CellResult:
            result = await self._result(planned, resumable)
            on_result(planned.cell, result)
            return result

        self._tasks = {planned.cell: self.pool.loop.create_task(run(planned)) for planned in plan}
        return self._tasks

    async def run_of(self, cell: CellKey) -> "CaseRun":
        """The run that judges the cell."""
        return self

    async def artifact(self, target: Target) -> Artifact:
        """Raises `ConversionFailed`."""
        return await target.open(self.prepared.reference, self.libraries)

    def loading(self, cell: CellKey, path: Path) -> Loading:
        target = self.prepared.targets[cell.variant]
        return Loading(
            backend=registry.backend_name(target.variant.engine),
            golden=str(self.prepared.golden_file.path),
            path=str(path),
            dtype=cell.dtype,
            tp_plan=target.variant.tp_plan,
            options=target.variant.load | dict(self.prepared.planned(cell).load),
            decode=target.variant.decode,
            own_files=target.has_own_files,
            cpu_will_do=self.settings.device == "auto",
            routes=self._routes.get(cell.variant, ""),
        )

    def task(self, job: Job[T], cell: CellKey) -> Task[T]:
        """Runs the job where the cell runs. Raises `Unsupported` where what its ranks need cannot be had."""
        variant, planned = self.case.variants[cell.variant], self.prepared.planned(cell)
        engine, env, mpirun = variant.engine, {name: str(value) for name, value in variant.env.items()}, None
        if cell.ranks > 1:
            env |= engine.sharding.variables(rehearsed=planned.rehearsed)
            mpirun = engine.sharding.launcher(variant, self.libraries.index)
        return Task(
            job=replace(job, remote_code=self.case.reference.trust_remote_code),
            label=f"{self.prepared.reference.label} · {self.results.label(cell)}",
            environment=self.libraries.for_running(variant),
            preload=with_torch() if "torch" in engine.installation.packages else WITHOUT_TORCH,
            env=env,
            import_paths=self.case.import_paths,
            timeout=self.settings.timeout,
            ranks=cell.ranks,
            device="cpu" if planned.rehearsed else self.prepared.device,
            own_mpi=mpirun,
            memory=planned.needs.host,
            memory_limit=variant.limits.host_memory,
        )

    async def _result(self, planned: Planned, resumable: Mapping[str, CellResult]) -> CellResult:
        cell, target = planned.cell, self.prepared.targets[planned.cell.variant]
        if planned.skip:
            return self.results.skip(cell, planned.skip_cause, planned.skip)
        if why := self.libraries.uninstallable:
            return self.results.untestable(cell, "install", why)
        try:
            golden, artifact = await asyncio.gather(self.prepared.recorded(), self.artifact(target))
        except ConversionFailed as error:
            await self.prepared.recorded()
            result = self.results.of_failure(cell, error.failure, "convert")
        else:
            if (identity := self._identity(cell, target, artifact)) in resumable:
                return resumable[identity]
            self._check_call(target, artifact, golden)
            result = await self._run(cell, target, artifact, golden)
            result.identity = identity
        result.versions, result.golden = target.versions(self.libraries) | result.versions, self.prepared.golden_digest
        apply_known_faults(result, target.variant.xfail, await self._fresh_conversion(cell, target, result))
        return result

    def _result_of_files(self, cell: CellKey, files: Examined, why_not_run: str, note: str) -> CellResult:
        result = self.results.of(cell, replace(files.judged(why_not_run), notes=[note]))
        result.stored, result.files_only = list(files.stored), True
        add_tensors(result, files.inspection.tensors)
        return result

    async def _fresh_conversion(self, cell: CellKey, target: Target, result: CellResult) -> list[Finding]:
        """What a fresh conversion shows, where a declaration could excuse a fault of the user's own files."""
        variant = target.variant
        in_doubt = (
            variant.xfail
            and variant.path
            and not variant.url
            and any(finding.moves_numbers for finding in result.findings)
        )
        if not in_doubt or not (converter := variant.engine.converter):
            return []
        options = converter.serving(variant.dtypes)
        fresh = Conversion(variant.model_copy(update={"path": None, "xfail": [], "convert": options}), converter)
        run = CaseRun(replace(self.prepared, targets={cell.variant: fresh}), self.settings, self.libraries)
        try:
            return (await run._result(self.prepared.planned(cell), {})).findings
        except HarnessError:
            result.notes.append("Without the reference, it cannot be told whether this is the fault that is declared.")
            return []

    async def _run(self, cell: CellKey, target: Target, artifact: Artifact, golden: Golden) -> CellResult:
        runtime = self.libraries.for_running(target.variant)
        job = RunProbes(loading=self.loading(cell, artifact.path), only=self._only, saves_time=self._saves_time)
        try:
            self.task(job, cell)
        except Unsupported as error:
            return self.results.skip(cell, SkipCause.MACHINE, str(error))
        files = await examine(self.prepared, target, artifact, self.libraries)
        if self.case.static:
            return self._result_of_files(cell, files, _STATIC, "No model was run: --static examines only the files.")
        if self._whole:
            files = replace(
                self._whole, inspection=replace(files.inspection, non_finite=self._whole.inspection.non_finite)
            )
        searches = target.variant.engine.searches_beams and bool(golden.beams)
        self._routes[cell.variant] = await routes_file(self.prepared, files.inspection, searches=searches)
        why_no_text = None
        if self.case.text and not (self._whole or self._only):
            try:
                job = replace(job, passages=str(await passages_file(self.prepared)))
            except NotMeasured as error:
                why_no_text = error.reason
        task = self.task(replace(job, loading=self.loading(cell, artifact.path)), cell)
        # A cell that only writes to its log is not getting anywhere.
        async with self.pool.run(replace(task, counts_io=False)) as outcome:
            runtime.confirm(outcome.versions)
            if outcome.failure:
                result = self.results.of_failure(cell, outcome.failure, "run")
                result.by_rank = [RankResult(curve=ending.curve, log=ending.log) for ending in outcome.endings]
                _audit_after_crash(result, files)
            else:
                on_text = quality_on_text(outcome.folder / "0") if job.passages else why_no_text
                result = await self._judged(cell, artifact, outcome, files, on_text)
        # A worker that died has not said what it imported, and an engine need not be a Python package.
        package = target.variant.engine.installation.package
        result.versions = {name: x for name, x in runtime.versions.items() if name == package} | outcome.versions
        result.seconds, result.recorded_with = outcome.seconds, golden.provenance.versions
        result.notes += filter(
            None, [target.variant.engine.installation.origin(target.variant, self.libraries.runtime)]
        )
        add_tensors(result, files.inspection.tensors)
        return result

    async def _judged(
        self,
        cell: CellKey,
        artifact: Artifact,
        outcome: Outcome[Measured],
        files: Examined,
        on_text: Quality | str | None,
    ) -> CellResult:
        prepared, inspection, measured = self.prepared, files.inspection, outcome.values[0]
        golden, loading = await prepared.recorded(), self.loading(cell, artifact.path)
        traces = [load_trace(outcome.folder / str(rank) / "trace.safetensors") for rank in range(cell.ranks)]
        traces[0] = outputs.with_token_names(traces[0], prepared)
        traces[0].non_finite.update(inspection.non_finite)
        if artifact.computes_as_the_reference:  # its backend cannot tell it from the reference's own checkpoint
            cast = sorted({x.dtype for x in inspection.tensors if x.error and inspection.may_be_read_back})
            traces[0] = replace(traces[0], loaded=replace(traces[0].loaded, stored=files.stored or cast))
        has_beams = bool(traces[0].probes.get("beam", ProbeRun()).outputs)
        loaded = LoadedCell(
            prepared, golden, artifact, inspection, loading, traces[0].loaded, measured.precisions, has_beams
        )
        expectation = self.expectations[cell] = await expectation_of(loaded)
        _, pooled = store.load(outcome.folder / "0" / "pooled.safetensors", version=1)
        seen = await outputs.outputs_of(golden, traces[0], pooled, prepared)
        limits = {} if self._whole else self.case.variants[cell.variant].limits.on_quality
        judgement = await self._judge(cell, expectation, traces, files, Demands(limits, seen.measures, on_text))

        result = self.results.of(cell, judgement, device=measured.device)
        result.trace = keep_trace(outcome.folder / "0" / "trace.safetensors", self.settings.report_dir)
        add_outputs(result, expectation, traces[0], seen)
        add_measurements(result, outcome, traces)
        return result

    async def _judge(
        self,
        cell: CellKey,
        expectation: Expectation | NoExpectation,
        traces: list[Trace],
        files: Examined,
        demands: Demands,
    ) -> Judgement:
        async def other(key: CellKey) -> CellResult | None:
            is_whole = key in self._tasks and not self.prepared.planned(key).layers
            return await self._tasks[key] if key != cell and is_whole else None

        whole, one_rank = await other(replace(cell, ranks=1)), None
        if whole and whole.trace:
            one_rank = OneRank(load_trace(self.settings.report_dir / whole.trace), whole.findings)
        exact = await other(CellKey(cell.variant, "float32", 1)) if files.has_doubts else None
        return judge(
            expectation,
            traces,
            files=files.findings,
            items=files.items,
            one_rank=one_rank,
            # The first layers' output cannot clear the others of a doubt.
            exact_cell=[] if self._whole else exact.findings if exact else None,
            demands=demands,
        )

    def _check_call(self, target: Target, artifact: Artifact, golden: Golden) -> None:
        """A conversion of another model is a wrong call, where a damaged one is a verdict."""
        if target.is_users and (difference := artifact.other_model(golden.facts)):
            model = self.case.reference.model or self.case.name
            raise HarnessError(
                f"{artifact.path} is not a conversion of {model}: {difference}. Name the model that it was made from."
            )
        try:
            artifact.check_prompts(golden)
        except HarnessError as error:
            raise HarnessError(f"{self.case.name}: {error}") from error

    def _identity(self, cell: CellKey, target: Target, artifact: Artifact) -> str:
        """A digest of all that a result depends on. There is none for a running server or a user's backend."""
        variant, prepared, libraries = target.variant, self.prepared, self.libraries
        if variant.url or not variant.engine.installation.package:
            return ""
        subject = [self.case.name, cell.id, variant.model_dump(mode="json"), stamp(artifact.files())]
        inputs = [
            prepared.golden_digest,
            self.case.expected,
            self.case.text,
            self.settings.strict,
            self.settings.timeout,
        ]
        code = [cache.own_version(), target.environment(libraries).identity, libraries.for_running(variant).identity]
        return digest([subject, inputs, code, prepared.device, libraries.asked])


def _audit_after_crash(result: CellResult, files: Examined) -> None:
    """An artifact that kills its engine can still be read, and what is wrong with it is the likelier cause."""
    if result.verdict is not Verdict.CRASH:
        return
    died = Finding("worker", Verdict.CRASH, result.reason, kind=FaultKind.EXCEPTION)
    findings = [*files.audit, died]
    if len(findings) > 1 and findings[0].verdict.is_fault and (judgement := failed(findings)):
        result.probes, result.reason, result.where = [*map(ProbeResult.of, findings)], judgement.reason, judgement.where
