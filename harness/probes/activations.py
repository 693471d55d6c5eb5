"""The probe of a graph that rounds its activations by stored scales."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from harness.support.spelling import some_of
from harness.trace.noise import position_errors, rms
from harness.trace.trace import ProbeRun

HARM = 2  # of the error of rounding only what matrix products take and give, which no int8 graph can avoid


def static_activations(backend: Any, forced: Callable[[], ProbeRun]) -> ProbeRun:
    """Runs the graph with nothing rounded, and then with each kind of operator's activations by themselves."""
    with backend.watching_ranges() as wrong_ranges:
        exact = forced().sketches

    def error(operators: Collection[str]) -> float:
        with backend.rounding_only(operators):
            moved = [position_errors(x.values - exact[name].values) for name, x in forced().sketches.items()]
        return float(np.nan_to_num(rms(np.concatenate(moved)), nan=np.inf))

    products, *others = backend.rounded_operators()
    whole, least = (error([products, *others]), error([products])) if others else (0, 0)
    if whole > (1 if wrong_ranges else HARM) * least:
        alone = sorted(((error([operator]), operator) for operator in others), reverse=True)
        harmful = [f"{operator} ({moved:.2g})" for moved, operator in alone if moved > min(least, whole / HARM)]
        return ProbeRun(
            wrong=f"rounding the activations of {some_of(harmful or others, most=5)} does the harm. The output moves "
            f"by {whole:.2g}, and by {least:.2g} with only the matrix products' rounded. Quantize only those"
            + "".join(f". Also, {fault}" for fault in wrong_ranges[:1])
        )
    return ProbeRun(wrong=some_of(wrong_ranges, "; ")) if wrong_ranges else forced()
