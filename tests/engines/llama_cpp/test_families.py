"""Mixtures, hybrids, latent attention and multimodal checkpoints on a real llama.cpp. benchmarks.families has more."""

import numpy as np
import pytest

from tests.families import FAMILIES, YARN
from tests.helpers import artifact_of, probes, unexamined
from tests.planted import new_parts
from tests.planted.artifacts import edited_gguf, swap_experts
from tests.planted.checkpoints import edited_checkpoint, with_a_real_tokenizer, with_mxfp4_experts

pytestmark = pytest.mark.needs("llama.cpp")
INPUTS = {"prompts": ["one two three", "four five", "six seven one two", "one two four"], "max_new_tokens": 16}
slow = pytest.mark.slow


def gguf(kind):
    return {"backend": "llama.cpp", "convert": {"quantization": kind}}


@pytest.fixture
def made(pool, settings):
    return lambda reference, kind: pool.wait(artifact_of(reference, gguf(kind), pool, settings))


@pytest.fixture
def checked(run):
    def check(reference, sound, *others, dtype="int8", **load):
        variants = {str(n): {"backend": "llama.cpp", "path": str(path)} for n, path in enumerate([sound, *others])}
        variants["0"] |= {"dtypes": ["float32", dtype], "load": load}
        exact, rounded, *rest = run(reference, variants, inputs=INPUTS).cells
        assert [(cell.verdict, cell.reason) for cell in (exact, rounded) if cell.verdict != "pass"] == []
        assert exact.hides_below < 1e-3
        return exact, *rest

    return check


@pytest.mark.parametrize(
    ("family", "kind", "named"),
    [
        ("qwen3_moe", "Q4_0", "experts.down_proj is scaled by 1.05 in expert 2"),
        pytest.param("qwen3_moe", "F16", "expert 2", marks=slow),
        pytest.param("mixtral", "Q4_K_S", "in expert 5", marks=slow),
        ("qwen3_5_text", "F32", "linear_attn.A_log"),
        pytest.param("granitemoehybrid", "F32", "mamba.D is scaled by 1.05", marks=slow),
        pytest.param("falcon_h1", "Q4_K_M", "mamba.in_proj.weight is scaled", marks=slow),
        pytest.param("deepseek_v2", "Q8_0", "kv_b_proj.weight is scaled by 1.05", marks=slow),
        pytest.param("mistral3", "Q8_0", "q_proj.weight is scaled by 1.05", marks=slow),
        pytest.param("qwen2_5_vl", "Q8_0", "off by", marks=slow),
        pytest.param("qwen3_vl", "Q8_0", "off by", marks=slow),
    ],
)
def test_a_family_passes_whole_and_fails_in_its_new_part(made, checked, pool, settings, tmp_path, family, kind, named):
    checkpoint, sound = made(reference := {"architecture": FAMILIES[family]}, kind)
    faulty = pool.wait(new_parts.with_a_fault(family, checkpoint, sound, gguf(kind), tmp_path, pool, settings))
    passed, failed = checked(reference, sound, faulty, dtype="int8" if kind[0] == "Q" else "float16")
    assert passed.verdict == "pass"
    assert ("vision tower" in str(passed.out_of_scope)) == ("vision_config" in FAMILIES[family])
    assert (failed.verdict, named in failed.reason) == ("drift", True), failed.reason
    assert ("chunked" in probes(passed)) == (family in ("qwen3_5_text", "granitemoehybrid", "falcon_h1"))


def test_routes_are_followed_however_a_hybrids_batch_is_cut(made, checked, tmp_path):
    _, sound = made(reference := {"architecture": FAMILIES["granitemoehybrid"]}, "Q8_0")
    fewer = edited_gguf(sound / "model.gguf", tmp_path / "fewer.gguf", metadata={"granitehybrid.expert_used_count": 1})
    swapped = edited_gguf(
        sound / "model.gguf", tmp_path / "swapped.gguf", tensors=swap_experts(layer=1, first=2, second=6)
    )
    passed, fewer, swapped = checked(reference, sound, fewer, swapped, batch_size=16)
    assert (probes(passed)["routes"], probes(fewer)["routes"]) == ("pass", "drift")
    assert "layers.1.block_sparse_moe.experts.gate_up_proj has other values in experts 2 and 6" in swapped.reason


def test_gpt_oss_with_its_experts_in_mxfp4(made, checked, tmp_path):
    seeded, _ = made({"architecture": FAMILIES["gpt_oss"] | {"vocab_size": 49152}}, "F16")
    packed = with_mxfp4_experts(with_a_real_tokenizer(seeded, tmp_path / "chat"), tmp_path / "packed")
    _, sound = made(reference := {"model": str(packed)}, "Q8_0")

    def zero_the_sinks(tensors):
        tensors["blk.0.attn_sinks.weight"][:] = tensors["blk.1.attn_sinks.weight"][:] = 0

    sinks = edited_gguf(sound / "model.gguf", tmp_path / "sinks.gguf", tensors=zero_the_sinks)
    window = edited_gguf(
        sound / "model.gguf", tmp_path / "window.gguf", metadata={"gpt-oss.attention.sliding_window": 25}
    )
    passed, sinks, window = checked(reference, sound, sinks, window)
    assert ("MXFP4" in passed.stored, unexamined(passed)) == (True, {})
    assert (sinks.verdict, "self_attn.sinks" in sinks.reason) == ("drift", True), sinks.reason
    assert (window.verdict, "sliding_window is 25" in window.reason) == ("drift", True)


@slow
def test_llama_cpp_rounds_yarns_range_where_the_published_gpt_oss_does_not(run):
    model = FAMILIES["gpt_oss"] | {"rope_scaling": YARN | {"truncate": False}}
    (cell,) = run(model, {"x": gguf("F32")}, inputs=INPUTS).cells
    assert (probes(cell)["batched"], cell.reason.startswith("YaRN's correction range is rounded")) == ("drift", True)


def test_gemmas_norms_may_have_been_shifted_in_float16(made, run, tmp_path):
    def halve(tensors):
        tensors.update({name: tensor.astype(np.float16) for name, tensor in tensors.items()})

    def nudge(tensors):
        tensors["blk.1.ffn_norm.weight"][7] *= 1.004

    seeded, _ = made({"architecture": FAMILIES["gemma"]}, "F16")
    _, sound = made(reference := {"model": str(edited_checkpoint(seeded, tmp_path / "half", weights=halve))}, "F16")
    wrong = edited_gguf(sound / "model.gguf", tmp_path / "wrong.gguf", tensors=nudge)
    variants = {x.name: {"backend": "llama.cpp", "path": str(x)} for x in (sound, wrong)}
    passed, failed = run(reference, variants, inputs=INPUTS).cells
    # llama.cpp cannot cut text with a seeded vocabulary.
    assert {verdict for name, verdict in probes(passed).items() if name != "tokenizer"} == {"pass", "skip"}
    assert (probes(passed)["weights"], passed.hides_below < 1e-3) == ("pass", True)
    assert "layers.1.post_attention_layernorm.weight has one wrong value, number 7" in failed.reason


def test_numbers_that_the_converter_keeps_as_settings_are_not_missing_tensors(run):
    (cell,) = run(FAMILIES["apertus"], {"x": gguf("Q8_0") | {"dtypes": "int8"}}, static=True).cells
    assert cell.verdict == "inconclusive" and "the reference's model.layers.0.mlp.act_fn.alpha_p" in unexamined(cell)
