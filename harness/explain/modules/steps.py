"""The steps that look for the first module that differs."""

from harness.core.roundings import Rounding
from harness.core.step import Context, step
from harness.explain.observations import StageError
from harness.golden.golden import GoldenFiles
from harness.instances.backend.instance import Loading


@step
def compare_inner_values(
    context: Context, loading: Loading, files: GoldenFiles, entry: str, weights: Rounding | None, noise: Rounding | None
) -> list[StageError]:
    """Each module's own error, in an engine that shows its inner values."""
    from harness.explain.modules.by_values import errors_by_stage

    return errors_by_stage(context, loading, files.load(), entry, weights, noise)


@step
def silence_modules(
    context: Context,
    loading: Loading,
    files: GoldenFiles,
    entry: str,
    weights: Rounding | None,
    silencer: str,
    multiple: float,
) -> list[StageError]:
    """The output's error with more and more modules switched on, until it is past its limit."""
    from harness.explain.modules.by_silencing import errors_by_stage

    return errors_by_stage(context, loading, files.load(), entry, weights, silencer, multiple)
