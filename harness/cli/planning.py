"""`harness plan`."""

from dataclasses import replace
from pathlib import Path

from harness.case.case import Case, build_case, find_case, names_a_model
from harness.report.terminal import Row, say, show_table
from harness.runner import needs
from harness.runner.cluster import Cluster
from harness.runner.links import World
from harness.runner.plan import Planned, cells_of, check_selection, plan_cell
from harness.runner.pool import Pool
from harness.runner.prepare import too_large
from harness.runner.reference import Reference
from harness.runner.settings import Settings
from harness.runner.shape import Shape, obstacle, way_round
from harness.runner.task import size


def plan(name: str, settings: Settings, world: World | None) -> None:
    case = _case_or_model(name)
    check_selection([case], settings)
    with Pool(world=world) as pool:
        reference = Reference(case, pool, settings, miniature=settings.miniature)
        shape, seats = pool.wait(reference.shape()), list(pool.cluster.seats)
    ranks = settings.ranks or len(seats)
    cluster = Cluster(seats if world else seats * ranks)
    # Planning for GPUs is done on machines that have none.
    device = "cuda" if settings.device == "cuda" or (settings.device == "auto" and cluster.gpus) else "cpu"
    cells = [
        plan_cell(cell, case.variants[cell.variant], shape, cluster, device, may_rehearse=settings.device != "cuda")
        for cell in cells_of(case, settings, ranks)
    ]

    say(f"{reference.label}: {_sizes(shape)}", "bold")
    say(f"Checkpoint: {size(shape.checkpoint_bytes)}. Recording: {size(needs.recording(shape))}, or offloaded.")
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
        "ct2": {"backend": "ctranslate2", "dtypes": ["float32", "float16", "int8"], "tensor_parallel": True},
        "sharded": {"backend": "transformers", "dtypes": ["float32", "bfloat16"], "tensor_parallel": True},
    }
    values = {"reference": {"model": name}, "variants": variants}
    case = build_case(values, name=name, folder=Path.cwd(), source="plan", command=("plan", name))
    return replace(case, has_file=False)


def _sizes(shape: Shape) -> str:
    count = (
        f"{shape.parameters / 1e9:.1f} billion" if shape.parameters >= 1e9 else f"{shape.parameters / 1e6:.1f} million"
    )
    experts = f", {shape.experts} experts" if shape.experts else ""
    return (
        f"{shape.model_type}, {count} parameters, {shape.heads} heads, {shape.kv_heads} key/value heads, "
        f"width {shape.width}{experts}"
    )


def _row(planned: Planned) -> Row:
    cell, need = planned.cell, planned.needs
    sizes = (need.host, need.host * cell.ranks, need.device, need.disk)
    here = planned.skip or ("rehearsed on the CPU" if planned.rehearsed else "runs")
    return (cell.dtype, str(cell.ranks), *(size(x) if x else "" for x in sizes), here)


def _show_obstacles(shape: Shape, case: Case, name: str, degrees: list[int]) -> None:
    variant = case.variants[name]
    by_cause: dict[str, list[str]] = {}
    for degree in degrees:
        cause, over, _ = obstacle(shape, variant, degree).partition(" over ")
        by_cause.setdefault(cause + over, []).append(str(degree))
    for cause, counts in by_cause.items():
        say(f"  {cause}{', '.join(counts)} ranks." if cause.endswith(" over ") else f"  {cause}.")
    say(f"  {way_round(shape, variant, degrees[-1])}")
