"""One cell in one scope: its golden and artifact, the checks of its files, and the questions to its instance."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from harness import registry
from harness.artifact import Artifact
from harness.backends.converting import cut_artifact
from harness.case.options import Settings
from harness.cluster.task import Task
from harness.compare.expectation import Expectation, NoExpectation
from harness.core.cell import Cell, Scope
from harness.core.check import Evidence, FileCheck, ModelCheck, OneRank, ask, judge
from harness.core.instance import Observed, Opener, RankState
from harness.core.parallel import ONE_RANK
from harness.core.step import Job
from harness.golden.golden import GoldenFiles
from harness.images.prompts import IMAGE_PROMPTS, has_a_tower
from harness.install.environment import Environment
from harness.protocol import Loaded
from harness.runner.driver import Driver
from harness.runner.prepare import Prepared
from harness.sources.environments import WITHOUT_TORCH, Libraries, base_with_build, with_torch
from harness.sources.recorded import Files, Recorded
from harness.support.errors import HarnessError

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class CellRun:
    prepared: Prepared
    settings: Settings
    libraries: Libraries
    cell: Cell
    driver: Driver
    recorded: Recorded
    artifact: Artifact
    of_files: Sequence[object] = ()  # what each check of files has observed

    @classmethod
    async def open(
        cls, prepared: Prepared, settings: Settings, libraries: Libraries, cell: Cell, driver: Driver
    ) -> Self:
        """Records the golden and makes the artifact of the cell's scope. Raises `StepFailed` if converting fails."""
        reference, target = prepared.reference, driver.target
        recording = asyncio.ensure_future(prepared.recorded(cell))
        try:
            artifact = await target.open(reference, libraries)
        finally:
            recorded = await recording  # without a golden, a failed conversion is no verdict
        if target.is_users and (difference := artifact.other_model(recorded.golden.facts)):
            model = reference.case.reference.model or reference.case.name
            raise HarnessError(
                f"{artifact.path} is not a conversion of {model}: {difference}. Name the model that it was made from."
            )
        try:
            artifact.check_prompts(recorded.golden)
        except HarnessError as error:
            raise HarnessError(f"{reference.case.name}: {error}") from error
        if cell.scope is Scope.FIRST_LAYERS:
            engine = driver.variant.engine
            task = reference.task(
                cut_artifact(engine.cutter, artifact.address, cell.layers), "cutting", takes_torch=False
            )
            artifact = engine.open(await reference.folder_of(task) / "model", driver.variant)
        offers = frozenset[type]() if cell.scope is Scope.FILES else driver.offers
        recorded = await recorded.with_parts_for(offers)
        given = {"prepared": prepared, "settings": settings, "libraries": libraries}
        if driver.variant.mmproj and recorded.golden.declared.config and not has_a_tower(recorded.golden):
            raise HarnessError(f"{driver.variant.mmproj} would not be used: the reference takes no images.")
        if driver.variant.mmproj and driver.target.has_own_files and not artifact.tower():
            raise HarnessError(
                f"{driver.variant.mmproj} would not be used: {artifact.path} has no tower apart from it."
            )
        return cls(**given, cell=cell, driver=driver, recorded=recorded, artifact=artifact)  # type: ignore[arg-type]

    @property
    def runtime(self) -> Environment:
        return self.libraries.for_running(self.driver.variant)

    @property
    def with_engine(self) -> Environment:
        """The reference's libraries, along with the engine's build."""
        return base_with_build(self.runtime)

    @property
    def load_options(self) -> dict[str, Any]:
        """The variant's `load` table, with the options that the cell needs to fit in memory."""
        return self.driver.variant.load | dict(self.prepared.planned(self.cell).load)

    @property
    def stored(self) -> Sequence[str]:
        """The types that the artifact's files say that its weights are stored in."""
        return contents.stored if (contents := self.artifact.contents()) else ()

    @property
    def mmproj(self) -> str:
        """The file with the artifact's vision tower, if it has one apart and the variant does not skip images."""
        is_wanted = has_a_tower(self.recorded.golden) and IMAGE_PROMPTS.name not in self.driver.variant.skip
        return str(tower.path) if is_wanted and (tower := self.artifact.tower()) else ""

    def observation(self, kind: type[T]) -> T:
        return next(each for each in self.of_files if isinstance(each, kind))

    @property
    def _files(self) -> Files:
        target, variant = self.driver.target, self.driver.variant
        return Files(
            recorded=self.recorded,
            artifact=self.artifact,
            has_own_files=target.has_own_files,
            runs_on_reference_code=variant.backend == registry.REFERENCE,
            offers=self.driver.offers,
            converter=target.environment(self.libraries),
            load=self.load_options,
            skip=variant.skip,
            expects_images=variant.expects_images,
            with_engine=self.with_engine,
        )

    async def followed_up(self, observed: Observed, expectation: Expectation | NoExpectation | None) -> Observed:
        """Adds what the checks find when they have a step examine the instance's answers."""
        checks = [
            check
            for check in registry.checks()
            if isinstance(check, ModelCheck) and type(check).follow_up is not ModelCheck.follow_up
            if set(check.needs) <= observed.offers
        ]
        if not (checks and observed.traces):
            return observed
        evidence = self.judge(observed, expectation)
        found = await asyncio.gather(*(check.follow_up(self._files, evidence) for check in checks))
        return replace(observed, details=[*observed.details, *filter(None, found)])

    async def with_files_examined(self) -> Self:
        """Asks each check of files, once for all the cells that have this artifact and golden."""

        async def examine() -> list[object]:
            is_users = self.driver.target.is_users and self.driver.target.has_own_files
            files = replace(self._files, on_record=await self.recorded.recorded_as(self.artifact) if is_users else None)
            return await asyncio.gather(*(x.ask(files) for x in registry.checks() if isinstance(x, FileCheck)))

        key = (
            self.driver,
            self.artifact.path,
            self.recorded.files.digest,
            self._files.converter.identity,
            self.runtime.identity,
        )
        return replace(self, of_files=await self.prepared.reference.steps.once(key, examine))

    def task(self, job: Job[T], ranks: int | None = None) -> Task[T]:
        """Runs the job where the cell runs, or would with `ranks` of 1. Raises `Unsupported` where it cannot."""
        cell = replace(self.cell, layout=ONE_RANK) if ranks == 1 else self.cell
        prepared, variant = self.prepared, self.driver.variant
        planned, engine, env, mpirun = prepared.planned(cell), variant.engine, dict(variant.env), None
        if cell.ranks > 1:
            env |= engine.sharding.variables(rehearsed=planned.rehearsed)
            mpirun = engine.sharding.launcher(variant, self.libraries.index)
        return replace(
            prepared.reference.task(job, "", self.runtime),
            label=f"{self.recorded.reference.label} · {prepared.label_of(cell)}",
            preload=with_torch() if "torch" in engine.installation.packages else WITHOUT_TORCH,
            env={name: str(value) for name, value in env.items()},
            ranks=cell.ranks,
            device="cpu" if planned.rehearsed else prepared.device,
            own_mpi=mpirun,
            memory=planned.needs.host,
            memory_limit=variant.limits.host_memory,
        )

    def asking(self, opener: Opener, golden: GoldenFiles | None = None, ranks: int | None = None) -> Task[Observed]:
        """The task that asks an instance every check's questions."""
        checks = [check for check in registry.checks() if isinstance(check, ModelCheck)]
        only_sample, skip = self.cell.scope is Scope.SAMPLE, self.driver.variant.skip
        job = ask(opener, golden or self.recorded.files, checks, only_sample=only_sample, skip=skip)
        return replace(self.task(job, ranks), counts_io=False)  # a cell that only writes to its log is not progressing

    async def observe(self, task: Task[Observed]) -> Observed:
        """Runs the task, and joins what its workers saw."""
        async with self.prepared.reference.pool.run(task) as outcome:
            task.environment.confirm(outcome.versions)
            idle = Observed(ranks=[RankState(loaded=Loaded(computed=""))], failure=outcome.failure)
            each = [idle] * task.ranks if outcome.failure else outcome.values()
        ranks = [
            replace(rank, curve=rank.curve or ending.curve, log=ending.log)
            for observed, ending in zip(each, outcome.endings, strict=True)
            for rank in observed.ranks
        ]
        traces = [trace for observed in each for trace in observed.traces]
        return replace(each[0], traces=traces, ranks=ranks, seconds=outcome.seconds, imported=outcome.versions)

    def judge(
        self, observed: Observed, expectation: Expectation | NoExpectation | None, one_rank: OneRank | None = None
    ) -> Evidence:
        """Has every check judge. Where the instance gave nothing, those are the checks of files."""
        golden, is_whole = self.recorded.golden, self.cell.scope is Scope.WHOLE
        evidence = Evidence(
            golden=golden,
            expectation=expectation or NoExpectation(golden, "the model was not run", self.driver.link_of(self.cell)),
            inputs=self.recorded.inputs,
            offers=observed.offers,
            traces=observed.traces,
            ranks=[rank.loaded for rank in observed.ranks],
            parallel=self.cell.parallel,
            one_rank=one_rank,
            limits=self.driver.variant.limits.on_quality if is_whole else {},
            skip=self.driver.variant.skip,
            missing=self.recorded.missing,
            details=[*self.of_files, *observed.details, *observed.findings],
        )
        return judge(registry.checks(), evidence)
