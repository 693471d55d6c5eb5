"""`harness matrix`."""

import json
from dataclasses import replace
from pathlib import Path

from harness.case.case import find_cases
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.install.index import Index
from harness.matrix import matrix
from harness.matrix.jobs import MatrixJob, load_jobs
from harness.matrix.versions import parse_vary
from harness.report.terminal import Display, show_report
from harness.runner.run import Run
from harness.support.errors import HarnessError


def jobs_of(
    cases: list[str], vary: list[str], file: Path | None, names: list[str], settings: Settings
) -> list[MatrixJob]:
    if file and not cases and not vary:
        return load_jobs(file, names, settings)
    if file or names or not vary:
        raise HarnessError("Give either --vary PACKAGE=V1,V2 with the cases, or --file with a matrix file.")
    return [MatrixJob("", find_cases(cases), parse_vary(vary), settings)]


def list_jobs(jobs: list[MatrixJob]) -> None:
    print(json.dumps([{"job": job.name, "runner": job.runner} for job in jobs]))


def run_matrix(
    jobs: list[MatrixJob],
    settings: Settings,
    world: World | None,
    wheels: Path | None,
    against: Path | None,
    chosen: bool,
) -> int:
    ranks = max(job.settings.ranks or 0 for job in jobs) or None
    if not world:
        jobs = [replace(job, settings=replace(job.settings, ranks=job.settings.ranks or 1)) for job in jobs]
    with Pool(ranks, world, settings.max_memory) as pool, Display() as display:
        run = Run(pool, settings, display)
        report = matrix.run_matrix(jobs, run, Index(wheels, display.note), against=against, chosen=chosen)
    show_report(report)
    return report.exit_status
