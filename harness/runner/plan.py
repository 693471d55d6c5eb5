"""Which cells cannot run here and why, and what the others need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from harness.cluster.placement import Cluster
from harness.core.cell import Cell, Scope
from harness.core.finding import SkipCause
from harness.core.shape import Needs, Shape, obstacle_text
from harness.engine import Engine
from harness.sources.targets import Target
from harness.support.spelling import counted, size


@dataclass(frozen=True)
class Planned:
    cell: Cell
    needs: Needs = Needs()  # noqa: RUF009
    skip: str = ""  # why it cannot run
    skip_cause: SkipCause = SkipCause.MACHINE
    too_large: bool = False
    rehearsed: bool = False  # on the CPU, for lack of GPUs
    load: Mapping[str, Any] = field(default_factory=dict)  # options that it needs to fit

    @property
    def never(self) -> bool:
        """Whether no machine could run it."""
        return bool(self.skip) and self.skip_cause is SkipCause.NOT_APPLICABLE


def plan_cell(
    cell: Cell, target: Target, shape: Shape | None, cluster: Cluster, device: str, *, may_rehearse: bool = True
) -> Planned:
    """Refuses only what is known not to work."""
    engine = target.variant.engine
    if shape and shape.task not in engine.tasks and not target.is_users:  # the user's artifact is a usage error
        served = f"{engine.title} is checked only on these kinds of model: {', '.join(engine.tasks)}"
        return Planned(cell, skip=served, skip_cause=SkipCause.ENGINE)
    if shape and (never := engine.sharding.obstacle(shape, target.variant, cell.layout)):
        return Planned(cell, skip=obstacle_text(never, cell.ranks), skip_cause=SkipCause.NOT_APPLICABLE)
    gpus = cluster.gpus_of_one_launcher if device == "cuda" else 0
    rehearsal = engine.sharding.rehearsal if cell.ranks > max(gpus, 1) else None
    device = "cpu" if rehearsal and may_rehearse else device
    planned = Planned(cell, needs_of(cell, target, shape, device) if shape else Needs())
    if rehearsal and not may_rehearse:
        return replace(planned, skip=_too_few_gpus(cell, engine, gpus, cluster))
    if rehearsal and (why := rehearsal.obstacle(cell.precision, cell.ranks)):
        return replace(planned, skip=why)
    if device == "cuda" and sum(len(host.ranks) for host in cluster.hosts if host.gpus) < cell.ranks:
        return replace(planned, skip=f"it needs {counted(cell.ranks, 'rank')} with a GPU, and the job has fewer")
    planned = _fitted(planned, target, shape, cluster, device) if shape else planned
    return planned if planned.skip else replace(planned, rehearsed=rehearsal is not None)


def _fitted(whole: Planned, target: Target, shape: Shape, cluster: Cluster, device: str) -> Planned:
    """The cell as it is, or else in a way that takes less memory."""
    cell, variant, ways = whole.cell, target.variant, [whole]
    if load := variant.engine.low_memory_options(variant):
        smaller = variant.model_copy(update={"load": variant.load | load})
        needs = variant.engine.needs(shape, smaller, cell.precision, cell.layout, device)
        ways.append(replace(whole, needs=replace(needs, disk=whole.needs.disk), load=load))
    if (
        variant.engine.cutter
        and cell.scope is Scope.WHOLE
        and cell.precision == "float32"
        and shape.task != "speech"
        and shape.first_layers < shape.layers
    ):
        cut = shape.cut_down(shape.first_layers)
        disk = whole.needs.disk + target.size(shape) * cut.parameters // shape.parameters
        first_layers = replace(cell, scope=Scope.FIRST_LAYERS, layers=cut.layers)
        ways.append(replace(whole, cell=first_layers, needs=replace(needs_of(cell, target, cut, device), disk=disk)))
    for way in ways:
        if not (shortfall := _shortfall(way, target.needs(shape).host, cluster)):
            return way
    return replace(ways[-1], skip=shortfall, too_large=True)


def needs_of(cell: Cell, target: Target, shape: Shape, device: str) -> Needs:
    needs = target.variant.engine.needs(shape, target.variant, cell.precision, cell.layout, device)
    return replace(needs, disk=target.needs(shape).disk or needs.disk)


def disk_of(plan: Sequence[Planned]) -> int:
    """A variant's cells share their files."""
    variants = {planned.cell.variant for planned in plan}
    return sum(max(x.needs.disk for x in plan if x.cell.variant == name) for name in variants)


def _too_few_gpus(cell: Cell, engine: Engine, gpus: int, cluster: Cluster) -> str:
    why = f"{engine.title}'s tensor parallel needs {cell.ranks} GPUs, and there are {gpus}"
    if any(host.partitioned for host in cluster.hosts):
        why += " that every rank of a host can see: give srun --gpus-per-node, not --gpus-per-task"
    return why


def _shortfall(planned: Planned, converting: int, cluster: Cluster) -> str:
    ranks, need = planned.cell.ranks, planned.needs
    available = size(sum(host.memory for host in cluster.hosts))
    if not cluster.holds(1, converting):
        return f"converting needs {size(converting)} of host memory, and {available} are free"
    if not cluster.holds(ranks, need.host):
        return f"it needs {size(need.host * ranks)} of host memory, and {available} are free"
    if need.device:
        on_one = need.device * -(-ranks // min(ranks, cluster.ranks_with_own_gpu))
        # A GPU whose memory is unknown shows 0, and is tried.
        if 0 < (largest := max(gpu.memory for gpu in cluster.gpus)) < on_one:
            return f"it needs {size(on_one)} on a GPU, and {size(largest)} are free"
    return ""
