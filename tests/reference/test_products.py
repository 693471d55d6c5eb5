"""What makes a large reference quicker must not change what it computes."""

import json

import pytest

from harness.core.shape import Shape
from tests.helpers import artifact_of, verdicts
from tests.models import LLAMA, MIXTURE
from tests.planted.checkpoints import edited_checkpoint

WIDE = {"hidden_size": 512, "intermediate_size": 512, "moe_intermediate_size": 256}
SHORT = {"prompts": ["▁5 ▁6 ▁7 ▁8", "▁9 ▁10"], "max_new_tokens": 4, "long_cap": 128}

COMPARE = """
import json, os, sys, torch, transformers
from harness.reference.experts import expert_weights
from harness.reference.products import skip_padding, use_fast_products

config, experts, variable, wanted = json.loads(sys.argv[1])
os.environ |= variable
torch.set_grad_enabled(False)
torch.manual_seed(0)
config = transformers.AutoConfig.for_model(**config)
model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts).eval()
ids, mask = torch.randint(512, (3, 9)), torch.tensor([[1] * 9, [1] * 4 + [0] * 5, [0] * 6 + [1] * 3])
expected = model(input_ids=ids, attention_mask=mask).logits
use_fast_products(model, list(expert_weights(model)))
skip_padding(model)
with torch.profiler.profile() as profile:
    logits = model(input_ids=ids, attention_mask=mask).logits
torch.testing.assert_close(logits[mask == 1], expected[mask == 1], atol=1e-5, rtol=0)
assert not logits[mask == 0].any()
calls = sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())
assert wanted[0] <= calls <= wanted[1], calls
"""


@pytest.mark.parametrize(
    ("model", "experts", "variable", "calls"),
    [
        (LLAMA, "eager", {}, (15, 15)),
        (MIXTURE, "eager", {}, (9, 17)),  # the output layer, and both matrices of two to four experts in each layer
        (MIXTURE, "grouped_mm", {}, (9, 17)),
        (LLAMA, "eager", {"DNNL_DEFAULT_FPMATH_MODE": "BF16"}, (0, 0)),
    ],
    ids=["dense", "experts in turn", "grouped experts", "where oneDNN would round"],
)
def test_fast_products_give_the_same_logits_and_skip_padding(script, model, experts, variable, calls):
    script(COMPARE, json.dumps([model | WIDE, experts, variable, calls]))


STREAMED = """
import json, sys, torch, transformers
from harness.protocol import Load
from harness.reference import products, rounding
from harness.reference.experts import expert_weights
from harness.reference.model import load_streamed
from harness.reference.weights import ModelWeights
from harness.support import blocks
from harness.weights.types import TensorType
from dataclasses import replace
import numpy as np

path, config = sys.argv[1], transformers.AutoConfig.for_model(**json.loads(sys.argv[2]))
torch.set_grad_enabled(False)
torch.manual_seed(0)
transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(path)
plain = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, experts_implementation="eager")
options = {"experts_implementation": None}
load = Load(path=path, task="decoder", dtype="float32", device="cpu", threads=1, options=options)
fast = load_streamed(load, config, "cpu").eval().requires_grad_(False)
products.use_fast_products(fast, list(expert_weights(fast)))
blocks.threads, products._EXPERTS_BLOCK, kind = 2, 1, TensorType()
kind.round_inputs = lambda rows: rows / np.abs(rows).max()  # which shows any row that is given to another expert
for ids in (torch.randint(512, (3, 9)), torch.tensor([[5]])):  # one token leaves most experts without a row
    logits = []
    for model in (plain, fast):
        stacks = {name: replace(x, type=kind) for name, x in ModelWeights(model).tensors.items() if x.is_stack}
        logits.append(model(ids).logits)
        with rounding.rounding_inputs(model, stacks):
            logits.append(model(ids).logits)
    torch.testing.assert_close(logits[2:], logits[:2], atol=1e-4, rtol=0)
    assert (logits[1] - logits[0]).abs().max() > 0.01
assert fast.config._experts_implementation == "grouped_mm"
"""


def test_streamed_experts_in_threads_compute_and_round_as_plain_ones_do(script, tmp_path):
    script(STREAMED, str(tmp_path / "model"), json.dumps(MIXTURE | WIDE))


def test_a_large_reference_is_loaded_lazily_and_judges_alike(run, pool, settings, tmp_path, monkeypatch):
    def in_float16(factor):
        def change(tensors):
            tensors["model.layers.1.self_attn.o_proj.weight"] *= factor
            tensors |= {name: x.astype("float16") for name, x in tensors.items()}

        return {
            "backend": "transformers",
            "path": str(edited_checkpoint(model, tmp_path / str(factor), weights=change)),
        }

    monkeypatch.setattr(Shape, "is_large", True)
    seeded, _ = pool.wait(artifact_of({"architecture": MIXTURE}, {"backend": "transformers"}, pool, settings))
    model = edited_checkpoint(seeded, tmp_path / "model")
    report = run({"model": str(model)}, {"sound": in_float16(1), "scaled": in_float16(1.1)}, inputs=SHORT)
    assert verdicts(report) == {"sound-float32-1": "pass", "scaled-float32-1": "drift"}
    assert report.cells[0].hides_below < 1e-3 and "o_proj.weight is scaled by 1.1" in report.cells[1].reason
