"""`harness record`."""

import contextlib

from harness.case.case import Case, find_cases
from harness.case.options import Settings
from harness.cli.record_artifacts import record_artifacts
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.compare.movement import what_moved
from harness.golden.golden import load_golden
from harness.golden.store import Damaged
from harness.report.terminal import Display, say_lines
from harness.runner.driver import offered_in
from harness.runner.fitting import memory_shortfall, too_little_disk
from harness.runner.run import selected_cells
from harness.runner.selection import choose_device
from harness.sources.goldens import GoldenFile
from harness.sources.reference import Reference
from harness.support.errors import HarnessError


def record(names: list[str], settings: Settings, world: World | None) -> None:
    cases = find_cases(names)
    with Pool(world=world, max_memory=settings.max_memory) as pool:
        device = choose_device(settings, pool.cluster, selected_cells(cases, pool, settings), only_records=True)
        for case in cases:
            with Display() as display:
                pool.on_change = display.running
                lines = pool.wait(_record(case, pool, settings, device))
                lines += [] if settings.miniature else record_artifacts(case, pool, settings, device)
            say_lines([lines[0], *(f"  {line}" for line in lines[1:])])


async def _record(case: Case, pool: Pool, settings: Settings, device: str) -> list[str]:
    reference = Reference(case, pool, settings, miniature=settings.miniature)
    file, old = GoldenFile(reference, settings), None
    await reference.locate()
    shape = await reference.shape()
    why = memory_shortfall(shape.reference_bytes(0), pool.cluster)
    if why := why or too_little_disk([], shape, {}, reference, fetches=True):
        raise HarnessError(f"{case.name} cannot be recorded here. {why}")
    with contextlib.suppress(Damaged):
        old = load_golden(file.path)
    new = await file.record(device, offered_in(case))
    head = f"{reference.label}: {new.positions} positions in {file.destination}"
    return [head, *(what_moved(old, new) if old else ["There was no golden to compare it with."])]
