import json

import pytest

from harness.case.case import find_case
from harness.case.options import Settings
from harness.sources.reference import Reference
from tests.helpers import peak_of_recording
from tests.models import LLAMA


def seeded(pool, model):
    from tests.helpers import make_case

    case = make_case("x", {"reference": {"architecture": model}, "variants": {"x": {"backend": "transformers"}}})
    return pool.wait(Reference(case, pool, Settings(), miniature=False).folder())


@pytest.mark.slow
def test_recording_never_holds_two_copies_of_the_weights(pool, tmp_path):
    large = seeded(pool, LLAMA | {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 16})
    peak = peak_of_recording([seeded(pool, LLAMA), large], tmp_path, every_noise=True)
    assert 0.9 < peak / (large / "model.safetensors").stat().st_size < 1.7


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("flan-t5-xxl", {"num_heads": 64, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        ("gpt-oss-120b", {"num_attention_heads": 64, "num_key_value_heads": 8, "num_local_experts": 128}),
    ],
)
def test_a_miniature_is_small_and_keeps_what_matters(pool, name, kept):
    folder = pool.wait(Reference(find_case(name), pool, Settings(), miniature=True).folder())
    config = json.loads((folder / "config.json").read_text())
    assert kept.items() <= config.items()
    assert config.get("sliding_window", 0) < 128
    assert (folder / "model.safetensors").stat().st_size < config.get("num_hidden_layers", 2) * (8 << 20)


def test_a_miniature_comes_from_a_hub_models_config_alone(run, tmp_path):
    (cell,) = run(find_case("flan-t5-small"), miniature=True, goldens=tmp_path, dtypes=("int8",)).cells
    assert (cell.verdict, cell.miniature, cell.title) == (
        "pass",
        True,
        "flan-t5-small (miniature) · ct2 (int8)",
    )
