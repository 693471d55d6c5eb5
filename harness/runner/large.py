"""The run of a large model. Its files are judged first, and its graph link may run on its first layers."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from harness.compare.inventory import BY_OUTPUT
from harness.compare.verdict import Verdict
from harness.report.model import CellResult
from harness.runner.cells import CaseRun
from harness.runner.cut_down import cut_down, of_the_first_layers
from harness.runner.environments import Libraries
from harness.runner.files import Examined, examine
from harness.runner.options import Settings
from harness.runner.plan import CellKey, Planned
from harness.runner.prepare import Prepared
from harness.runner.served import ServingRun
from harness.runner.targets import ConversionFailed
from harness.wire.shape import Shape

T = TypeVar("T")

_NOT_RUN = "the files are wrong"
_STOPPED = "The model is large, so the check stopped at the fault in its files. `harness explain` runs all of it."
_SHORTEST_CAP = 128


def case_run(prepared: Prepared, settings: Settings, libraries: Libraries) -> CaseRun:
    shape = prepared.shape
    if shape and not prepared.reference.case.static and (shape.is_large or any(x.layers for x in prepared.plan)):
        return LargeRun(prepared, settings, libraries, shape)
    return ServingRun(prepared, settings, libraries)


class LargeRun(ServingRun):
    def __init__(self, prepared: Prepared, settings: Settings, libraries: Libraries, shape: Shape) -> None:
        super().__init__(prepared, settings, libraries, saves_time=settings.saves_time and shape.is_large)
        self._shape = shape
        self._begun: dict[tuple[object, str], asyncio.Future[Any]] = {}

    async def run_of(self, cell: CellKey) -> CaseRun:
        return await self._once(self._cut_down, cell.variant) if self.prepared.planned(cell).layers else self

    async def _result(self, planned: Planned, resumable: Mapping[str, CellResult]) -> CellResult:
        if planned.skip or self.libraries.uninstallable:
            return await super()._result(planned, resumable)
        cell, target = planned.cell, self.prepared.targets[planned.cell.variant]
        with contextlib.suppress(ConversionFailed):  # the usual way makes a verdict of that
            if await self._once(self._files_are_wrong, cell.variant):
                result = self._result_of_files(cell, await self._once(self._files, cell.variant), _NOT_RUN, _STOPPED)
                result.versions = target.versions(self.libraries)
                return result
            if planned.layers:
                result = await (await self.run_of(cell))._tasks[cell]
                result.versions, result.again = (
                    target.versions(self.libraries) | result.versions,
                    self.results.again(cell),
                )
                return of_the_first_layers(result, planned.layers, self._shape.layers)
        return await super()._result(planned, resumable)

    async def _files(self, variant: str) -> Examined:
        """What the variant's files show. It does not wait for a golden to be recorded."""
        prepared, target = self.prepared, self.prepared.targets[variant]
        artifact = await self.artifact(target)
        if not prepared.golden:
            await prepared.reference.folder()
            prepared = prepared.with_case(static=True)
        self._check_call(target, artifact, await prepared.recorded())
        return await examine(prepared, target, artifact, self.libraries)

    async def _files_are_wrong(self, variant: str) -> bool:
        """Whether they fail so surely that a run could change nothing."""
        target = self.prepared.targets[variant]
        if not (self._saves_time and target.has_own_files) or target.variant.xfail:
            return False
        files = await self._once(self._files, variant)
        if files.without_doubts().judged(_NOT_RUN).verdict.is_fault:
            return True
        return files.has_doubts and await self._output_is_wrong(variant)

    async def _output_is_wrong(self, variant: str) -> bool:
        """A short run in float32, for a setting or a layout that may only be spelled otherwise."""
        planned = self.prepared.planned(CellKey(variant, "float32", 1))
        if planned.skip or planned.layers or planned not in self.prepared.plan:
            return False
        prompts = self.case.prompts if self._shape.task == "speech" else self.case.prompts[:1]
        short = self.prepared.with_case(prompts=prompts, max_new_tokens=1, long_cap=_SHORTEST_CAP)
        result = await CaseRun(short, self.settings, self.libraries, only=BY_OUTPUT)._result(planned, {})
        return any(x.probe in BY_OUTPUT and x.verdict is Verdict.DRIFT for x in result.findings)

    async def _cut_down(self, variant: str) -> CaseRun:
        files, artifact = await self._once(self._files, variant), await self.artifact(self.prepared.targets[variant])
        prepared = await cut_down(self.prepared, variant, artifact, self._shape.first_layers)
        run = CaseRun(prepared, self.settings, self.libraries, whole=files)
        run.start(prepared.plan, lambda *_: None, {})
        return run

    async def _once(self, method: Callable[[str], Coroutine[Any, Any, T]], variant: str) -> T:
        """All of a variant's cells get the same result."""
        if (method, variant) not in self._begun:
            self._begun[method, variant] = asyncio.ensure_future(method(variant))
        result: T = await self._begun[method, variant]
        return result
