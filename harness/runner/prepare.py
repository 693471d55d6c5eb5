"""Everything that can be wrong with a case, found before any of its cells runs."""

import contextlib
import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from harness import registry
from harness.case.case import Case, with_a_file_of
from harness.case.hub_names import is_on_hub
from harness.case.options import Settings
from harness.case.schema import SHORTEST_LONG_CAP
from harness.cluster.pool import Pool
from harness.core.cell import Cell, Scope
from harness.core.shape import LARGE, Shape
from harness.golden.golden import Golden, GoldenFiles
from harness.runner.driver import Driver, driver_of, offered_in
from harness.runner.fitting import memory_shortfall, too_large, too_little_disk
from harness.runner.plan import Planned
from harness.runner.selection import choose_device
from harness.sources.environments import base_environment, with_torch
from harness.sources.goldens import GoldenFile
from harness.sources.hub import find_on_hub
from harness.sources.recorded import Recorded, recorded_in_cache, recording_plan
from harness.sources.reference import FirstLayers, Reference, Unavailable
from harness.sources.targets import Target, UsersArtifact
from harness.support.dtypes import AS_SERVED, precision_name
from harness.support.errors import HarnessError

_SMALL_FILES = LARGE // 4  # bytes, at two bits a parameter


@dataclass
class Prepared:
    reference: Reference
    golden_file: GoldenFile
    golden: Golden | None  # none until it is recorded
    drivers: dict[str, Driver]  # by variant
    plan: list[Planned]
    device: str
    notes: list[str] = field(default_factory=list)
    fell_back: bool = False  # to the miniature, unasked
    shape: Shape | None = None  # none where a golden and small files are all that the run takes

    @cached_property
    def golden_digest(self) -> str:
        return hashlib.sha256(self.golden_file.path.read_bytes()).hexdigest()[:16]

    def planned(self, cell: Cell) -> Planned:
        return next((planned for planned in self.plan if planned.cell == cell), Planned(cell))

    def is_reference(self, name: str) -> bool:
        """Whether the variant is plain transformers, on the reference's own files."""
        variant, target = self.drivers[name].variant, self.drivers[name].target
        return variant.backend == registry.REFERENCE and not (target.has_own_files or variant.load or variant.env)

    def shown_as(self, name: str) -> str:
        """The variant's file, address or engine, where no case file gave it a name."""
        case, driver = self.reference.case, self.drivers[name]
        if case.command[0] != "check":
            return ""
        if driver.address or not (path := driver.variant.path):
            return driver.address or driver.variant.backend
        return case.command[2] if is_on_hub(case.command[2], case.folder) else Path(path).name

    def label_of(self, cell: Cell) -> str:
        precision = precision_name(self.drivers[cell.variant].target.type_name, cell.precision)
        ranks = f" · {cell.layout}" if cell.ranks > 1 else ""
        name = self.shown_as(cell.variant) or cell.variant
        return name + ("" if cell.precision == AS_SERVED else f" ({precision})") + ranks

    async def recorded(self, cell: Cell) -> Recorded:
        """The golden of the cell's scope, recorded once for all the cells that wait for it."""
        reference, inputs, scope, device = self.reference, self.reference.case.inputs, cell.scope, self.device
        if scope is Scope.WHOLE or (scope is Scope.FILES and (self.golden or reference.case.static)):
            record = partial(self.golden_file.record, device, offered_in(reference.case))
            self.golden = self.golden or await reference.steps.once("record", record)
            files = GoldenFiles(self.golden_digest, self.golden_file.path)
            return Recorded(reference, inputs, self.golden, files, device)
        await reference.folder()
        inputs = replace(inputs, text="")
        if scope is Scope.SAMPLE:
            inputs = replace(inputs, prompts=inputs.prompts[:1], max_new_tokens=1, long_cap=SHORTEST_LONG_CAP)
            inputs = replace(inputs, reaches_cap=False)
        elif scope is Scope.FIRST_LAYERS:
            reference = FirstLayers(reference, cell.layers)
        offers = self.drivers[cell.variant].offers
        plan = await recording_plan(reference, inputs, offers, stays_in_cache=True, runs_model=scope is not Scope.FILES)
        return await recorded_in_cache(reference, plan, device)


class _NotHere(Exception):
    """The full-size model cannot be had."""


class _DoesNotFit(_NotHere):
    pass


async def prepare(case: Case, cells: list[Cell], pool: Pool, settings: Settings, device: str = "") -> Prepared:
    """`device` is the one chosen for the whole run, where that has other cases too."""
    device = device or choose_device(settings, pool.cluster, [(case, cell) for cell in cells])
    case = with_hub_files(case, {cell.variant for cell in cells})
    drivers = {cell.variant: driver_of(case.variants[cell.variant]) for cell in cells}
    for name, driver in drivers.items():
        if driver.variant.engine.installation.is_an_extra and (lacking := _lacking(driver.target)):
            raise HarnessError(lacking)
        driver.target.check(case.name, name)
        try:
            driver.verify(settings.timeout)
        except HarnessError as error:
            raise HarnessError(case.worded(error.phrase)) from None
    try:
        return await _prepare(Reference(case, pool, settings, miniature=settings.miniature), drivers, cells, device)
    except _NotHere as reason:
        if isinstance(reason, _DoesNotFit) and not may_fall_back(targets_of(drivers), settings):
            raise HarnessError(f"{case.name} cannot run here. {reason}") from reason
        prepared = await _prepare(Reference(case, pool, settings, miniature=True), drivers, cells, device)
        prepared.notes.append(f"{case.name} cannot run at full size here, so its miniature runs. {reason}")
        prepared.fell_back = True
        return prepared


