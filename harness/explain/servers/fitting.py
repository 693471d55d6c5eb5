"""How near a server's log-probabilities are to those of the reference with a fault planted."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from harness.checks.serving.numbers import against_golden
from harness.golden.golden import Golden
from harness.golden.noise import rms
from harness.golden.sketch import Floats, Sketch
from harness.instances.server.answers import Positions


def with_sketches(golden: Golden, sketches: Mapping[str, Floats]) -> Golden:
    entries = [
        replace(x, sketch=Sketch(sketches[x.name], x.sketch.top)) if x.name in sketches else x for x in golden.entries
    ]
    return replace(golden, entries=entries)


def error_against(positions: Positions, golden: Golden) -> float:
    """In nats RMS."""
    errors = [listing.error for listing in against_golden(positions, golden)]
    return float(np.nan_to_num(rms(np.array(errors or [0.0])), nan=np.inf))
