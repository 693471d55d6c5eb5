"""`harness plan`."""

import json
from dataclasses import replace
from pathlib import Path

from harness import registry
from harness.case.case import Case, find_case, names_a_model
from harness.case.hub_names import is_on_hub
from harness.case.options import CheckOptions, Settings
from harness.case.schema import Variant
from harness.cluster.placement import Cluster
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.core.cell import Cell
from harness.core.parallel import Layout, Parallel
from harness.core.shape import Obstacle, Shape, obstacle_text
from harness.engine import EngineOptions
from harness.report.terminal import Row, say, show_table
from harness.runner.check import case_for_check, case_with
from harness.runner.driver import driver_of
from harness.runner.estimate import estimate
from harness.runner.fitting import memory_shortfall, too_large, too_little_disk
from harness.runner.plan import Planned
from harness.runner.prepare import may_fall_back, targets_of
from harness.runner.selection import cells_of, check_selection
from harness.sources.hub import find_on_hub
from harness.sources.reference import Reference
from harness.support.dtypes import dtype_name, precision_name
from harness.support.errors import HarnessError
from harness.support.spelling import duration, in_ranges, size

_EVERY_DEGREE = 4  # up to here, each has a row
_POWERS_OF_TWO = [2**x for x in range(12)]


def plan(asked: CheckOptions, settings: Settings, world: World | None) -> None:
    with Pool(world=world, max_memory=settings.max_memory) as pool:
        case = _without_hub_files(_case(asked, pool, settings))
        check_selection([case], settings)
        reference = Reference(case, pool, settings, miniature=settings.miniature)
        shape, resources = pool.wait(reference.shape()), list(pool.cluster.resources)
        if reference.seeded:
            pool.wait(reference.locate())
    ranks = settings.ranks or len(resources)
    cluster = Cluster(resources if world else resources * ranks, settings.max_memory)
    # Planning for GPUs is done on machines that have none.
    device = "cuda" if settings.device == "cuda" or (settings.device == "auto" and cluster.gpus) else "cpu"
    drivers = {name: driver_of(variant) for name, variant in case.variants.items()}
    targets = targets_of(drivers)
    cells = [
        drivers[cell.variant].plan(cell, shape, cluster, device, may_rehearse=settings.device != "cuda")
        for cell in cells_of(case, settings, ranks)
    ]

    say(f"{reference.label}: {_sizes(shape)}", "bold")
    recording = size(shape.reference_bytes(cluster.least_memory))
    how = "streamed" if shape.streams(cluster.least_memory) else "kept in memory"
    say(f"Checkpoint: {size(shape.checkpoint_bytes)}. Recording: {recording}, {how}.")
    for variant in dict.fromkeys(planned.cell.variant for planned in cells):
        say(f"\n{variant} ({case.variants[variant].backend}, {device})", "bold")
        own = [planned for planned in cells if planned.cell.variant == variant]
        header = ("precision", "ranks", "parallel", "host, a rank", "host, all", "GPU, a rank", "disk", "here")
        possible = [planned for planned in own if not planned.never]
        shown = [x for x in possible if x.cell.ranks <= _EVERY_DEGREE or x.cell.ranks in (ranks, *_POWERS_OF_TWO)]
        show_table(header, [_row(planned, targets[variant].type_name) for planned in shown])
        if between := {planned.cell.ranks for planned in possible if planned not in shown}:
            say(f"  The table leaves out {in_ranges(between)} ranks. --ranks N shows N.")
        for kind in Parallel:
            if never := sorted({x.cell.ranks for x in own if x.never and x.cell.parallel is kind}):
                _show_obstacles(shape, case.variants[variant], kind, never)
        if refused := next((x.cell for x in own if x.never and x.cell.ranks == ranks), None):
            _show_other_kinds(shape, case.variants[variant], refused, device)
    total = estimate(case, shape, cells, targets, cluster)
    lacking = 0 if case.local or reference.is_here else shape.checkpoint_bytes
    say(f"\nMemory: {size(total.memory)}, beside mapped files.")
    say(
        f"Disk: {size(total.disk + lacking)}" + (f", of which the reference takes {size(lacking)}." if lacking else ".")
    )
    say(f"Time: about {duration(total.seconds)} for a first run on this machine's CPU.")
    why = too_large(cells, shape, targets, cluster) or memory_shortfall(shape.reference_bytes(0), cluster)
    if why := why or too_little_disk(cells, shape, targets, reference, fetches=not case.local):
        ending = (
            "`harness run` would check the miniature" if may_fall_back(targets, settings) else "it would be refused"
        )
        say(f"\nOn this machine {ending}. {why}")