def with_hub_files(case: Case, names: set[str]) -> Case:
    variants = dict(case.variants)
    for name, variant in ((x, variants[x]) for x in sorted(names)):
        if variant.path and is_on_hub(variant.path, case.folder):
            model = find_on_hub(variant.path, lambda file: f'path = "{file}"')
            variant = with_a_file_of(model.engine, variant)
            variants[name] = variant.model_copy(update={"path": str(model.fetch(variant))})
    return replace(case, variants=variants)


def _lacking(target: Target) -> str:
    return "" if target.variant.python else target.variant.engine.installation.lacks(target.variant)


def targets_of(drivers: dict[str, Driver]) -> dict[str, Target]:
    return {name: driver.target for name, driver in drivers.items()}


def may_fall_back(targets: dict[str, Target], settings: Settings) -> bool:
    """A miniature says nothing of the user's own files, and is no answer to a limit that was given for the model."""
    return not (settings.miniature or settings.max_memory or all(target.is_users for target in targets.values()))


async def _prepare(reference: Reference, drivers: dict[str, Driver], cells: list[Cell], device: str) -> Prepared:
    case, pool, settings, notes = reference.case, reference.pool, reference.settings, []
    targets, golden_file = targets_of(drivers), GoldenFile(reference, settings)
    all_made = all(target.is_users for target in targets.values())
    # A golden and a converted folder are enough: no weights, no config, and no transformers.
    self_sufficient = all_made and all(cell.ranks == 1 for cell in cells)

    def planned(shape: Shape | None) -> list[Planned]:
        plan = [
            drivers[cell.variant].plan(cell, shape, pool.cluster, device, may_rehearse=settings.device != "cuda")
            for cell in cells
        ]
        absent = {name: _lacking(target).rstrip(".") for name, target in targets.items()}
        plan = [
            Planned(x.cell, skip=absent[x.cell.variant]) if absent[x.cell.variant] and not x.never else x for x in plan
        ]
        if not shape or (reference.miniature and not settings.max_memory):
            return plan
        fetches = not (all_made and golden_file.path.exists())
        why = too_large(plan, shape, targets, pool.cluster)
        why = why or (memory_shortfall(shape.reference_bytes(0), pool.cluster) if fetches else "")
        if why := why or (too_little_disk(plan, shape, targets, reference, fetches=fetches) if located else ""):
            raise _DoesNotFit(why)
        return plan

    if golden_file.is_unrecorded and not (settings.frozen or settings.max_memory):
        pool.preload(base_environment(), with_torch())  # it takes longer than fetching and hashing do
    located = False
    shape: Shape | None
    if not (self_sufficient and golden_file.destination.exists()):
        notes += await reference.architecture_notes()
    if case.reference.architecture and not reference.seeded and not self_sufficient:
        planned(await reference.shape())  # before the hub is asked for anything
    try:
        await reference.locate()
        located = True
        sufficient = self_sufficient and golden_file.path.exists()
        plan = planned(shape := await _shape_if_large(reference, targets) if sufficient else await reference.shape())
        if not reference.seeded and not (all_made and golden_file.path.exists()):
            golden_file.load()  # a stale golden should not cost a download
            await reference.folder()
    except Unavailable as error:
        if all_made and golden_file.path.exists():
            plan = planned(shape := None)
        elif case.reference.architecture and not reference.miniature:
            raise _NotHere(str(error)) from error
        else:
            raise
    golden = golden_file.load()
    if golden and not golden_file.is_confirmed(golden):
        if reference.revision:
            # Another commit, with the same config and tokenizer: only its weights can tell.
            with contextlib.suppress(Unavailable):
                await reference.folder()
                golden_file.load()
        if not golden_file.is_confirmed(golden):
            golden_file.check_names(golden)
            notes.append(f"{case.name}: the reference's weights are not here, so its golden stands in for it.")
    if reference.miniature:
        skip = "it has the full-size model, and this is the miniature"
        plan = [Planned(x.cell, skip=skip) if targets[x.cell.variant].is_users else x for x in plan]
    return Prepared(reference, golden_file, golden, drivers, plan, device, notes, shape=shape)


async def _shape_if_large(reference: Reference, targets: dict[str, Target]) -> Shape | None:
    """Small files fit anywhere, and finding the shape takes transformers."""
    is_large = any(target.bytes > _SMALL_FILES for target in targets.values() if isinstance(target, UsersArtifact))
    if (is_large or reference.settings.max_memory) and base_environment().versions.get("transformers"):
        return await reference.shape()
    return None
