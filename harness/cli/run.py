"""`harness run`."""

from harness.case.case import Case, find_cases
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.report.terminal import Display, show_report
from harness.runner.options import Settings
from harness.runner.run import Run


def run(names: list[str], settings: Settings, world: World | None, *, verbose: bool) -> int:
    cases = find_cases(names)
    with Pool(settings.ranks, world) as pool:
        return run_and_show(cases, pool, settings, named=bool(names), verbose=verbose)


def run_and_show(cases: list[Case], pool: Pool, settings: Settings, *, named: bool, verbose: bool) -> int:
    with Display() as display:
        report = Run(pool, settings, display).run_cases(cases, named=named)
    show_report(report, verbose=verbose, folder=settings.report_dir)
    return report.exit_status
