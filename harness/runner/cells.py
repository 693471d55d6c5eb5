"""Runs a prepared case's cells, and makes a result of each."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from packaging.version import Version

from harness.case.schema import Variant
from harness.compare.audit import audit
from harness.compare.coverage import required_probes
from harness.compare.judge import Judgement, failed, judge, judge_health
from harness.compare.verdict import FaultKind, Finding, SkipCause, Verdict
from harness.engines.ctranslate2 import rehearsal, stand_in
from harness.engines.ctranslate2.contents import contents
from harness.errors import HarnessError
from harness.files import digest
from harness.folder import read_folder
from harness.index import Index
from harness.protocol import Unsupported
from harness.report.evidence import evidence_of, texts_of
from harness.report.model import CellResult, ProbeResult, RankResult, keep_trace
from harness.runner import launchers
from harness.runner.mixed_types import for_mixed_types
from harness.runner.plan import Cell, Planned, needs_own_mpi
from harness.runner.pool import Pool
from harness.runner.prepare import Prepared, check_family, check_prompts
from harness.runner.reference import Conversion
from harness.runner.remarks import again, declared, staging_note
from harness.runner.settings import Settings
from harness.runner.task import HEAVY, LIGHT, Environment, Failure, Outcome, Task, base_environment, environment_of
from harness.trace.golden import Golden
from harness.trace.summary import trace_of
from harness.trace.trace import Trace, load_trace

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
        self._pool, self._libraries = pool, libraries
        self._results: dict[Cell, asyncio.Task[CellResult]] = {}

    def start(
        self, plan: list[Planned], on_result: Callable[[CellResult], None], resumable: Mapping[str, CellResult]
    ) -> dict[Cell, asyncio.Task[CellResult]]:
        async def run(planned: Planned) -> CellResult:
            result = await self._result(planned, resumable)
            on_result(result)
            return result

        self._results = {planned.cell: self._pool.loop.create_task(run(planned)) for planned in plan}
        return self._results

    def blank(self, cell: Cell, verdict: Verdict, reason: str, **fields: Any) -> CellResult:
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
            "is_reference": variant.backend == "transformers" and not (variant.load or variant.path or variant.env),
            "failed": verdict.is_fault,
            "strict": self.settings.strict,
        }
        result = CellResult(**known | vars(cell) | fields, verdict=verdict, reason=reason)
        sharded_on_cpu = variant.backend == "ctranslate2" and cell.ranks > 1 and result.device == "cpu"
        if sharded_on_cpu and result.ran and result.converted:
            result.rehearsed = True
            result.notes.append(rehearsal.LEAVES_OUT)
        return result

    def skip(self, cell: Cell, cause: SkipCause, reason: str, **fields: Any) -> CellResult:
        impossible = cause is SkipCause.NOT_APPLICABLE
        return self.blank(cell, Verdict.SKIP, reason, skip_cause=cause, impossible=impossible, **fields)

    def environments(self, variant: Variant) -> tuple[Environment, Environment]:
        """The converter's and the runtime's."""
        own = environment_of(variant.python) if variant.python else None
        return own or self._libraries.converter, own or self._libraries.runtime

    async def _result(self, planned: Planned, resumable: Mapping[str, CellResult]) -> CellResult:
        cell, variant = planned.cell, self.case.variants[planned.cell.variant]
        if planned.skip:
            return self.skip(cell, planned.skip_cause, planned.skip)
        if why := self._libraries.uninstallable:
            return self.skip(cell, SkipCause.EARLIER_STEP, f"cannot install: {why}", untestable="install")
        converter, _ = self.environments(variant)
        converting = [self.prepared.reference.conversion(variant, converter)] if variant.converts else []
        golden, conversion = await asyncio.gather(self.prepared.recorded(), asyncio.gather(*converting))
        identity = self._identity(cell, variant)
        if identity in resumable:
            return resumable[identity]
        result = declared(await self._run(planned, variant, golden, *conversion), variant.xfail)
        return result.model_copy(update={"identity": identity, "golden": self.prepared.golden_digest})

    async def _run(
        self, planned: Planned, variant: Variant, golden: Golden, made: Conversion | None = None
    ) -> CellResult:
        cell, versions, (converter, runtime) = planned.cell, {}, self.environments(variant)
        path = made.path if made else Path(variant.path) if variant.path else await self.prepared.reference.folder()
        if made:
            versions = {"ctranslate2.converter": made.versions["ctranslate2"], **made.versions}
            if made.failure:
                return self._failed(cell, made.failure, "convert", versions=versions, converted=False)
        elif variant.backend == "ctranslate2":
            check_family(path, golden.facts, self.case.reference.model or self.case.name)
        if variant.backend == "ctranslate2":
            check_prompts(path, golden, self.case.name)

        own_tokenizer = Path(variant.path) if variant.path and variant.backend == "transformers" else None
        tokenized = await self.prepared.reference.tokenized(golden, converter, own_tokenizer)
        try:
            task = self.task(planned, variant, path)
        except Unsupported as error:
            return self.skip(cell, SkipCause.MACHINE, str(error), versions=versions)
        async with self._pool.run(task) as outcome:
            runtime.confirm(outcome.versions)
            # A worker that died has not said what it imported.
            versions |= outcome.versions or {k: v for k, v in runtime.versions.items() if k == variant.backend}
            known = {"versions": versions, "seconds": outcome.seconds, "recorded_with": golden.provenance.versions}
            if outcome.failure:
                ranks = [RankResult(curve=ending.curve, log=ending.log) for ending in outcome.endings]
                result = self._failed(cell, outcome.failure, "run", by_rank=ranks, **known)
                return _with_audit(result, path, golden) if variant.backend == "ctranslate2" else result
            traces = [load_trace(outcome.folder / str(rank) / "trace.safetensors") for rank in range(cell.ranks)]
            known["trace"] = keep_trace(outcome.folder / "0" / "trace.safetensors", self.settings.report_dir)
        whole = self._results.get(Cell(cell.variant, cell.dtype, 1)) if cell.ranks > 1 else None
        kept = whole and (await whole).trace
        one_rank = load_trace(self.settings.report_dir / kept) if kept else None
        limits = {"max_kl": variant.limits.mean_kl, "max_changed_tokens": variant.limits.changed_tokens}
        golden, unmeasured = await for_mixed_types(golden, path, traces[0].loaded, self.prepared)
        judgement = judge(golden, traces, one_rank=one_rank, tokenized=tokenized, **limits)
        if unmeasured and judgement.verdict is Verdict.PASS:
            judgement = judge_health(golden, traces, unmeasured)
        return self._judged(cell, golden, traces, judgement, outcome, known)

    def _identity(self, cell: Cell, variant: Variant) -> str:
        files = [(str(x), x.stat().st_mtime_ns) for x in sorted(Path(variant.path).glob("*"))] if variant.path else []
        where = [self.case.name, cell.id, self.prepared.device, self.prepared.golden_digest, self._libraries.asked]
        return digest([where, variant.model_dump(mode="json"), files, list(map(vars, self.environments(variant)))])

    def task(self, planned: Planned, variant: Variant, path: Path) -> Task:
        """Raises `Unsupported` where the stand-in library or Open MPI cannot be had."""
        cell, env = planned.cell, {name: str(value) for name, value in variant.env.items()}
        # On GPUs the library only counts what each rank holds, and the cell can run without it.
        if planned.rehearsed or (variant.backend == "ctranslate2" and cell.ranks > 1 and not rehearsal.obstacle()):
            env[stand_in.VARIABLE] = str(rehearsal.build())
        load = {
            "path": str(path),
            "dtype": cell.dtype,
            "tp_plan": variant.tp_plan,
            "options": variant.load,
            "decode": variant.decode,
        }
        return Task(
            kind="cell",
            label=f"{self.prepared.reference.label}[{cell.id}]",
            arguments={
                "backend": variant.backend,
                "golden": str(self.prepared.golden_file.path),
                "load": load,
                "own_files": bool(variant.path) or variant.converts,
                "cpu_will_do": self.settings.device == "auto",
            },
            environment=self.environments(variant)[1],
            preload=LIGHT if variant.backend == "ctranslate2" else HEAVY,
            env=env,
            import_paths=(str(self.case.folder), str(Path.cwd())),
            timeout=self.settings.timeout,
            ranks=cell.ranks,
            device="cpu" if planned.rehearsed else self.prepared.device,
            remote_code=self.case.reference.trust_remote_code,
            own_mpi=launchers.open_mpi(self._libraries.index) if needs_own_mpi(variant, cell.ranks) else None,
            memory=planned.needs.host,
            memory_limit=variant.limits.host_memory,
        )

    def _failed(self, cell: Cell, failure: Failure, step: str, **fields: Any) -> CellResult:
        in_matrix = bool(self._libraries.asked)
        refused = failure.kind == "user" or (step == "convert" and self._do_not_go_together(failure))
        if in_matrix and refused:
            reason = f"cannot {step}: {failure.reason.removeprefix('the worker raised while converting: ')}"
            return self.skip(cell, SkipCause.EARLIER_STEP, reason, untestable=step, details=failure.details, **fields)
        if failure.kind == "user":
            raise HarnessError(f"{self.case.name}, variant {cell.variant}: {failure.reason}")
        if failure.kind == "import" and not in_matrix:
            raise HarnessError(f"{self.case.name}, variant {cell.variant}: {failure.reason}. Install what it lacks.")
        if failure.kind == "unsupported":
            return self.skip(cell, SkipCause.ENGINE, failure.reason, **fields)
        if failure.kind == "import":
            return self.blank(
                cell, Verdict.CRASH, f"the release installs, but {failure.reason}", details=failure.details, **fields
            )
        return self.blank(cell, Verdict(failure.kind), failure.reason, details=failure.details, **fields)

    def _do_not_go_together(self, failure: Failure) -> bool:
        """An older release that trips over another's interface. A new one that breaks is what a nightly is for."""
        installed, converting = base_environment().versions, self._libraries.converter.versions
        older = any(Version(converting[name]) < Version(Version(version).public) for name, version in installed.items())
        return failure.kind == "unsupported" or (older and failure.exception in _INTERFACE_ERRORS)

    def _judged(
        self,
        cell: Cell,
        golden: Golden,
        traces: list[Trace],
        judgement: Judgement,
        outcome: Outcome,
        known: dict[str, Any],
    ) -> CellResult:
        loaded = traces[0].loaded
        required = required_probes(golden.facts.task, loaded)
        devices = [value.pop("device") for value in outcome.values]
        lacking = [value.pop("lacks_cuda") for value in outcome.values]
        ranks = [
            RankResult(
                **value,
                weight_bytes=max(trace.loaded.rank_bytes, 0),
                split_layers=len(trace.loaded.split_layers),
                curve=ending.curve,
                log=ending.log,
            )
            for value, trace, ending in zip(outcome.values, traces, outcome.endings, strict=True)
        ]
        notes = [*judgement.notes, *staging_note(ranks, loaded.whole_bytes)]
        if lacking[0]:
            notes.append(f"The backend cannot use this machine's GPU, so it ran on the CPU: {lacking[0]}.")
        return self.blank(
            cell,
            judgement.verdict,
            judgement.reason,
            where=judgement.where,
            skip_cause=judgement.skip_cause,
            device=devices[0],
            stored=list(loaded.stored),
            computed=loaded.computed,
            probes=[ProbeResult(**asdict(x), required=x.probe in required) for x in judgement.findings],
            kl=judgement.quality and judgement.quality.kl,
            changed_tokens=judgement.quality and judgement.quality.changed_tokens,
            hides_below=judgement.hides_below,
            whole_bytes=loaded.whole_bytes,
            by_rank=ranks,
            notes=notes,
            evidence=evidence_of(golden, traces[0], judgement.findings),
            texts=texts_of(golden, traces[0]),
            **known,
        )


def _with_audit(result: CellResult, path: Path, golden: Golden) -> CellResult:
    """A folder that kills the engine can still be read, and what is wrong with it is the likelier cause."""
    if result.verdict is not Verdict.CRASH:
        return result
    folder = read_folder(path)
    died = Finding("worker", Verdict.CRASH, result.reason, kind=FaultKind.EXCEPTION)
    findings = [*audit(trace_of(contents(folder), {}, folder.non_finite(), golden), golden), died]
    if not findings[0].verdict.is_fault or not (judgement := failed(findings)):
        return result
    probes = [ProbeResult(**asdict(finding)) for finding in findings]
    return result.model_copy(update={"probes": probes, "reason": judgement.reason, "where": judgement.where})
