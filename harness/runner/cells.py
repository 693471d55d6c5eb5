"""Runs a prepared case's cells, and makes a result of each."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from packaging.version import Version

from harness.case.schema import Variant
from harness.cluster import launchers
from harness.cluster.pool import Pool
from harness.cluster.task import Environment, Task
from harness.compare.judge import Judgement, judge, judge_health
from harness.compare.verdict import Finding, SkipCause, Verdict
from harness.engine import CONVERTER, RUNTIME
from harness.install.index import Index
from harness.protocol import Unsupported
from harness.report.model import CellResult, RankResult, keep_trace
from harness.runner import outputs, tokenizers
from harness.runner.copies import copies_of
from harness.runner.environments import WITHOUT_TORCH, base_environment, environment_of, with_torch
from harness.runner.expectations import Artifacts, Inspection
from harness.runner.options import Settings
from harness.runner.plan import CellKey, Planned
from harness.runner.prepare import Prepared
from harness.runner.reference import Artifact
from harness.runner.remarks import again, declared
from harness.runner.results import judged_fields, with_audit
from harness.support.errors import HarnessError
from harness.support.files import digest, read_json, stamp
from harness.trace import store
from harness.trace.golden import Golden
from harness.trace.trace import Trace, load_trace
from harness.wire.jobs import Loading, RunProbes
from harness.wire.messages import Failure, FailureKind, Job

T = TypeVar("T")

_INTERFACE_ERRORS = ("AttributeError", "ImportError", "KeyError", "TypeError", "ValueError")


@dataclass(frozen=True, kw_only=True)
class Libraries:
    """The environments that convert and that run. A matrix has many; a plain run has the base."""

    converter: Environment = field(default_factory=base_environment)
    runtime: Environment = field(default_factory=base_environment)
    asked: dict[str, str] = field(default_factory=dict)
    options: tuple[str, ...] = ()  # those of `harness matrix` that ask for them
    uninstallable: str = ""
    index: Index = field(default_factory=Index)  # where a private Open MPI comes from


class CaseRun:
    def __init__(self, prepared: Prepared, pool: Pool, settings: Settings, libraries: Libraries) -> None:
        self.prepared, self.case, self.settings = prepared, prepared.reference.case, settings
        self._pool, self._libraries, self.artifacts = pool, libraries, Artifacts(prepared)
        self._results: dict[CellKey, asyncio.Task[CellResult]] = {}

    def start(
        self, plan: list[Planned], on_result: Callable[[CellResult], None], resumable: Mapping[str, CellResult]
    ) -> dict[CellKey, asyncio.Task[CellResult]]:
        async def run(planned: Planned) -> CellResult:
            result = await self._result(planned, resumable)
            on_result(result)
            return result

        self._results = {planned.cell: self._pool.loop.create_task(run(planned)) for planned in plan}
        return self._results

    def blank(self, cell: CellKey, verdict: Verdict, reason: str, **fields: Any) -> CellResult:
        variant = self.case.variants[cell.variant]
        on_cpu = any(planned.cell == cell and planned.rehearsed for planned in self.prepared.plan)
        known: dict[str, Any] = {
            "case": self.case.name,
            "backend": variant.backend,
            "device": "cpu" if on_cpu else self.prepared.device,
            "miniature": self.prepared.reference.miniature,
            "versions": {},
            "asked": self._libraries.asked,
            "again": again(self.prepared, cell, self.settings, self._libraries.options),
            "is_reference": variant.engine.is_reference and not (variant.load or variant.path or variant.env),
            "failed": verdict.is_fault,
            "strict": self.settings.strict,
        }
        result = CellResult(**known | vars(cell) | fields, verdict=verdict, reason=reason)
        sharded_on_cpu = cell.ranks > 1 and result.device == "cpu" and result.ran and result.converted
        if sharded_on_cpu and variant.engine.rehearsal_note:
            result.rehearsed = True
            result.notes.append(variant.engine.rehearsal_note)
        return result

    def skip(self, cell: CellKey, cause: SkipCause, reason: str, **fields: Any) -> CellResult:
        impossible = cause is SkipCause.NOT_APPLICABLE
        return self.blank(cell, Verdict.SKIP, reason, skip_cause=cause, impossible=impossible, **fields)

    def environment(self, variant: Variant, role: str) -> Environment:
        """The converter's, or the runtime's."""
        base = self._libraries.converter if role == CONVERTER else self._libraries.runtime
        base = environment_of(variant.python) if variant.python else base
        if role == CONVERTER and not variant.converts:
            return base
        return variant.engine.environment(variant, base, role, self._libraries.index)

    async def _result(self, planned: Planned, resumable: Mapping[str, CellResult]) -> CellResult:
        cell, variant = planned.cell, self.case.variants[planned.cell.variant]
        if planned.skip:
            return self.skip(cell, planned.skip_cause, planned.skip)
        if why := self._libraries.uninstallable:
            return self.skip(cell, SkipCause.EARLIER_STEP, f"cannot install: {why}", untestable="install")
        golden, artifact = await asyncio.gather(self.prepared.recorded(), self.artifact(variant))
        identity = self._identity(cell, variant)
        if identity in resumable:
            return resumable[identity]
        result = declared(await self._run(planned, variant, golden, artifact), variant.xfail)
        return result.model_copy(update={"identity": identity, "golden": self.prepared.golden_digest})

    async def artifact(self, variant: Variant) -> Artifact:
        if variant.converts:
            return await self.prepared.reference.conversion(variant, self.environment(variant, CONVERTER))
        return Artifact(Path(variant.path) if variant.path else await self.prepared.reference.folder())

    async def _run(self, planned: Planned, variant: Variant, golden: Golden, artifact: Artifact) -> CellResult:
        cell, engine, path = planned.cell, variant.engine, artifact.path
        converter, runtime = self.environment(variant, CONVERTER), self.environment(variant, RUNTIME)
        versions = dict(artifact.versions)
        if variant.converts:
            versions = {f"{engine.package}.{CONVERTER}": versions[engine.package], **versions}
        if artifact.failure:
            return self._failed(cell, artifact.failure, "convert", versions=versions, converted=False)
        self._check_call(variant, path, golden)

        tokenized = await self._tokenizers(variant, path, golden, converter, runtime)
        copies = copies_of(variant, path, golden.facts.task, self._pool.cluster, self.prepared.device)
        try:
            task = self.task(RunProbes(loading=self.loading(cell, variant, path), copies=copies), planned, variant)
        except Unsupported as error:
            return self.skip(cell, SkipCause.MACHINE, str(error), versions=versions)
        found = await self.artifacts.inspect(variant, path, golden, runtime)
        # A cell that only writes to its log is not getting anywhere.
        async with self._pool.run(replace(task, counts_io=False)) as outcome:
            runtime.confirm(outcome.versions)
            # A worker that died has not said what it imported, and an engine need not be a Python package.
            versions |= {k: v for k, v in runtime.versions.items() if k == engine.package} | outcome.versions
            known = {"versions": versions, "seconds": outcome.seconds, "recorded_with": golden.provenance.versions}
            if outcome.failure:
                ranks = [RankResult(curve=ending.curve, log=ending.log) for ending in outcome.endings]
                result = self._failed(cell, outcome.failure, "run", by_rank=ranks, **known)
                return with_audit(result, engine, path, found.non_finite, golden)
            traces = [load_trace(outcome.folder / str(rank) / "trace.safetensors") for rank in range(cell.ranks)]
            known["trace"] = keep_trace(outcome.folder / "0" / "trace.safetensors", self.settings.report_dir)
            _, pooled = store.load(outcome.folder / "0" / "pooled.safetensors", version=1)
        traces[0] = outputs.named(traces[0], self.prepared)
        golden, judgement = await self._judge(cell, golden, traces, found, tokenized)
        if golden.facts.task == "encoder":
            seen = await outputs.through_the_head(golden, pooled, self.prepared)
        else:
            seen = outputs.generated(golden, traces[0], self.case)
        if (source := self.prepared.reference.path) and not self.prepared.reference.seeded:
            notes = engine.notes_on(path, read_json(source / "config.json"))
            judgement = replace(judgement, notes=[*judgement.notes, *notes])
        known |= judged_fields(golden, traces, judgement, outcome, seen)
        return self.blank(cell, judgement.verdict, judgement.reason, **known)

    async def _tokenizers(
        self, variant: Variant, path: Path, golden: Golden, converter: Environment, runtime: Environment
    ) -> list[Finding]:
        reference, engine = self.prepared.reference, variant.engine
        if engine.own_tokenizer:
            return await tokenizers.of_artifact(reference, engine, path, runtime)
        own = path if variant.path and engine.reads_tokenizer else None
        findings = await tokenizers.of_prompts(reference, golden, converter, own)
        if variant.path and engine.has_copied_tokenizer(path):
            findings = [*findings, *await tokenizers.of_artifact(reference, engine, path, runtime)]
        return findings

    async def _judge(
        self, cell: CellKey, golden: Golden, traces: list[Trace], found: Inspection, tokenized: list[Finding]
    ) -> tuple[Golden, Judgement]:
        """Also returns the golden, with what the artifact's rounding has added to it."""
        variant = self.case.variants[cell.variant]
        traces[0].non_finite.update(found.non_finite)
        whole = self._results.get(CellKey(cell.variant, cell.dtype, 1)) if cell.ranks > 1 else None
        kept = whole and (await whole).trace
        one_rank = load_trace(self.settings.report_dir / kept) if kept else None
        expected = await self.artifacts.expect(golden, variant, traces[0].loaded, found)

        def judged(files: list[Finding]) -> Judgement:
            limits = {"max_kl": variant.limits.mean_kl, "max_changed_tokens": variant.limits.changed_tokens}
            return judge(expected.golden, traces, one_rank=one_rank, files=files, **limits)

        if expected.unjudged:
            files = [*tokenized, found.weights.finding] if found.weights else tokenized
            return golden, judge_health(golden, traces, expected.unjudged, files)
        weights = [found.weights.finding] if found.weights else []
        if found.weights and found.weights.may_be_equivalent and await self._graph_is_sound(cell, judged([])):
            reason = "some tensors are laid out otherwise than the reference's, and give its output"
            weights = [Finding("weights", Verdict.PASS, reason)]
        judgement = judged([*tokenized, *weights])
        if expected.unmeasured and judgement.verdict is Verdict.PASS:
            judgement = judge_health(golden, traces, expected.unmeasured)
        return expected.golden, replace(judgement, notes=[*judgement.notes, *expected.notes])

    async def _graph_is_sound(self, cell: CellKey, without_weights: Judgement) -> bool:
        """Only a cell that is held to float32's budget can say."""
        exact = CellKey(cell.variant, "float32", 1)
        if cell != exact and exact in self._results:
            return any(x.probe == "weights" and x.verdict is Verdict.PASS for x in (await self._results[exact]).probes)
        drifts = any(x.verdict in (Verdict.DRIFT, Verdict.DEGENERATE) for x in without_weights.findings)
        return without_weights.sharp and not drifts

    def _check_call(self, variant: Variant, path: Path, golden: Golden) -> None:
        """A conversion of another model is a wrong call, where a damaged one is a verdict."""
        if variant.path and (difference := variant.engine.other_model(path, golden)):
            model = self.case.reference.model or self.case.name
            raise HarnessError(
                f"{path} is not a conversion of {model}: {difference}. Name the model that it was made from."
            )
        try:
            variant.engine.check_prompts(path, golden)
        except HarnessError as error:
            raise HarnessError(f"{self.case.name}: {error}") from error

    def _identity(self, cell: CellKey, variant: Variant) -> str:
        files = stamp(variant.engine.files(Path(variant.path))) if variant.path else ""
        environments = [vars(self.environment(variant, role)) for role in (CONVERTER, RUNTIME)]
        where = [self.case.name, cell.id, self.prepared.device, self.prepared.golden_digest, self._libraries.asked]
        return digest([where, variant.model_dump(mode="json"), files, environments])

    def loading(self, cell: CellKey, variant: Variant, path: Path) -> Loading:
        return Loading(
            backend=variant.backend,
            golden=str(self.prepared.golden_file.path),
            path=str(path),
            dtype=cell.dtype,
            tp_plan=variant.tp_plan,
            options=variant.load,
            decode=variant.decode,
            own_files=bool(variant.path) or variant.converts,
            cpu_will_do=self.settings.device == "auto",
        )

    def task(self, job: Job[T], planned: Planned, variant: Variant) -> Task[T]:
        """Runs the job where the cell runs. Raises `Unsupported` where what its ranks need cannot be had."""
        cell, engine, env, mpirun = planned.cell, variant.engine, {k: str(v) for k, v in variant.env.items()}, None
        if cell.ranks > 1:
            env |= engine.sharding_variables(rehearsed=planned.rehearsed)
            if variant.own_mpi or engine.own_mpi:
                mpirun = launchers.open_mpi(self._libraries.index)
        return Task(
            job=replace(job, remote_code=self.case.reference.trust_remote_code),
            label=f"{self.prepared.reference.label}[{cell.id}]",
            environment=self.environment(variant, RUNTIME),
            preload=with_torch() if engine.needs_torch else WITHOUT_TORCH,
            env=env,
            import_paths=(str(self.case.folder), str(Path.cwd())),
            timeout=self.settings.timeout,
            ranks=cell.ranks,
            device="cpu" if planned.rehearsed else self.prepared.device,
            own_mpi=mpirun,
            memory=planned.needs.host,
            memory_limit=variant.limits.host_memory,
        )

    def _failed(self, cell: CellKey, failure: Failure, step: str, **fields: Any) -> CellResult:
        in_matrix, kind, reason = bool(self._libraries.asked), failure.kind, failure.reason
        if in_matrix and (kind is FailureKind.USER or (step == "convert" and self._do_not_go_together(failure))):
            reason = f"cannot {step}: {reason.removeprefix('the worker raised while converting: ')}"
            return self.skip(cell, SkipCause.EARLIER_STEP, reason, untestable=step, details=failure.details, **fields)
        if kind is FailureKind.USER:
            raise HarnessError(f"{self.case.name}, variant {cell.variant}: {reason}")
        if kind is FailureKind.UNSUPPORTED:
            return self.skip(cell, SkipCause.ENGINE, reason, **fields)
        if kind is FailureKind.IMPORT:
            if not in_matrix:
                raise HarnessError(f"{self.case.name}, variant {cell.variant}: {reason}. Install what it lacks.")
            kind, reason = FailureKind.CRASH, f"the release installs, but {reason}"
        return self.blank(cell, Verdict(kind), reason, details=failure.details, **fields)

    def _do_not_go_together(self, failure: Failure) -> bool:
        """An older release that trips over another's interface. A new one that breaks is what a nightly is for."""
        installed, converting = base_environment().versions, self._libraries.converter.versions
        older = any(Version(converting[name]) < Version(Version(version).public) for name, version in installed.items())
        return failure.kind is FailureKind.UNSUPPORTED or (older and failure.exception in _INTERFACE_ERRORS)