def _case(asked: CheckOptions, pool: Pool, settings: Settings) -> Case:
    name = asked.reference
    if asked.converted and is_on_hub(str(asked.converted), Path.cwd()):
        engine = find_on_hub(str(asked.converted), asked.command_for).engine
        variant = {"backend": engine.name, "dtypes": engine.usual.dtypes, "path": str(asked.converted)}
        return case_with(asked, {engine.usual.name or engine.name: variant})
    if asked.target or asked.engine or (settings.parallel and names_a_model(name)):
        return case_for_check(asked, pool, settings)
    if not names_a_model(name):
        if asked != CheckOptions(reference=name):
            raise HarnessError("A case file has its own inputs and revision. Set them there, or name a model.")
        return find_case(name)
    variants = {
        engine.usual.name or backend: {"backend": backend, "dtypes": engine.usual.dtypes, "tensor_parallel": True}
        for backend, engine in registry.engines().items()
        if not engine.installation.lacks(EngineOptions())
        if engine.backend or not engine.converter  # an engine that only serves another one's files needs the same
    }
    return replace(case_with(asked, variants), name=name)


def _without_hub_files(case: Case) -> Case:
    """Nothing is downloaded, so such a variant is planned as a conversion."""
    variants = dict(case.variants)
    for name, variant in case.variants.items():
        if variant.path and is_on_hub(variant.path, case.folder):
            say(f"{variant.path} is on the hub, and was not fetched. It is planned as if it were converted here.")
            variants[name] = variant.model_copy(update={"path": None})
    return replace(case, variants=variants)


def _sizes(shape: Shape) -> str:
    unit, name = (1e9, "billion") if shape.parameters >= 1e9 else (1e6, "million")
    experts = f", {shape.experts} experts" if shape.experts else ""
    heads = f"{shape.heads} heads, {shape.kv_heads} key/value heads"
    return f"{shape.model_type}, {shape.parameters / unit:.1f} {name} parameters, {heads}, width {shape.width}{experts}"


def _row(planned: Planned, type_name: str) -> Row:
    cell, need = planned.cell, planned.needs
    sizes = (need.host, need.host * cell.ranks, need.device, need.disk)
    here = "rehearsed on the CPU" if planned.rehearsed else "runs"
    here += f", on its first {cell.layers} layers" if cell.layers else ""
    here += "".join(f", with {key} = {json.dumps(value)}" for key, value in planned.load.items())
    return (
        precision_name(type_name, cell.precision),
        str(cell.ranks),
        str(cell.parallel or ""),
        *(size(x) if x else "" for x in sizes),
        planned.skip or here,
    )


def _show_obstacles(shape: Shape, variant: Variant, kind: Parallel, degrees: list[int]) -> None:
    def obstacle(degree: int) -> Obstacle:
        return variant.engine.sharding.obstacle(shape, variant, Layout(degree, kind))

    for cause in filter(None, dict.fromkeys(map(obstacle, degrees))):
        own = [degree for degree in degrees if obstacle(degree) == cause]
        say(f"  {kind.capitalize()} parallel cannot work: {obstacle_text(cause, *own)}.")
    working = [x for x in range(1, max(shape.heads, shape.experts, degrees[-1]) + 1) if not obstacle(x)]
    nearest = [x for x in working if x < degrees[-1]] + [x for x in working if x > degrees[-1]][:1]
    advice = variant.engine.sharding.advice(shape, variant) if kind is Parallel.TENSOR else ""
    say(f"  Degrees that work: {in_ranges(nearest)}. {advice}".rstrip())


def _show_other_kinds(shape: Shape, variant: Variant, refused: Cell, device: str) -> None:
    """The layouts that can use as many ranks as a cell that cannot run."""
    engine, precisions = variant.engine, list(map(variant.engine.precision_of, variant.dtypes))
    for layout in (Layout(refused.ranks, kind) for kind in engine.sharding.kinds):
        if not engine.sharding.obstacle(shape, variant, layout):
            needs = {x: engine.needs(shape, variant, x, layout, device) for x in precisions}
            sizes = ", ".join(f"{size(need.device or need.host)} in {dtype_name(x)}" for x, need in needs.items())
            where = "a GPU" if device == "cuda" else "a rank"
            say(f"  On {layout.ranks} ranks, --parallel {layout.parallel} can work. It takes on {where}: {sizes}.")
