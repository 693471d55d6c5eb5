"""`harness run`."""

from harness import api
from harness.case.case import Case, find_cases
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.options import Settings
from harness.report.terminal import Display, show_report


def run(names: list[str], settings: Settings, world: World | None, *, verbose: bool) -> int:
    cases = find_cases(names)
    with Pool(settings.ranks, world) as pool:
        return run_and_show(cases, pool, settings, named=bool(names), verbose=verbose)


def run_and_show(cases: list[Case], pool: Pool, settings: Settings, *, named: bool, verbose: bool) -> int:
    with Display() as display:
        report = api.run_cases(cases, pool, settings, named=named, display=display)
    show_report(report, verbose=verbose, folder=settings.report_dir)
    return report.exit_status
