"""Runs a prepared case's cells under one set of libraries, and has each concluded once."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harness.case.options import Settings
from harness.compare.expectation import Expectation, NoExpectation
from harness.core.cell import Cell, Scope
from harness.core.check import Evidence, OneRank, Sizes, UnverifiedWeights
from harness.core.conclude.conclude import conclude
from harness.core.conclude.conclusion import Conclusion, EarlierCells, Judged, judges_output
from harness.core.failures import StepFailed
from harness.core.finding import (
    WITH_THE_REFERENCE,
    Control,
    Finding,
    SkipCause,
    Verdict,
    not_examined,
    note,
    out_of_scope,
)
from harness.core.instance import Observed
from harness.core.trace import Trace, load_trace
from harness.protocol import Unsupported
from harness.report.model import CellResult
from harness.runner.cell_run import CellRun
from harness.runner.driver import Driver
from harness.runner.endings import Ran, ended_by, skip, untestable
from harness.runner.plan import Planned
from harness.runner.prepare import Prepared
from harness.runner.results import ResultMaker
from harness.sources.environments import Libraries
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import digest, stamp
from harness.weights.inspection import Inspection

# Why a cell's scope is only its files, and the note on that.
_STATIC = "--static runs no model", "No model was run: --static examines only the files."
_WRONG_FILES = (
    "the files are wrong",
    "The model is large, so the check stopped at the fault in its files. `harness explain` runs all of it.",
)
_MORE_MEMORY = "Run it with more memory. `harness plan` says how much it needs."


class CaseRun:
    def __init__(
        self, prepared: Prepared, settings: Settings, libraries: Libraries, peers: Sequence["CaseRun"] = ()
    ) -> None:
        """`peers` are all the `CaseRun`s of a run. A matrix has the reference's own cell in another one."""
        self.prepared, self.case, self.settings, self.libraries = prepared, prepared.reference.case, settings, libraries
        self.results, self._peers = ResultMaker(prepared, settings, libraries), peers
        self._judged: dict[str, tuple[CellRun, Expectation | NoExpectation]] = {}  # by id
        self._evidence: dict[str, Evidence] = {}  # by id, of the cells that keep no trace
        self.tasks: dict[Cell, asyncio.Task[CellResult]] = {}
        self._traces: dict[Cell, Trace] = {}  # of the cells on one rank that sharded ones wait for

    def start(
        self, plan: list[Planned], on_result: Callable[[Cell, CellResult], None], resumable: Mapping[str, CellResult]
    ) -> dict[Cell, asyncio.Task[CellResult]]:
        async def run(planned: Planned) -> CellResult:
            result = await self._result(planned, resumable)
            on_result(planned.cell, result)
            return result

        self.tasks = {planned.cell: self.prepared.reference.pool.loop.create_task(run(planned)) for planned in plan}
        return self.tasks

    async def open(self, cell: Cell, driver: Driver | None = None) -> CellRun:
        driver = driver or self.prepared.drivers[cell.variant]
        return await CellRun.open(self.prepared, self.settings, self.libraries, cell, driver)

    def run_of(self, result: CellResult) -> tuple[CellRun, Expectation | NoExpectation]:
        """How a cell that has a trace was run, and what it was held to."""
        return self._judged[self._id_of(result)]

    def _id_of(self, result: CellResult) -> str:
        """A server's result has the precision that it turned out to have, which its cell did not know."""
        return next(cell.id for cell, task in self.tasks.items() if task.done() and task.result() is result)

    def evidence_of(self, result: CellResult) -> Evidence | None:
        """What a cell that cannot be loaded again was judged on."""
        return self._evidence.get(self._id_of(result))

    async def _result(self, planned: Planned, resumable: Mapping[str, CellResult]) -> CellResult:
        cell = planned.cell
        if planned.skip:
            return self.results.unjudged(skip(cell, planned.skip_cause, planned.skip))
        if why := self.libraries.uninstallable:
            return self.results.unjudged(untestable(cell, "install", why))
        try:
            run = await self.open(replace(cell, scope=Scope.FILES) if await self._files_are_wrong(cell) else cell)
        except StepFailed as error:
            ran, identity = ended_by(error.failure, cell, "convert", self.case.name, self.libraries), ""
        else:
            if (identity := self._identity(run)) in resumable:
                return resumable[identity]
            ran = await self._run(run)
        if any(finding.moves_numbers for finding in ran.judged.findings) and self.case.variants[cell.variant].xfail:
            ran = await self._with_a_fresh_conversion(ran)
        return self.results.of(ran, await self._earlier(ran.judged)).model_copy(update={"identity": identity})

    async def _run(self, run: CellRun) -> Ran:
        """Asks and judges a cell."""
        cell = run.cell
        is_its_own = run.driver is self.prepared.drivers[cell.variant] and cell.scope is not Scope.SAMPLE
        try:
            run = await run.driver.with_files_examined(run)
            observed, expectation = (
                (Observed(stored=run.stored), None) if cell.scope is Scope.FILES else await run.driver.ask(run)
            )
        except Unsupported as error:
            return skip(cell, SkipCause.MACHINE, str(error))
        observed = await run.followed_up(observed, expectation)
        is_unverified = run.driver.target.is_users and not run.observation(Inspection).was_attempted
        if is_unverified and isinstance(expectation, Expectation) and not expectation.sharpness.is_exact:
            run = replace(run, recorded=await run.recorded.with_parts_for(frozenset([UnverifiedWeights])))
        if expectation and is_its_own:
            self._judged[cell.id] = run, expectation
            if cell.scope is Scope.WHOLE and any(x.ranks > 1 and x.on_one_rank == cell for x in self.tasks):
                self._traces[cell] = observed.traces[0]
        if cell.scope is Scope.FIRST_LAYERS:  # the files are still those of the whole model
            whole = await (
                await self.open(replace(cell, scope=Scope.FILES, layers=0), run.driver)
            ).with_files_examined()
            run = replace(run, of_files=whole.of_files)
        evidence = run.judge(observed, expectation, await self._one_rank(cell) if is_its_own else None)
        if expectation and is_its_own and not run.driver.can_be_explained:
            self._evidence[cell.id] = evidence
        judged = Judged(
            cell=cell,
            findings=evidence.findings,
            tests=evidence.expectation.link,
            sizes=(evidence.get(Sizes) or Sizes({})).by_key if cell.scope is Scope.WHOLE else {},
            own_limits=evidence.limits,
            unverified=run.driver.unverified() if is_unverified else None,
            controls=[each for each in evidence.details if isinstance(each, Control)],
        )
        if observed.failure:
            ended = ended_by(observed.failure, cell, "run", self.case.name, self.libraries)
            return replace(ended, observed=observed).after(judged)
        if cell.scope is not Scope.FILES and not observed.traces:
            return Ran(replace(judged, findings=observed.findings), observed).after(judged)
        return Ran(self._in_its_scope(judged), observed, evidence)

    def _in_its_scope(self, judged: Judged) -> Judged:
        """Adds what a run on one rank, or a cell of less than the whole model, has left out."""
        cell, shape, pool = judged.cell, self.prepared.shape, self.prepared.reference.pool
        kinds = self.case.variants[cell.variant].kinds
        if kinds and (self.settings.ranks or len(pool.cluster.resources)) == 1:
            whole = [out_of_scope(f"{kind} parallel", "the run had one rank; give --ranks 2") for kind in kinds]
            judged = replace(judged, findings=[*judged.findings, *whole])
        if cell.scope is Scope.FILES:
            why, said = _STATIC if self.case.static else _WRONG_FILES
            return replace(judged, not_run=why, findings=[*judged.findings, note(said)])
        if cell.scope is Scope.FIRST_LAYERS and shape:
            seen = note(f"The graph link saw layers 0 to {cell.layers - 1} of {shape.layers}, and the output layer.")
            rest = f"layers {cell.layers} to {shape.layers - 1} in float32"
            unseen = not_examined(
                rest, "the whole model in float32 does not fit in memory", advice=_MORE_MEMORY, gap="float32-layers"
            )
            return replace(judged, findings=[*judged.findings, seen, unseen])
        return judged

    async def _concluded(self, cell: Cell, beside: Cell) -> Conclusion | None:
        """Waits for an earlier cell of the same variant, if the run has it."""
        return (await self.tasks[cell]).conclusion() if cell != beside and cell in self.tasks else None

    async def _one_rank(self, cell: Cell) -> OneRank | None:
        if not (whole := await self._concluded(one := cell.on_one_rank, cell)):
            return None
        kept = self.tasks[one].result().trace  # of a cell that an interrupted run had finished
        is_comparable = self.prepared.planned(one).cell.scope is cell.scope is Scope.WHOLE
        trace = self._traces.get(one) or (load_trace(self.settings.report_dir / kept) if kept else None)
        return OneRank(trace, whole.has_right_output) if trace and is_comparable else None

    async def _earlier(self, judged: Judged) -> EarlierCells:
        """Only a fault or a doubt has to wait for the cells that can explain or overrule it."""
        cell = judged.cell
        if not any(finding.verdict.is_fault or finding.in_doubt for finding in judged.findings):
            return EarlierCells()
        references = [
            task
            for run in self._peers or [self]
            if run.prepared.reference.label == self.prepared.reference.label
            if run.libraries.asked.items() <= self.libraries.asked.items()
            for other, task in run.tasks.items()
            if other == other.in_float32 and run.prepared.is_reference(other.variant)
        ]
        is_one_of_them = cell == cell.in_float32 and self.prepared.is_reference(cell.variant)
        return EarlierCells(
            reference=[] if is_one_of_them else [(await task).verdict for task in references],
            float32=await self._concluded(cell.in_float32, cell),
            one_rank=await self._concluded(cell.on_one_rank, cell),
        )

    async def _with_a_fresh_conversion(self, ran: Ran) -> Ran:
        """A declaration could excuse a fault of the user's own files, so a fresh conversion has to show it too."""
        cell = ran.judged.cell
        if not (driver := self.prepared.drivers[cell.variant].with_a_fresh_conversion()):
            return ran
        try:
            return replace(ran, fresh=conclude((await self._run(await self.open(cell, driver))).judged).probes)
        except StepFailed:
            return ran
        except HarnessError:
            why = "only a fresh conversion can show that the fault in these files is the declared one"
            unsure = not_examined("the known fault", why, advice=WITH_THE_REFERENCE)
            return replace(ran, judged=replace(ran.judged, findings=[*ran.judged.findings, unsure]))

    async def _files_are_wrong(self, cell: Cell) -> bool:
        """Whether a large model's files fail so surely that running it could change nothing."""
        driver, shape = self.prepared.drivers[cell.variant], self.prepared.shape
        is_large = bool(shape and shape.is_large and self.settings.saves_time)
        if not (is_large and driver.target.has_own_files) or driver.variant.xfail or self.case.static:
            return False
        return await self.prepared.reference.steps.once((self, cell.variant), lambda: self._fail_early(cell.in_float32))

    async def _fail_early(self, cell: Cell) -> bool:
        files = (await self._run(await self.open(replace(cell, scope=Scope.FILES)))).judged
        sure: list[Finding] = [finding for finding in files.findings if not finding.in_doubt]
        if conclude(replace(files, findings=sure)).verdict.is_fault:
            return True
        planned = self.prepared.planned(cell)
        if len(sure) == len(files.findings) or planned.skip or planned.cell.layers or planned not in self.prepared.plan:
            return False
        sample = await self._run(await self.open(replace(cell, scope=Scope.SAMPLE)))
        return any(judges_output(x) and x.verdict is Verdict.DRIFT for x in sample.judged.findings)

    def _identity(self, run: CellRun) -> str:
        """A digest of all that a result depends on. It is empty where that cannot be known."""
        if not run.driver.is_repeatable or run.cell.scope is not Scope.WHOLE:
            return ""
        inputs, settings, libraries = self.case.inputs, self.settings, self.libraries
        files = [*run.artifact.files(), *([Path(run.mmproj)] if run.mmproj else [])]
        subject = [self.case.name, run.cell.id, run.driver.variant.model_dump(mode="json"), stamp(files)]
        asked = [self.prepared.golden_digest, inputs.expected, inputs.text, settings.strict, settings.timeout]
        asked += [list(settings.accept), inputs.reaches_cap]
        code = [cache.own_version(), run.driver.target.environment(libraries).identity, run.runtime.identity]
        return digest([subject, asked, code, self.prepared.device, libraries.asked])
