"""The step that plants a server's fault in the reference."""

from collections.abc import Sequence

from harness.core.roundings import Rounding
from harness.core.step import Context, step
from harness.explain.observations import ServerFault, Tried
from harness.golden.golden import GoldenFiles
from harness.instances.server.answers import Positions


@step
def plant_in_the_reference(
    context: Context,
    files: GoldenFiles,
    positions: Positions,
    weights: Rounding | None,
    fault: ServerFault,
    caches: Sequence[str],
) -> Tried | None:
    """The fault of this kind with which the reference comes nearest to a server's log-probabilities."""
    from harness.explain.servers.planted import Planting

    return Planting(context, files.load(), positions, weights).best(fault, caches)
