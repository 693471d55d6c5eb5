"""`harness run` and `harness check`."""

from harness.case.case import Case, find_cases
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.report.terminal import Display, show_report
from harness.runner.check import case_for_check
from harness.runner.options import CheckOptions, Settings
from harness.runner.run import Run


def run(names: list[str], settings: Settings, world: World | None, *, verbose: bool) -> int:
    cases = find_cases(names)
    with Pool(settings.ranks, world, settings.max_memory) as pool:
        return _run_and_show(cases, pool, settings, named=bool(names), verbose=verbose)


def check(asked: CheckOptions, settings: Settings, world: World | None, *, verbose: bool) -> int:
    with Pool(settings.ranks, world, settings.max_memory) as pool:
        return _run_and_show([case_for_check(asked, pool, settings)], pool, settings, named=True, verbose=verbose)


def _run_and_show(cases: list[Case], pool: Pool, settings: Settings, *, named: bool, verbose: bool) -> int:
    with Display() as display:
        report = Run(pool, settings, display).run_cases(cases, named=named)
    show_report(report, verbose=verbose, folder=settings.report_dir)
    return report.exit_status
