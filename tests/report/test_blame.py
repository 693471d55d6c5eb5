import pytest

from harness.report.blame import first_broken_link
from harness.report.model import CellResult


def cell(text, version="5"):
    variant, dtype, ranks, verdict = text.split()
    return CellResult(
        case="x",
        variant=variant,
        dtype=dtype,
        ranks=ranks,
        verdict=verdict,
        reason="",
        device="cpu",
        miniature=False,
        versions={"transformers": version},
        recorded_with={"transformers": "5"},
        is_reference=variant == "hf",
    )


@pytest.mark.parametrize(
    ("cells", "version", "link"),
    [
        (["ct2 float32 1 drift"], "5", "conversion"),
        (["ct2 float32 1 drift"], "6", "reference or conversion, not separated"),
        (["hf float32 1 pass", "ct2 float32 1 drift"], "6", "conversion"),
        (["hf float32 1 drift", "ct2 float32 1 drift", "ct2 int8 1 drift"], "6", "reference"),
        (["ct2 float32 1 drift", "ct2 int8 1 drift"], "5", "conversion"),
        (["ct2 float32 1 pass", "ct2 int8 1 drift"], "6", "precision"),
        (["ct2 float32 1 skip", "ct2 int8 1 drift"], "5", "conversion or precision, not separated"),
        (["ct2 float32 1 pass", "ct2 int8 1 drift", "ct2 int8 2 drift"], "5", "precision"),
        (["ct2 int8 1 pass", "ct2 int8 2 tp-drift"], "5", "sharding"),
        (["ct2 float32 1 oom", "ct2 float32 2 drift"], "5", "conversion or sharding, not separated"),
        (["hf float32 2 drift"], "5", "conversion or sharding, not separated"),
    ],
)
def test_the_first_broken_link(cells, version, link):
    results = [cell(text, version) for text in cells]
    assert first_broken_link(results[-1], results) == link
