"""`harness plan`."""

import json
from dataclasses import replace
from pathlib import Path

from harness import registry
from harness.case.case import Case, find_case, names_a_model
from harness.case.hub_names import is_on_hub
from harness.case.options import CheckOptions, Settings
from harness.cluster.placement import Cluster
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.core.shape import Shape, Undivided, obstacle_text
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
from harness.support.dtypes import precision_name
from harness.support.errors import HarnessError
from harness.support.spelling import duration, size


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
        header = ("precision", "ranks", "host, a rank", "host, all", "GPU, a rank", "disk", "here")
        show_table(header, [_row(planned, targets[variant].type_name) for planned in own if not planned.never])
        if never := sorted({planned.cell.ranks for planned in own if planned.never}):
            _show_obstacles(shape, case, variant, never)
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
    if asked.target or asked.engine:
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
        *(size(x) if x else "" for x in sizes),
        planned.skip or here,
    )


def _show_obstacles(shape: Shape, case: Case, name: str, degrees: list[int]) -> None:
    variant, sharding = case.variants[name], case.variants[name].engine.sharding
    by_cause: dict[Undivided | str, list[int]] = {}
    for degree in degrees:
        if obstacle := sharding.obstacle(shape, variant, degree):
            by_cause.setdefault(obstacle, []).append(degree)
    for obstacle, own in by_cause.items():
        say(f"  {obstacle_text(obstacle, *own)}.")
    working = [1] + [x for x in range(2, max(shape.heads, degrees[-1]) + 1) if not sharding.obstacle(shape, variant, x)]
    nearest = [x for x in working if x < degrees[-1]] + [x for x in working if x > degrees[-1]][:1]
    advice = sharding.advice(shape, variant)
    say(f"  Degrees that work: {', '.join(map(str, nearest))}. {advice}".rstrip())
