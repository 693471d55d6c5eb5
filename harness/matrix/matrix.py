"""Runs cases × versions × dtypes × ranks, against the same goldens."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from harness import registry
from harness.case.options import Settings
from harness.case.schema import Variant
from harness.core.finding import Verdict
from harness.engine import CONVERTER, REFERENCE_LIBRARIES, RUNTIME
from harness.install.index import CannotInstall, Index
from harness.install.layers import Pin
from harness.matrix.jobs import MatrixJob
from harness.matrix.versions import Axes, environment_with, package_of, releases_of, role_of
from harness.report.changes import what_changed
from harness.report.model import CellResult, Report, load_report, save_report
from harness.report.superseding import SUPERSEDED
from harness.runner.prepare import Prepared
from harness.runner.run import Run, all_of, prepare_all, selected_cells
from harness.runner.selection import check_selection
from harness.sources.environments import Libraries
from harness.support.errors import HarnessError

Combination = dict[str, Pin]

_FOR_CONVERTING = (*REFERENCE_LIBRARIES, "accelerate", "huggingface-hub", "safetensors", "sentencepiece")


def run_matrix(jobs: list[MatrixJob], run: Run, index: Index, *, against: Path | None, chosen: bool) -> Report:
    """`chosen`: the jobs were named, so one that needs a GPU may not be left out."""
    folder = run.settings.report_dir
    # The command has set this folder's last report aside.
    if against and against.resolve() in (folder.resolve(), folder.resolve() / "report.json"):
        against = _last_report(folder)
    previous = load_report(against) if against else None
    for job in jobs:
        check_selection(job.cases, job.settings)
    work, everything = [], [cell for job in jobs for cell in selected_cells(job.cases, run.pool, job.settings)]
    for job in jobs:
        if job.settings.device == "cuda" and not run.pool.cluster.gpus and not chosen:
            run.note(f"The job {job.name} was not run: it needs a GPU.")
        else:
            work.append(
                (job, prepare_all(job.cases, run.pool, job.settings, everything), combinations(job.axes, index))
            )
    previous = previous or _take_over(run, folder)
    started: list[list[asyncio.Task[CellResult]]] = []
    unexercised = []
    with run.guarded():
        for job, cases, combined in work:
            started.append([x for prepared in cases for x in start(run, prepared, combined, index, job.settings)])
        for note in _known_faults([each for _, _, combined in work for each in combined]):
            run.note(note)
        run.save()
        results = run.pool.wait(all_of(map(all_of, started)))
        unexercised = [x for (job, _, _), cells in zip(work, results, strict=True) for x in _unexercised(job, cells)]
    if previous:
        run.report.changes = what_changed(previous, run.report)
    ranks = max((job.settings.ranks or 1 for job, _, _ in work), default=1)
    return run.finish(ranks=ranks, incomplete=unexercised)


def _unexercised(job: MatrixJob, cells: list[CellResult]) -> Iterator[str]:
    """A job says nothing of a package that none of its cells used."""
    where = f" in the job {job.name}" if job.name else ""
    if not any(cell.ran for cell in cells):
        yield f"no cell ran{where}."
        return
    for axis in job.axes:
        if not any(cell.ran and axis in cell.asked and _exercised(cell, package_of(axis)) for cell in cells):
            yield f"no cell that ran{where} used the versions of {axis}."


def _exercised(cell: CellResult, package: str) -> bool:
    converted = any(role_of(name) == CONVERTER for name in cell.versions) and package in _FOR_CONVERTING
    probed = any(probe.subject == "tokenizer" and probe.verdict is not Verdict.SKIP for probe in cell.probes)
    tokenized = probed and package in ("transformers", "tokenizers")
    return cell.failed or package in cell.versions or converted or tokenized


def combinations(axes: Axes, index: Index) -> list[Combination]:
    def pins(axis: str) -> Iterator[Pin]:
        package = package_of(axis)
        for wanted in axes[axis]:
            if isinstance(wanted, Pin):
                yield wanted
            elif newest := releases_of(package, index)[: wanted.count]:
                yield from (Pin(package, version) for version in reversed(newest))
            else:
                raise HarnessError(f"The package index has no release of {package}. Check the name.")

    return [dict(zip(axes, each, strict=True)) for each in itertools.product(*(dict.fromkeys(pins(x)) for x in axes))]


def start(
    run: Run, prepared: Prepared, combined: list[Combination], index: Index, settings: Settings
) -> list[asyncio.Task[CellResult]]:
    """A variant runs once for each combination of the versions that it uses."""
    tasks: list[asyncio.Task[CellResult]] = []
    for name, variant in prepared.reference.case.variants.items():
        plan = [planned for planned in prepared.plan if planned.cell.variant == name]
        package = variant.engine.installation.package
        is_varied = any(package_of(x) in (package, *_FOR_CONVERTING) and role_of(x) != RUNTIME for x in combined[0])
        if plan and variant.path and variant.engine.converter and is_varied:
            run.note(
                f"{prepared.reference.label}: the variant {name} has a `path`, so no converter ran for it. Its results "
                "say nothing of converting with these versions. For that, add a variant without a `path`."
            )
        for pins in dict.fromkeys(tuple(used_by(variant, each).items()) for each in combined if plan):
            libraries = _libraries(variant, dict(pins), index, cuda=prepared.device == "cuda")
            tasks += run.start(prepared, libraries, plan=plan, settings=settings).values()
    return tasks


def _known_faults(combined: list[Combination]) -> Iterator[str]:
    running = dict.fromkeys(pin for each in combined for axis, pin in each.items() if role_of(axis) != CONVERTER)
    for pin in running:
        yield from registry.installation_of(pin.package).known_faults(pin.version)


def used_by(variant: Variant, combination: Combination) -> Combination:
    installation = variant.engine.installation
    # A user's backend may use any package. The reference's are used by all engines, if only to tokenize.
    of_engines = {engine.installation.package for engine in registry.engines().values() if installation.package}
    others = of_engines - {installation.package, *REFERENCE_LIBRARIES}

    def is_used(axis: str) -> bool:
        if package_of(axis) in others or (role_of(axis) == CONVERTER and not variant.converts):
            return False
        return axis != "torch" or axis in installation.packages or variant.converts

    return {} if variant.python or variant.build else {axis: pin for axis, pin in combination.items() if is_used(axis)}


def _libraries(variant: Variant, pins: Combination, index: Index, *, cuda: bool) -> Libraries:
    asked, installation = {axis: pin.label for axis, pin in pins.items()}, variant.engine.installation
    # The reference's libraries convert and tokenize for any variant. They run it only if its engine imports them.
    unused = set(REFERENCE_LIBRARIES) - set(installation.packages)
    tokenizing = [pin for axis, pin in pins.items() if axis in REFERENCE_LIBRARIES]
    converting = [pin for axis, pin in pins.items() if role_of(axis) != RUNTIME] if variant.converts else tokenizing
    running = [pin for axis, pin in pins.items() if role_of(axis) != CONVERTER and axis not in unused]
    options = tuple(x for axis, pin in pins.items() for x in ("--vary", f"{axis}={pin.wheel or pin.version}"))
    try:
        converter = environment_with(converting, index)
        runtime = environment_with(running, index, cuda_for=installation if cuda and not variant.python else None)
    except CannotInstall as error:
        return Libraries(asked=asked, options=options, uninstallable=str(error))
    return Libraries(asked=asked, options=options, converter=converter, runtime=runtime, index=index)


def _take_over(run: Run, folder: Path) -> Report | None:
    """Goes on from an interrupted matrix in the report's folder, and returns the last one that finished."""
    with contextlib.suppress(HarnessError):
        last = load_report(_last_report(folder))
        if not last.finished:
            run.resumable = {cell.identity: cell for cell in last.cells if cell.ran and cell.identity}
        elif any(cell.asked for cell in last.cells):
            save_report(last, folder / "previous")
    return load_report(folder / "previous") if (folder / "previous/report.json").exists() else None


def _last_report(folder: Path) -> Path:
    return folder if load_report(folder).cells else folder / SUPERSEDED
