"""A folder that the converter has smoothed with --activation_scales, checked with no word of that."""

import pytest

from tests.helpers import artifact_of, probes
from tests.planted.checkpoints import edited_checkpoint, with_adapter

OPT = {"model_type": "opt", "vocab_size": 512, "hidden_size": 64, "word_embed_proj_dim": 64, "ffn_dim": 128}
OPT |= {"num_hidden_layers": 2, "num_attention_heads": 4}
WRITE_SCALES = """
import sys, torch
torch.manual_seed(0)
layers = [f"model.decoder.layers.{n}.{name}" for n in range(2) for name in ("self_attn.q_proj", "fc1")]
torch.save({name: 3 * torch.randn(64).exp() for name in layers}, sys.argv[1])
"""

pytestmark = pytest.mark.slow


@pytest.fixture
def smoothed(pool, settings, script, tmp_path):
    """Gives a checkpoint, and its smoothed folder."""
    script(WRITE_SCALES, scales := tmp_path / "scales.pt")

    def convert(reference, stored="int8"):
        variant = {"backend": "ctranslate2", "convert": {"activation_scales": str(scales), "quantization": stored}}
        return pool.wait(artifact_of(reference, variant, pool, settings))

    return convert


@pytest.fixture
def checked(run):
    def check(model, folder, dtypes="float32", **options):
        variant = {"backend": "ctranslate2", "path": str(folder), "dtypes": dtypes}
        return run({"model": str(model)}, {"x": variant}, inputs={"prompts": ["▁5 ▁6 ▁7", "▁9 ▁10"]}, **options).cells

    return check


@pytest.mark.parametrize("stored", ["int8", "float32", "float16"])
def test_it_passes_and_a_base_for_its_fine_tune_does_not(smoothed, checked, tmp_path, stored):
    model, folder = smoothed({"architecture": OPT}, stored)
    cells = checked(model, folder, ["float32", "int8"] if stored == "int8" else "float32")
    assert [(x.verdict, probes(x)["weights"]) for x in cells] == [("pass", "pass")] * len(cells), cells[-1].reason
    assert cells[0].hides_below < 1e-3
    tuned = edited_checkpoint(model, tmp_path / "tuned", weights=with_adapter(0.03, ("q_proj.weight", "fc1.weight")))
    (base,) = checked(tuned, folder)
    assert (base.failed, "another checkpoint" in base.reason) == (True, True), base.reason


@pytest.mark.parametrize("static", [False, True])
def test_scales_that_do_not_cancel(smoothed, checked, static):
    """As in OPT-350M, the norm comes after the layer, so its scales reach the residual stream."""
    (cell,) = checked(*smoothed({"architecture": OPT | {"do_layer_norm_before": False}}), static=static)
    assert (cell.failed, "do not cancel" in cell.reason) == (True, True), cell.reason
