"""Which cells a run has, and on which device it runs them."""

from collections.abc import Iterable, Mapping, Sequence

from harness.case.case import Case
from harness.case.options import Settings
from harness.case.schema import Variant
from harness.cluster.placement import Cluster
from harness.core.cell import Cell, Scope
from harness.core.parallel import ONE_RANK, Layout, Parallel
from harness.runner.driver import driver_of
from harness.support.dtypes import AS_SERVED
from harness.support.errors import HarnessError
from harness.support.spelling import nearest


def cells_of(case: Case, settings: Settings, ranks: int) -> list[Cell]:
    """--dtypes picks among the variants' own; one that no variant lists is tried on all of them."""
    variants = {name: v for name, v in case.variants.items() if name in (settings.variants or case.variants)}
    own = {name: driver_of(variant).dtypes for name, variant in variants.items()}
    listed = {dtype for dtypes in own.values() for dtype in dtypes}
    layouts = _layouts(variants, settings.parallel, ranks)
    return [
        Cell(name, variant.engine.precision_of(dtype), layout, Scope.FILES if case.static else Scope.WHOLE)
        for name, variant in variants.items()
        for dtype in settings.dtypes or own[name]
        if dtype in own[name] or dtype not in listed or own[name] == [AS_SERVED]
        for layout in layouts[name]
    ]


def _layouts(variants: Mapping[str, Variant], asked: Sequence[Parallel], ranks: int) -> dict[str, list[Layout]]:
    """--parallel picks among the variants' own kinds; one that no variant lists is tried on each that can take it."""
    if asked and ranks == 1:
        raise HarnessError("--parallel splits a model over ranks. Add --ranks 2 or more.")
    listed = {kind for variant in variants.values() for kind in variant.kinds}

    def kinds_of(variant: Variant) -> Iterable[Parallel]:
        possible = variant.engine.sharding.kinds if driver_of(variant).takes_a_device else ()
        return (x for x in asked or variant.kinds if x in variant.kinds or (x not in listed and x in possible))

    return {
        name: [ONE_RANK, *(Layout(degree, kind) for kind in kinds_of(variant) for degree in range(2, ranks + 1))]
        for name, variant in variants.items()
    }


def check_selection(cases: list[Case], settings: Settings) -> None:
    known = sorted({name for case in cases for name in case.variants})
    for name in settings.variants:
        if name not in known:
            raise HarnessError(f"No case here has a variant {name!r}. {nearest(name, known)}")


def choose_device(
    settings: Settings, cluster: Cluster, cells: Iterable[tuple[Case, Cell]] = (), *, only_records: bool = False
) -> str:
    """The device for a run with these cells. Unless it is told to, it takes no GPU that a running model may hold."""
    if settings.device == "cuda" and not cluster.gpus:
        raise HarnessError(
            "--device cuda finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    if settings.device != "auto" or not cluster.gpus:
        return "cuda" if settings.device == "cuda" else "cpu"
    drivers = [driver_of(case.variants[cell.variant]) for case, cell in cells]
    if not (running := [driver for driver in drivers if not driver.takes_a_device]):
        return "cuda"
    if only_records or len(running) == len(drivers):
        return "cpu"  # only the reference would run here, and it gives the same golden on a CPU
    for driver in (driver for driver in running if driver.may_hold_a_gpu_of(cluster)):
        raise HarnessError(
            f"The model at {driver.address} may be using this machine's GPUs, which the other variants would take. "
            "Allow that with --device cuda (--harness-device under pytest), or give --device cpu."
        )
    return "cuda"
