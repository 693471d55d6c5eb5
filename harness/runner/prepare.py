"""Everything that can be wrong with a case, found before any of its cells runs."""

import contextlib
import hashlib
from dataclasses import dataclass, field
from functools import cached_property

from harness.case.case import Case
from harness.cluster.pool import Pool
from harness.runner.environments import base_environment, with_torch
from harness.runner.goldens import GoldenFile
from harness.runner.options import Settings
from harness.runner.plan import CellKey, Planned, choose_device, disk_shortfall, plan_cell
from harness.runner.reference import Reference, Unavailable
from harness.runner.targets import Target, target_of
from harness.support.errors import HarnessError
from harness.trace.golden import Golden
from harness.wire.shape import Shape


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

    @cached_property
    def golden_digest(self) -> str:
        return hashlib.sha256(self.golden_file.path.read_bytes()).hexdigest()[:16]

    def planned(self, cell: CellKey) -> Planned:
        return next((planned for planned in self.plan if planned.cell == cell), Planned(cell))

    async def recorded(self) -> Golden:
        """The golden, recorded once for all the cells that wait for it."""
        self.golden = self.golden or await self.reference.once("record", lambda: self.golden_file.record(self.device))
        return self.golden


class _NotHere(Exception):
    """The full-size model does not fit, or cannot be had."""


async def prepare(case: Case, cells: list[CellKey], pool: Pool, settings: Settings) -> Prepared:
    targets = {cell.variant: target_of(case.variants[cell.variant]) for cell in cells}
    for name, target in targets.items():
        variant = target.variant
        if not variant.python and (lacking := variant.engine.installation.lacks(variant)):
            raise HarnessError(lacking)
        target.check(case.name, name)
    try:
        return await _prepare(Reference(case, pool, settings, miniature=settings.miniature), targets, cells, settings)
    except _NotHere as reason:
        prepared = await _prepare(Reference(case, pool, settings, miniature=True), targets, cells, settings)
        prepared.notes.append(f"{case.name} cannot run at full size here, so its miniature runs. {reason}")
        prepared.fell_back = True
        return prepared


def too_large(plan: list[Planned], shape: Shape, *, downloads: bool) -> str:
    """Why the full-size model cannot run: a variant with no cell that fits, or too little disk."""
    for name in dict.fromkeys(planned.cell.variant for planned in plan):
        own = [planned for planned in plan if planned.cell.variant == name]
        if all(planned.skip for planned in own) and (large := [planned for planned in own if planned.too_large]):
            least = min(large, key=lambda planned: planned.needs.host * planned.cell.ranks + planned.needs.device)
            return f"It has {shape.parameters / 1e9:.1f} billion parameters. For {least.cell.id}, {least.skip}."
    if not downloads:
        return ""
    return disk_shortfall(download=shape.checkpoint_bytes, cached=max(planned.needs.disk for planned in plan))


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
        downloads = not self_sufficient and not case.local and "weights" not in reference.fingerprint
        if shape and not reference.miniature and (why := too_large(plan, shape, downloads=downloads and located)):
            raise _NotHere(why)
        return plan

    if golden_file.is_unrecorded and not settings.frozen:
        pool.preload(base_environment(), with_torch())  # it takes longer than fetching and hashing do
    located = False
    if not (self_sufficient and golden_file.destination.exists()):
        notes += await reference.architecture_notes()
    if case.reference.architecture and not reference.seeded and not self_sufficient:
        planned(await reference.shape())  # before the hub is asked for anything
    try:
        await reference.locate()
        located = True
        sufficient = self_sufficient and golden_file.path.exists()
        plan = planned(None if sufficient else await reference.shape())
        if not reference.seeded and not (all_made and golden_file.path.exists()):
            golden_file.load()  # a stale golden should not cost a download
            await reference.folder()
    except Unavailable as error:
        if all_made and golden_file.path.exists():
            plan = planned(None)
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
        skip = "its folder holds the full-size model, and this is the miniature"
        plan = [Planned(x.cell, skip=skip) if targets[x.cell.variant].is_users else x for x in plan]
    return Prepared(reference, golden_file, golden, targets, plan, device, notes)
