from dataclasses import replace

import pytest

from harness.compare.closeness import compare_closeness
from harness.trace.closeness import Closeness

# As MXFP4 leaves a matrix with outliers.
CLIPPED = Closeness(name="w", rows=768, width=768, dtype="MXFP4", bound=0.22, error=0.135, residual=0.13, slope=0.945)


@pytest.mark.parametrize(("changed_rows", "verdict"), [(0, "pass"), (768, "drift"), (None, "drift")])
def test_a_slope_counts_unless_the_quantizer_makes_the_same_tensor_again(changed_rows, verdict):
    finding = compare_closeness([replace(CLIPPED, changed_rows=changed_rows)]).finding
    assert finding.verdict == verdict
    assert ("w is scaled by 0.945" in finding.reason) == (verdict == "drift")
