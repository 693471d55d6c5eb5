"""`harness plan`."""

from dataclasses import replace
from pathlib import Path

from harness import registry
from harness.case.case import Case, build_case, find_case, names_a_model
from harness.cluster.placement import Cluster
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.engine import EngineOptions
from harness.report.terminal import Row, say, show_table
from harness.runner.options import Settings
from harness.runner.plan import Planned, cells_of, check_selection, plan_cell
from harness.runner.prepare import too_large
from harness.runner.reference import Reference
from harness.runner.targets import target_of
from harness.support.spelling import size
from harness.wire.shape import Shape


def plan(name: str, settings: Settings, world: World | None) -> None:
    case = _case_or_model(name)
    check_selection([case], settings)
    with Pool(world=world) as pool:
        reference = Reference(case, pool, settings, miniature=settings.miniature)
        shape, resources = pool.wait(reference.shape()), list(pool.cluster.resources)
    ranks = settings.ranks or len(resources)
    cluster = Cluster(resources if world else resources * ranks)
    # Planning for GPUs is done on machines that have none.
    device = "cuda" if settings.device == "cuda" or (settings.device == "auto" and cluster.gpus) else "cpu"
    targets = {name: target_of(variant) for name, variant in case.variants.items()}
    cells = [
        plan_cell(cell, targets[cell.variant], shape, cluster, device, may_rehearse=settings.device != "cuda")
        for cell in cells_of(case, settings, ranks)
    ]

    say(f"{reference.label}: {_sizes(shape)}", "bold")
    say(f"Checkpoint: {size(shape.checkpoint_bytes)}. Recording: {size(shape.recording_bytes)}, or offloaded.")
    for variant in dict.fromkeys(planned.cell.variant for planned in cells):
        say(f"\n{variant} ({case.variants[variant].backend}, {device})", "bold")
        own = [planned for planned in cells if planned.cell.variant == variant]
        header = ("dtype", "ranks", "host, a rank", "host, all", "GPU, a rank", "disk", "here")
        show_table(header, [_row(planned) for planned in own if not planned.never])
        if never := sorted({planned.cell.ranks for planned in own if planned.never}):
            _show_obstacles(shape, case, variant, never)
    if not settings.miniature and (why := too_large(cells, shape, downloads=not case.local)):
        say(f"\nOn this machine `harness run` would check the miniature. {why}")


def _case_or_model(name: str) -> Case:
    if not names_a_model(name):
        return find_case(name)
    variants = {
        engine.usual.name or backend: {"backend": backend, "dtypes": engine.usual.dtypes, "tensor_parallel": True}
        for backend, engine in registry.engines().items()
        if not engine.installation.lacks(EngineOptions())
    }
    values = {"reference": {"model": name}, "variants": variants}
    case = build_case(values, name=name, folder=Path.cwd(), source="plan", command=("plan", name))
    return replace(case, has_file=False)


def _sizes(shape: Shape) -> str:
    unit, name = (1e9, "billion") if shape.parameters >= 1e9 else (1e6, "million")
    experts = f", {shape.experts} experts" if shape.experts else ""
    heads = f"{shape.heads} heads, {shape.kv_heads} key/value heads"
    return f"{shape.model_type}, {shape.parameters / unit:.1f} {name} parameters, {heads}, width {shape.width}{experts}"


def _row(planned: Planned) -> Row:
    cell, need = planned.cell, planned.needs
    sizes = (need.host, need.host * cell.ranks, need.device, need.disk)
    here = planned.skip or ("rehearsed on the CPU" if planned.rehearsed else "runs")
    return (cell.dtype, str(cell.ranks), *(size(x) if x else "" for x in sizes), here)


def _show_obstacles(shape: Shape, case: Case, name: str, degrees: list[int]) -> None:
    variant, sharding = case.variants[name], case.variants[name].engine.sharding
    by_cause: dict[str, list[str]] = {}
    for degree in degrees:
        cause, over, _ = sharding.obstacle(shape, variant, degree).partition(" over ")
        by_cause.setdefault(cause + over, []).append(str(degree))
    for cause, counts in by_cause.items():
        say(f"  {cause}{', '.join(counts)} ranks." if cause.endswith(" over ") else f"  {cause}.")
    working = [1] + [x for x in range(2, max(shape.heads, degrees[-1]) + 1) if not sharding.obstacle(shape, variant, x)]
    nearest = [x for x in working if x < degrees[-1]] + [x for x in working if x > degrees[-1]][:1]
    advice = sharding.advice(shape, variant)
    say(f"  Degrees that work: {', '.join(map(str, nearest))}. {advice}".rstrip())
