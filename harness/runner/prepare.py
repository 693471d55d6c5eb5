"""Everything that can be wrong with a case, found before any of its cells runs."""

import contextlib
import hashlib
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from harness import registry
from harness.case.case import Case, is_on_hub, serving_a_file_of
from harness.cluster.pool import Pool
from harness.runner.environments import base_environment, with_torch
from harness.runner.fitting import memory_shortfall, too_large, too_little_disk
from harness.runner.goldens import GoldenFile
from harness.runner.hub import find_on_hub
from harness.runner.options import Settings
from harness.runner.plan import CellKey, Planned, choose_device, plan_cell
from harness.runner.reference import Reference, Unavailable
from harness.runner.targets import Target, UsersArtifact, target_of
from harness.server.connection import KEY_VARIABLE, Connection, ServerFault
from harness.server.dialect import connect
from harness.support.errors import HarnessError
from harness.trace.golden import Golden
from harness.wire.shape import LARGE, Shape

_SMALL_FILES = LARGE // 4  # bytes, at two bits a parameter


@dataclass
class Prepared:
    reference: Reference
    golden_file: GoldenFile
    golden: Golden | None  # none until it is recorded
    targets: dict[str, Target]  # by variant
    plan: list[Planned]
    device: str
    notes: list[str] = field(default_factory=list)
    fell_back: bool = False  # to the miniature, unasked
    shape: Shape | None = None  # none where a golden and small files are all that the run takes

    @cached_property
    def golden_digest(self) -> str:
        return hashlib.sha256(self.golden_file.path.read_bytes()).hexdigest()[:16]

    def planned(self, cell: CellKey) -> Planned:
        return next((planned for planned in self.plan if planned.cell == cell), Planned(cell))

    async def recorded(self) -> Golden:
        """The golden, recorded once for all the cells that wait for it."""
        key = f"record {self.golden_file.destination}"
        self.golden = self.golden or await self.reference.once(key, lambda: self.golden_file.record(self.device))
        return self.golden

    def with_case(self, **changes: Any) -> "Prepared":
        return self.with_reference(self.reference.for_case(replace(self.reference.case, has_file=False, **changes)))

    def with_reference(self, reference: Reference) -> "Prepared":
        """The same run for another form of its case, whose golden lies in the cache."""
        golden_file = GoldenFile(reference, reference.pool, replace(reference.settings, frozen=False, goldens=None))
        return replace(self, reference=reference, golden_file=golden_file, golden=golden_file.load())


class _NotHere(Exception):
    """The full-size model cannot be had."""


class _DoesNotFit(_NotHere):
    pass


async def prepare(case: Case, cells: list[CellKey], pool: Pool, settings: Settings) -> Prepared:
    case = _with_hub_files(case, {cell.variant for cell in cells})
    targets = {cell.variant: target_of(case.variants[cell.variant]) for cell in cells}
    for name, target in targets.items():
        if target.variant.engine.installation.is_an_extra and (lacking := _lacking(target)):
            raise HarnessError(lacking)
        target.check(case.name, name)
        if url := target.variant.url:
            _check_server(url, target.variant.served_model, settings.timeout)
    try:
        return await _prepare(Reference(case, pool, settings, miniature=settings.miniature), targets, cells, settings)
    except _NotHere as reason:
        if isinstance(reason, _DoesNotFit) and not may_fall_back(targets, settings):
            raise HarnessError(f"{case.name} cannot run here. {reason}") from reason
        prepared = await _prepare(Reference(case, pool, settings, miniature=True), targets, cells, settings)
        prepared.notes.append(f"{case.name} cannot run at full size here, so its miniature runs. {reason}")
        prepared.fell_back = True
        return prepared


def _with_hub_files(case: Case, names: set[str]) -> Case:
    variants = dict(case.variants)
    for name, variant in ((x, variants[x]) for x in sorted(names)):
        if variant.path and is_on_hub(variant.path, case.folder):
            model = find_on_hub(variant.path, lambda file: f'path = "{file}"')
            variant = serving_a_file_of(model.engine, variant) if variant.url else variant
            variants[name] = variant.model_copy(update={"path": str(model.fetch(variant))})
    return replace(case, variants=variants)


def _lacking(target: Target) -> str:
    return "" if target.variant.python else target.variant.engine.installation.lacks(target.variant)


def _check_server(url: str, model: str | None, timeout: float) -> None:
    """A server that cannot be asked at all is a wrong call. One that fails later gets a verdict."""
    try:
        connect(Connection(url, timeout, os.environ.get(KEY_VARIABLE, "")), model, registry.DIALECTS)
    except ServerFault as fault:
        raise HarnessError(f"The server at {url} {fault.reason.rstrip('.')}.") from None


def may_fall_back(targets: dict[str, Target], settings: Settings) -> bool:
    """A miniature says nothing of the user's own files, and is no answer to a limit that was given for the model."""
    return not (settings.miniature or settings.max_memory or all(target.is_users for target in targets.values()))


async def _prepare(
    reference: Reference, targets: dict[str, Target], cells: list[CellKey], settings: Settings
) -> Prepared:
    case, pool, notes = reference.case, reference.pool, []
    all_made = all(target.is_users for target in targets.values())
    device, golden_file = choose_device(settings, pool.cluster), GoldenFile(reference, pool, settings)
    # A golden and a converted folder are enough: no weights, no config, and no transformers.
    self_sufficient = all_made and all(cell.ranks == 1 for cell in cells)

    def planned(shape: Shape | None) -> list[Planned]:
        plan = [
            plan_cell(cell, targets[cell.variant], shape, pool.cluster, device, may_rehearse=settings.device != "cuda")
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

    if golden_file.is_unrecorded and not settings.frozen:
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
            notes.append(f"{case.name}: the reference's weights are not here, so the golden was taken on trust.")
    if reference.miniature:
        skip = "it has the full-size model, and this is the miniature"
        plan = [Planned(x.cell, skip=skip) if targets[x.cell.variant].is_users else x for x in plan]
    return Prepared(reference, golden_file, golden, targets, plan, device, notes, shape=shape)


async def _shape_if_large(reference: Reference, targets: dict[str, Target]) -> Shape | None:
    """Small files fit anywhere, and finding the shape takes transformers."""
    is_large = any(target.bytes > _SMALL_FILES for target in targets.values() if isinstance(target, UsersArtifact))
    if (is_large or reference.settings.max_memory) and base_environment().versions.get("transformers"):
        return await reference.shape()
    return None
