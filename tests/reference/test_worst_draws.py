"""The kernels' noise on an input at which rounding throws the model far, by chance."""

import pytest

DRAW = """
import sys, types, numpy as np, torch
from harness.golden.sketch import COLUMNS
from harness.reference.rounded import _with_the_worst_draws

first, later, expected = map(float, sys.argv[1:])
random = np.random.default_rng(0)
entries = [types.SimpleNamespace(group="random", kind="logits", n=n) for n in range(4)]

def draw(entry, peak):
    errors = 0.1 * random.choice([-1.0, 1.0], (16, COLUMNS))
    errors[3] *= peak if entry.n == 1 else 1
    return errors

client = types.SimpleNamespace(
    backend=types.SimpleNamespace(model=torch.nn.Identity()),
    differences=lambda asked: ([draw(entry, later) for entry in asked], []),
)
largest = _with_the_worst_draws(client, entries, [draw(entry, first) for entry in entries])
assert np.allclose([np.abs(each).max() for each in largest], [0.1, expected, 0.1, 0.1]), largest
"""


@pytest.mark.parametrize(
    ("first", "later", "expected"), [(20, 50, 5), (3, 50, 5), (3, 4, 0.3)], ids=["unsure", "lucky at first", "steady"]
)
def test_only_an_unsure_input_gets_the_largest_of_several_runs(script, first, later, expected):
    script(DRAW, first, later, expected)
