"""`harness run` and `harness check`."""

from harness import api
from harness.case.case import Case, find_cases
from harness.report.terminal import Display, show_report
from harness.runner.links import World
from harness.runner.pool import Pool
from harness.runner.settings import Settings


def run(names: list[str], settings: Settings, world: World | None, *, verbose: bool) -> int:
    cases = find_cases(names)
    with Pool(settings.ranks, world) as pool:
        return _run(cases, pool, settings, named=bool(names), verbose=verbose)


def check(asked: api.Check, settings: Settings, world: World | None, *, verbose: bool) -> int:
    with Pool(settings.ranks, world) as pool:
        return _run([asked.case(pool, settings)], pool, settings, named=True, verbose=verbose)


def _run(cases: list[Case], pool: Pool, settings: Settings, *, named: bool, verbose: bool) -> int:
    with Display() as display:
        report = api.run_cases(cases, pool, settings, named=named, display=display)
    show_report(report, verbose=verbose)
    return report.exit_status
