"""A variant's `skip`."""

import pytest

from harness.report.text import scope_line
from harness.support.errors import HarnessError
from tests.models import LLAMA
from tests.planted.catalogue import FAULTS, planted_case


def test_a_feature_that_is_switched_off_is_not_judged_and_is_shown(run, pool, settings, tmp_path):
    fault = next(fault for fault in FAULTS if fault.name == "beam search is greedy")
    case = pool.wait(planted_case(fault, tmp_path, pool, settings))
    name, variant = next(iter(case.variants.items()))
    wrong = run(case)
    case.variants[name] = variant.model_copy(update={"skip": ["beam"]})
    without = run(case)
    assert (wrong.exit_status, without.exit_status) == (1, 0)
    assert "beam search (the variant's `skip` switches that off)" in scope_line(without.cells)


@pytest.mark.parametrize("probe", ["batched", "weights", "tokenizer", "long"])
def test_the_model_itself_cannot_be_switched_off(run, probe):
    with pytest.raises(HarnessError, match="tests the model itself. `skip` takes: .*beam, .*cache"):
        run(LLAMA, {"x": {"backend": "ctranslate2", "skip": probe}})
