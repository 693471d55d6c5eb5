"""The steps of `explain`'s experiments."""

from harness.backends.client import client_for
from harness.core.roundings import Address, AsArtifact, Rounding
from harness.core.step import Context, step
from harness.explain.observations import Shrunk, Tried, Varied
from harness.golden.golden import GoldenFiles
from harness.instances.backend.instance import Loading


@step
def find_smallest_input(
    context: Context,
    loading: Loading,
    files: GoldenFiles,
    rounding: Rounding | None,
    names: list[str],
    mode: str,
    limit: float,
) -> Shrunk | None:
    """Shrinks the entries of these names for as long as the engine's error stays over the limit."""
    from harness.explain.smallest_input import smallest_input

    return smallest_input(context, loading, files.load(), rounding, names, mode, limit)


@step
def vary_options(context: Context, files: GoldenFiles, entries: list[str], rounding: Rounding | None) -> list[Varied]:
    """Runs the reference with one value of its config changed at a time."""
    from harness.explain.varied_options import with_each_option_changed

    return with_each_option_changed(context, files.load(), entries, rounding)


@step
def vary_inputs(
    context: Context, files: GoldenFiles, entries: list[str], batch: list[str], rounding: Rounding | None
) -> list[Tried]:
    """Runs the reference with its inputs changed in one way at a time."""
    from harness.explain.varied_inputs import with_each_input_changed

    return with_each_input_changed(context, files.load(), entries, batch, rounding)


@step
def vary_row_order(context: Context, files: GoldenFiles, entries: list[str], weights: AsArtifact) -> list[Tried]:
    """Runs the reference on an artifact's rows, in each order in which an engine may take them."""
    from harness.explain.row_orders import with_each_order

    return with_each_order(context, files.load(), entries, weights)


@step
def describe_tensors(context: Context, files: GoldenFiles, artifact: Address, names: list[str]) -> dict[str, str]:
    """In what way each of these tensors of the reference's is wrong. It leaves out those that nothing stands for."""
    from harness.explain.weight_patterns import pattern_of
    from harness.reference.model import load_reference
    from harness.reference.rounded import paired
    from harness.reference.weights import ModelWeights

    model = load_reference(context, files.load().facts).model
    pairs, wanted = paired(artifact, model), ModelWeights(model).untied_parameters()
    candidates = {name: pairs.candidates(name) for name in names if name in wanted}
    return {name: pattern_of(wanted[name], stored) for name, stored in candidates.items() if stored}


@step
def watch_activations(context: Context, files: GoldenFiles) -> list[tuple[str, float]]:
    """The reference's largest activation in each module, in the order in which they run."""
    from harness.reference.activations import watching_activations
    from harness.reference.model import load_reference

    reference = load_reference(context, (golden := files.load()).facts)
    with watching_activations(reference.model) as largest:
        for _ in client_for(reference, golden).by_group(golden.entries):
            context.progress("explaining")
    return list(largest.items())
