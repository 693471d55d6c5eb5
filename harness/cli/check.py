"""`harness check`."""

from harness.cli.run import run_and_show
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.runner.check import case_for_check
from harness.runner.options import CheckOptions, Settings


def check(asked: CheckOptions, settings: Settings, world: World | None, *, verbose: bool) -> int:
    with Pool(settings.ranks, world) as pool:
        return run_and_show([case_for_check(asked, pool, settings)], pool, settings, named=True, verbose=verbose)
