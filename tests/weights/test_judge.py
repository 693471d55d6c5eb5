from dataclasses import replace

import numpy as np
import pytest

from harness.weights.comparison import TensorComparison
from harness.weights.judge import judge_weights
from harness.weights.measures import compare_by_value
from harness.weights.source import Tensor
from harness.weights.types import BUILT_IN
from tests.helpers import tensor_of

# As MXFP4 leaves a matrix with outliers.
CLIPPED = TensorComparison(
    name="w", rows=768, width=768, dtype="MXFP4", bound=0.22, error=0.135, residual=0.13, slope=0.945
)
ROWS = np.random.default_rng(0).normal(0, 0.02, (64, 96)).astype(np.float32)


@pytest.mark.parametrize(("changed_rows", "verdict"), [(0, "pass"), (768, "drift"), (None, "drift")])
def test_a_slope_counts_unless_the_quantizer_makes_the_same_tensor_again(changed_rows, verdict):
    finding = judge_weights([replace(CLIPPED, changed_rows=changed_rows)])
    assert (finding.verdict, finding.link) == (verdict, "weights")
    assert ("w is scaled by 0.945" in finding.reason) == (verdict == "drift")


@pytest.mark.parametrize("kind", BUILT_IN.values(), ids=BUILT_IN)
def test_each_built_in_type_passes_its_own_rounding_and_no_changed_row(kind):
    def judged(rows):
        stored = Tensor(name="w", shape=rows.shape, type=kind, read=kind.rounded(rows).__getitem__)
        return judge_weights([compare_by_value("w", stored, tensor_of(ROWS))])

    nudged = ROWS.copy()
    nudged[5, 9] += 0.002
    assert judged(ROWS).verdict == "pass"
    assert judged(nudged).reason.endswith("w has one wrong row, number 5")


@pytest.mark.parametrize("stretch", [96, 1000, 1 << 21])
def test_a_tensor_is_judged_alike_in_stretches_of_any_size(monkeypatch, stretch):
    monkeypatch.setattr("harness.weights.measures._STRETCH", stretch)
    kind, nudged = BUILT_IN["int8"], ROWS.copy()
    nudged[41, 9] += 0.002
    compared = compare_by_value("w", tensor_of(kind.rounded(nudged), kind), tensor_of(ROWS))
    assert (compared.changed_rows, compared.first_changed_row) == (1, 41)
    assert compared.error == pytest.approx(np.linalg.norm(kind.rounded(nudged) - ROWS) / np.linalg.norm(ROWS), 1e-5)
