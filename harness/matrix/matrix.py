"""Runs cases × versions × dtypes × ranks, against the same goldens."""

import asyncio
import contextlib
import itertools
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.specifiers import SpecifierSet

from harness.api import Run, all_of, prepare_all
from harness.case.schema import Variant
from harness.compare.verdict import Verdict
from harness.errors import HarnessError
from harness.index import CannotInstall
from harness.matrix.environments import Installer
from harness.matrix.jobs import Job
from harness.matrix.versions import CONVERTER, RUNTIME, Axes, Pin, package_of
from harness.report.changes import what_changed
from harness.report.model import CellResult, Report, load_report, save_report
from harness.runner.cells import Libraries
from harness.runner.plan import check_selection
from harness.runner.prepare import Prepared
from harness.runner.settings import Settings
from harness.superseding import SUPERSEDED

Combination = dict[str, Pin]

_CTRANSLATE2 = ("ctranslate2", CONVERTER, RUNTIME)
_CONVERTS_ONLY = ("transformers", "tokenizers", "torch")  # a CTranslate2 cell never imports these
_FOR_CONVERTING = (*_CONVERTS_ONLY, "accelerate", "huggingface-hub", "safetensors", "sentencepiece")


def run_matrix(jobs: list[Job], run: Run, installer: Installer, *, against: Path | None, chosen: bool) -> Report:
    """`chosen`: the jobs were named, so one that needs a GPU may not be left out."""
    folder = run.settings.report_dir
    # The command has set this folder's last report aside.
    if against and against.resolve() in (folder.resolve(), folder.resolve() / "report.json"):
        against = _last_report(folder)
    previous = load_report(against) if against else None
    for job in jobs:
        check_selection(job.cases, job.settings)
    work = []
    for job in jobs:
        if job.settings.device == "cuda" and not run.pool.cluster.gpus and not chosen:
            run.note(f"The job {job.name} was not run: it needs a GPU.")
        else:
            work.append((job, prepare_all(job.cases, run.pool, job.settings), combinations(job.axes, installer)))
    previous = previous or _take_over(run, folder)
    started: list[list[asyncio.Task[CellResult]]] = []
    unexercised = []
    with run.guarded():
        for job, cases, combined in work:
            started.append([x for prepared in cases for x in start(run, prepared, combined, installer, job.settings)])
        for note in gpu_faults([pin for _, _, combined in work for each in combined for pin in _runtimes(each)]):
            run.note(note)
        run.save()
        results = run.pool.wait(all_of(map(all_of, started)))
        unexercised = [x for (job, _, _), cells in zip(work, results, strict=True) for x in _unexercised(job, cells)]
    if previous:
        run.report.changes = what_changed(previous, run.report)
    return run.finish(named=True, incomplete=unexercised)


def _unexercised(job: Job, cells: list[CellResult]) -> Iterator[str]:
    """A job says nothing of a package that none of its cells used."""
    where = f" in the job {job.name}" if job.name else ""
    if not any(cell.ran for cell in cells):
        yield f"no cell ran{where}."
        return
    for axis in job.axes:
        if not any(cell.ran and axis in cell.asked and _exercised(cell, package_of(axis)) for cell in cells):
            yield f"no cell that ran{where} used the versions of {axis}."


def _exercised(cell: CellResult, package: str) -> bool:
    converted = CONVERTER in cell.versions and package in _FOR_CONVERTING
    tokenized = package in ("transformers", "tokenizers") and any(
        probe.probe == "tokenizer" and probe.verdict is not Verdict.SKIP for probe in cell.probes
    )
    return cell.failed or package in cell.versions or converted or tokenized


def combinations(axes: Axes, installer: Installer) -> list[Combination]:
    def pins(axis: str) -> Iterator[Pin]:
        package = package_of(axis)
        for wanted in axes[axis]:
            if isinstance(wanted, Pin):
                yield wanted
            elif newest := list(itertools.islice(installer.index.releases(package), wanted.count)):
                yield from (Pin(package, version) for version in reversed(newest))
            else:
                raise HarnessError(f"The package index has no release of {package}. Check the name.")

    return [dict(zip(axes, each, strict=True)) for each in itertools.product(*(dict.fromkeys(pins(x)) for x in axes))]


def start(
    run: Run, prepared: Prepared, combined: list[Combination], installer: Installer, settings: Settings
) -> list[asyncio.Task[CellResult]]:
    """A variant runs once for each combination of the versions that it uses."""
    tasks: list[asyncio.Task[CellResult]] = []
    for name, variant in prepared.reference.case.variants.items():
        plan = [planned for planned in prepared.plan if planned.cell.variant == name]
        for pins in dict.fromkeys(tuple(used_by(variant, each).items()) for each in combined if plan):
            libraries = _libraries(variant, dict(pins), installer, cuda=prepared.device == "cuda")
            tasks += run.start(prepared, libraries, plan=plan, settings=settings).values()
    return tasks


def gpu_faults(runtimes: list[Pin]) -> Iterator[str]:
    faults = tomllib.loads(Path(__file__).with_name("gpu_faults.toml").read_text())["faults"]
    for version, fault in itertools.product(dict.fromkeys(pin.version for pin in runtimes), faults):
        if version in SpecifierSet(fault["versions"]):
            yield f"ctranslate2 {version} has a known GPU fault: {fault['note']} ({fault['link']})."


def _runtimes(combination: Combination) -> list[Pin]:
    return [pin for axis, pin in combination.items() if axis in ("ctranslate2", RUNTIME)]


def used_by(variant: Variant, combination: Combination) -> Combination:
    unused: tuple[str, ...] = () if variant.converts else (CONVERTER,)
    if variant.backend == "transformers":
        unused = _CTRANSLATE2
    elif variant.backend == "ctranslate2" and variant.path:
        unused = (CONVERTER, "torch")  # transformers still tokenizes
    return {} if variant.python else {axis: pin for axis, pin in combination.items() if axis not in unused}


def _libraries(variant: Variant, pins: Combination, installer: Installer, *, cuda: bool) -> Libraries:
    asked, engine = {axis: pin.label for axis, pin in pins.items()}, variant.backend == "ctranslate2"
    converting = [pin for axis, pin in pins.items() if axis != RUNTIME and (variant.converts or axis in _CONVERTS_ONLY)]
    running = [pin for axis, pin in pins.items() if axis != CONVERTER and not (engine and axis in _CONVERTS_ONLY)]
    options = tuple(x for axis, pin in pins.items() for x in ("--vary", f"{axis}={pin.wheel or pin.version}"))
    try:
        converter = installer.environment(converting)
        runtime = installer.environment(running, cuda=cuda and engine and not variant.python)
    except CannotInstall as error:
        return Libraries(asked=asked, options=options, uninstallable=str(error))
    return Libraries(asked=asked, options=options, converter=converter, runtime=runtime, index=installer.index)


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
