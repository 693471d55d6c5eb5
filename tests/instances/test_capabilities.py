"""A capability is declared, so a slip in one is an error and never a probe that goes missing."""

import pytest

from harness.support.errors import HarnessError
from tests.helpers import probes
from tests.models import LLAMA


def variant(name):
    return {"x": {"backend": f"tests.planted.capabilities:{name}"}}


def test_a_declared_capability_gets_its_probe(run):
    assert probes(run(LLAMA, variant("Declared")).cells[0])["unoptimized"] == "pass"


@pytest.mark.parametrize(
    ("backend", "said"),
    [
        ("Mistyped", "declares UnoptimizedGraph, and lacks unoptimized"),
        ("Undeclared", r"has unoptimized\(\), and does not list .*UnoptimizedGraph"),
    ],
)
def test_one_that_is_mistyped_or_not_declared_is_an_error(run, backend, said):
    with pytest.raises(HarnessError, match=said):
        run(LLAMA, variant(backend))
