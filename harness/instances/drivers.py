"""The one place that tells which kind of instance a variant has."""

from harness.case.schema import Variant
from harness.instances.backend.driver import BackendDriver
from harness.instances.server.driver import LaunchedServerDriver, RunningServerDriver
from harness.runner.driver import Driver


def driver_of(variant: Variant) -> Driver:
    if variant.url:
        return RunningServerDriver(variant)
    return LaunchedServerDriver(variant) if variant.engine.launcher else BackendDriver(variant)
