"""Why a run does not fit this machine, in memory or on disk."""

from collections.abc import Mapping, Sequence

from harness.cluster.placement import Cluster
from harness.core.shape import Shape
from harness.runner.plan import Planned, disk_of
from harness.sources.environments import Libraries
from harness.sources.reference import Reference
from harness.sources.targets import Target
from harness.support.disk import disk_shortfall
from harness.support.dtypes import precision_name
from harness.support.spelling import counted, size


def too_large(plan: Sequence[Planned], shape: Shape, targets: Mapping[str, Target], cluster: Cluster) -> str:
    """Under --max-memory every cell has to fit. Otherwise one of each variant will do, and the others are skipped."""
    start = f"It has {shape.parameters / 1e9:.1f} billion parameters."
    if cluster.max_memory and (large := [x for x in plan if x.too_large and not x.needs.device]):
        workers = [max(x.needs.host * x.cell.ranks, targets[x.cell.variant].needs(shape).host) for x in large]
        return f"{start} {memory_shortfall(max(*workers, shape.reference_bytes(0)), cluster)}".strip()
    for name in dict.fromkeys(planned.cell.variant for planned in plan):
        own = [planned for planned in plan if planned.cell.variant == name]
        if all(planned.skip for planned in own) and (large := [planned for planned in own if planned.too_large]):
            least = min(large, key=lambda planned: planned.needs.host * planned.cell.ranks + planned.needs.device)
            precision = precision_name(targets[name].type_name, least.cell.precision)
            return f"{start} For {name} ({precision}) on {counted(least.cell.ranks, 'rank')}, {least.skip}."
    return ""


def memory_shortfall(worker: int, cluster: Cluster) -> str:
    if worker <= cluster.least_memory:
        return ""
    free = min(each.memory for each in cluster.resources)
    is_limited = cluster.max_memory and cluster.max_memory < free
    room = f"--max-memory is {size(cluster.max_memory or 0)}" if is_limited else f"{size(free)} are free"
    return f"It needs {size(worker + cluster.overhead)} of memory, and {room}."


def too_little_disk(
    plan: Sequence[Planned], shape: Shape, targets: Mapping[str, Target], reference: Reference, *, fetches: bool
) -> str:
    """`fetches`: the run takes the reference's weights."""
    lacking = shape.checkpoint_bytes if fetches and not reference.is_here else 0
    download, seeding = (0, lacking) if reference.seeded else (lacking, 0)
    cells = [planned for planned in plan if not planned.skip]
    if not disk_shortfall(download=download, cached=seeding + disk_of(cells)):
        return ""
    # Only now, since finding a conversion may install its converter.
    cells = [x for x in cells if x.cell.layers or not targets[x.cell.variant].is_made(reference, Libraries())]
    return disk_shortfall(download=download, cached=seeding + disk_of(cells))
