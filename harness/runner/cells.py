"""Runs a prepared case's cells, and makes a result of each."""

import asyncio
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from harness.case.schema import Variant
from harness.compare.judge import judge
from harness.compare.verdict import Verdict
from harness.errors import HarnessError
from harness.report.model import CellResult, ProbeResult, RankResult, keep_trace
from harness.runner.plan import Cell, Planned, needs_own_mpi
from harness.runner.pool import Pool
from harness.runner.prepare import Prepared, check_family
from harness.runner.settings import DEFAULT_TIMEOUT, Settings
from harness.runner.task import HEAVY, LIGHT, Environment, Failure, Outcome, Task, base_environment, size
from harness.trace.golden import Golden
from harness.trace.trace import Trace, load_trace

# A rank that stages less than this beyond its share cannot be told from a process's own overhead.
_STAGING_VISIBLE = 64 << 20
_STAGING_SHARE = 0.95


@dataclass(frozen=True, kw_only=True)
class Libraries:
    """The environments that convert and that run. A matrix has many; a plain run has the base."""

    converter: Environment = field(default_factory=base_environment)
    runtime: Environment = field(default_factory=base_environment)


class CaseRun:
    def __init__(self, prepared: Prepared, pool: Pool, settings: Settings, libraries: Libraries) -> None:
        self.prepared, self.case = prepared, prepared.reference.case
        self._pool, self._settings, self._libraries = pool, settings, libraries
        self._results: dict[Cell, asyncio.Task[CellResult]] = {}
        self._traces: dict[Cell, Trace] = {}

    def start(self, on_result: Callable[[CellResult], None]) -> dict[Cell, asyncio.Task[CellResult]]:
        async def run(planned: Planned) -> CellResult:
            result = self._declared(await self._run(planned))
            on_result(result)
            return result

        self._results = {planned.cell: self._pool.loop.create_task(run(planned)) for planned in self.prepared.plan}
        return self._results

    def blank(self, cell: Cell, verdict: Verdict, reason: str, **fields: Any) -> CellResult:
        variant = self.case.variants[cell.variant]
        known = {
            "case": self.case.name,
            "backend": variant.backend,
            "device": self.prepared.device,
            "miniature": self.prepared.reference.miniature,
            "versions": {},
            "again": self._again(cell),
            "is_reference": variant.backend == "transformers" and not (variant.load or variant.path or variant.env),
            "failed": verdict.is_fault,
        }
        return CellResult(**known | vars(cell) | fields, verdict=verdict, reason=reason)

    async def _run(self, planned: Planned) -> CellResult:
        cell, variant = planned.cell, self.case.variants[planned.cell.variant]
        if planned.skip:
            return self.blank(cell, Verdict.SKIP, planned.skip, impossible=planned.never)
        reference, versions = self.prepared.reference, {}
        recording = asyncio.ensure_future(self.prepared.recorded())
        if variant.converts:
            conversion, golden = await asyncio.gather(
                reference.conversion(variant, self._libraries.converter), recording
            )
            path = conversion.path
            versions = {"ctranslate2.converter": conversion.versions["ctranslate2"], **conversion.versions}
            if conversion.failure:
                return self._failed(cell, conversion.failure, "converting: ", versions=versions, converted=False)
        else:
            golden = await recording
            path = Path(variant.path) if variant.path else await reference.folder()
            if variant.backend == "ctranslate2":
                check_family(path, golden.facts, self.case.reference.model or self.case.name)

        async with self._pool.run(self._task(planned, variant, path)) as outcome:
            self._libraries.runtime.confirm(outcome.versions)
            asked = self._libraries.runtime.versions
            versions |= outcome.versions or {k: v for k, v in asked.items() if k == variant.backend}
            known = {"versions": versions, "seconds": outcome.seconds, "recorded_with": golden.provenance.versions}
            if outcome.failure:
                ranks = [RankResult(curve=ending.curve, log=ending.log) for ending in outcome.endings]
                return self._failed(cell, outcome.failure, by_rank=ranks, **known)
            traces = [load_trace(outcome.folder / str(rank) / "trace.safetensors") for rank in range(cell.ranks)]
            known["trace"] = keep_trace(outcome.folder / "0" / "trace.safetensors", self._settings.report_dir)
        whole = Cell(cell.variant, cell.dtype, 1)
        if cell == whole and variant.tensor_parallel:
            self._traces[cell] = traces[0]
        elif cell != whole and whole in self._results:
            await self._results[whole]
        return self._judged(cell, golden, traces, self._traces.get(whole), outcome, known)

    def _task(self, planned: Planned, variant: Variant, path: Path) -> Task:
        cell = planned.cell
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
                "cpu_will_do": self._settings.device == "auto",
            },
            environment=self._libraries.runtime,
            preload=LIGHT if variant.backend == "ctranslate2" else HEAVY,
            env={name: str(value) for name, value in variant.env.items()},
            import_paths=(str(self.case.folder), str(Path.cwd())),
            timeout=self._settings.timeout,
            ranks=cell.ranks,
            device=self.prepared.device,
            own_mpi=needs_own_mpi(variant, cell.ranks),
            memory=planned.needs.host,
            memory_limit=variant.limits.host_memory,
        )

    def _failed(self, cell: Cell, failure: Failure, prefix: str = "", **fields: Any) -> CellResult:
        if failure.kind == "user":
            raise HarnessError(f"{self.case.name}, variant {cell.variant}: {failure.reason}")
        if failure.kind == "unsupported":
            return self.blank(cell, Verdict.SKIP, failure.reason, **fields)
        return self.blank(cell, Verdict(failure.kind), prefix + failure.reason, details=failure.details, **fields)

    def _judged(
        self,
        cell: Cell,
        golden: Golden,
        traces: list[Trace],
        one_rank: Trace | None,
        outcome: Outcome,
        known: dict[str, Any],
    ) -> CellResult:
        limits, loaded = self.case.variants[cell.variant].limits, traces[0].loaded
        judgement = judge(
            golden, traces, one_rank=one_rank, max_kl=limits.mean_kl, max_changed_tokens=limits.changed_tokens
        )
        crashed = judgement.verdict is Verdict.CRASH
        devices = [value.pop("device") for value in outcome.values]
        ranks = [
            RankResult(
                **value,
                weight_bytes=trace.loaded.rank_bytes,
                split_layers=len(trace.loaded.split_layers),
                curve=ending.curve,
                log=ending.log,
            )
            for value, trace, ending in zip(outcome.values, traces, outcome.endings, strict=True)
        ]
        notes = [*judgement.notes, *_staging(ranks, loaded.whole_bytes)]
        if devices[0] != self.prepared.device:
            notes.append("The backend cannot use this machine's GPU, so it ran on the CPU. See `harness doctor`.")
        return self.blank(
            cell,
            judgement.verdict,
            judgement.reason,
            where=judgement.where,
            details=outcome.endings[0].log if crashed else "",
            device=devices[0],
            stored=list(loaded.stored),
            computed=loaded.computed,
            probes=[ProbeResult(**asdict(finding)) for finding in judgement.findings],
            kl=judgement.quality and judgement.quality.kl,
            changed_tokens=judgement.quality and judgement.quality.changed_tokens,
            hides_below=judgement.hides_below,
            whole_bytes=loaded.whole_bytes,
            by_rank=ranks,
            notes=notes,
            **known,
        )

    def _declared(self, result: CellResult) -> CellResult:
        """Only the very verdict that is declared is excused. A pass means the declaration is out of date."""
        place = {"dtype": result.dtype, "ranks": result.ranks, "device": result.device, "versions": result.versions}
        known = [fault for fault in self.case.variants[result.variant].xfail if fault.holds_for(**place)]  # type: ignore[arg-type]
        if not known or result.verdict is Verdict.SKIP:
            return result
        if fault := next((fault for fault in known if fault.verdict == result.verdict), None):
            reason = f"known {fault.verdict}: {fault.reason} {fault.link}".strip()
            notes = [*result.notes, f"Seen: {result.reason}"]
            return result.model_copy(update={"verdict": Verdict.XFAIL, "failed": False, "reason": reason, "notes": notes})
        seen = "it passed; narrow the declaration's `versions`" if result.verdict is Verdict.PASS else result.reason
        return result.model_copy(update={"failed": True, "reason": f"the case declares {known[0].verdict}, but {seen}"})

    def _again(self, cell: Cell) -> str:
        settings, words = self._settings, ["harness", *self.case.command]
        words += ["--variants", cell.variant] * self.case.has_file + ["--dtypes", cell.dtype]
        words += ["--ranks", str(cell.ranks)] * (cell.ranks > 1) + ["--miniature"] * self.prepared.reference.miniature
        words += ["--device", settings.device] * (settings.device != "auto")
        words += ["--timeout", f"{settings.timeout:g}"] * (settings.timeout != DEFAULT_TIMEOUT)
        return shlex.join(words + ["--goldens", str(settings.goldens)] * bool(settings.goldens))


def _staging(ranks: list[RankResult], whole: int) -> list[str]:
    peaks = [rank.load_peak_bytes for rank in ranks]
    if len(ranks) == 1 or whole - ranks[0].weight_bytes < _STAGING_VISIBLE or min(peaks) < _STAGING_SHARE * whole:
        return []
    return [
        f"Every rank stages a whole copy while it loads: {size(max(peaks))} each, to keep "
        f"{size(ranks[0].weight_bytes)}. That is {size(sum(peaks))} of host memory at {len(ranks)} ranks, and "
        f"{size(2 * sum(peaks))} at {2 * len(ranks)}."
    ]
