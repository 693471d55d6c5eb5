"""`harness run` and `harness check`."""

from harness.case.case import find_cases
from harness.case.options import CheckOptions, Settings
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.explain.explain import run_and_name_causes
from harness.report.terminal import Display, show_report
from harness.runner.check import case_for_check
from harness.runner.run import Run


def run(names: list[str], settings: Settings, world: World | None, *, verbose: bool) -> int:
    cases = find_cases(names)
    with Pool(settings.ranks, world, settings.max_memory) as pool, Display() as display:
        report = Run(pool, settings, display).run_cases(cases)
    show_report(report, verbose=verbose, folder=settings.report_dir)
    return report.exit_status


def check(asked: CheckOptions, settings: Settings, world: World | None, *, verbose: bool) -> int:
    with Pool(settings.ranks, world, settings.max_memory) as pool:
        case = case_for_check(asked, pool, settings)
        with Display() as display:
            report = run_and_name_causes(Run(pool, settings, display), case)
    show_report(report, verbose=verbose, folder=settings.report_dir)
    return report.exit_status
