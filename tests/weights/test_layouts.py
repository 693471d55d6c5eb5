"""Layouts that no table lists are learned from the values, and damage is not taken for one."""

import numpy as np
import pytest

from harness.weights.by_value import PairedSource
from harness.weights.judge import judge_weights
from harness.weights.source import Tensor, WeightSource
from harness.weights.types import BUILT_IN, FLOAT32

LAYERS = 4
# The reference's shape, and what a converter makes of it.
LAYOUTS = {
    "rows in another order": ((64, 48), lambda x: [x.reshape(4, 2, 8, 48).swapaxes(1, 2).reshape(64, 48)]),
    "columns in another order": ((64, 48), lambda x: [x.reshape(64, 3, 4, 4).swapaxes(1, 2).reshape(64, 48)]),
    "split by alternate rows": ((64, 48), lambda x: [x[::2], x[1::2]]),
    "heads, one half transposed": (
        (64, 48),
        lambda x: [x.reshape(4, 16, 48)[:, :8].swapaxes(1, 2), x.reshape(4, 16, 48)[:, 8:]],
    ),
    "experts transposed and split": ((6, 40, 64), lambda x: [x.swapaxes(1, 2)[:, ::2], x.swapaxes(1, 2)[:, 1::2]]),
    "a decay, reordered and reshaped": ((16,), lambda x: [-np.exp(x).reshape(4, 4).T.reshape(16, 1)]),
}


def tensor(name, values, kind=FLOAT32):
    rows = np.ascontiguousarray(values).reshape(len(values), -1) if values.ndim > 1 else values
    return Tensor(name=name, shape=rows.shape, axes=values.shape, type=kind, read=rows.__getitem__)


def paired(layout, damage=lambda layer, values: values):
    (shape, convert), random, source = LAYOUTS[layout], np.random.default_rng(0), WeightSource()
    originals = {f"layers.{n}.w": random.standard_normal(shape, np.float32) for n in range(LAYERS)}
    originals["layers.0.w"][3] = originals["layers.0.w"][5]  # trained tensors have rows that are alike, or dead
    originals["layers.1.w"][2] = 0
    kind = BUILT_IN["float16"] if len(shape) > 1 else FLOAT32
    stored = {
        f"blk.{layer}.part{number}": kind.rounded(part)
        for layer, values in enumerate(originals.values())
        for number, part in enumerate(convert(damage(layer, values.copy())))
    }
    source.tensors = {name: tensor(name, values, kind) for name, values in stored.items()}
    return PairedSource({name: tensor(name, x) for name, x in originals.items()}, source, None), originals


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_learned_judged_and_read_back(layout):
    source, originals = paired(layout)
    compared = list(source.comparisons())
    assert (judge_weights(compared).verdict, [x for x in compared if x.unpaired]) == ("pass", [])
    for name, values in originals.items():
        rows = np.array([3, 0, len(values) - 1])
        assert source.tensors[name].read(rows).ravel() == pytest.approx(values[rows].ravel(), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fault", ["swap", "scale"])
def test_damage_to_one_layer_is_named_in_any_layout(layout, fault):
    def damage(layer, values):
        if layer == 2:
            values[[1, 4]] = values[[4, 1]] if fault == "swap" else 1.05 * values[[1, 4]]
        return values

    finding = judge_weights(list(paired(layout, damage)[0].comparisons()))
    assert (finding.verdict, [n for n in range(LAYERS) if f"layers.{n}.w" in finding.reason]) == ("drift", [2])


def test_the_same_damage_in_every_layer_is_not_taken_for_an_unknown_layout():
    def zero_a_row(layer, values):
        values[9] = 0
        return values

    finding = judge_weights(list(paired("rows in another order", zero_a_row)[0].comparisons()))
    assert "layers.0.w has one wrong row, number 9" in finding.reason
