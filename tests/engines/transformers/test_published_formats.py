"""Checkpoints as people publish them, from llm-compressor, auto-round, ModelOpt and MLX."""

import shutil

import pytest

from harness.weights.schemes import scheme_of
from tests.conftest import ASSETS
from tests.helpers import artifact_of, made_once
from tests.models import LLAMA, MIXTURE
from tests.planted import schemes
from tests.planted.checkpoints import edit_json
from tests.planted.schemes import edited

pytestmark = pytest.mark.slow

WIDE = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "attention_bias": False}
WIDE |= {"rms_norm_eps": 1e-6, "tie_word_embeddings": False}  # MLX has other defaults than transformers
GEMMA = WIDE | {"model_type": "gemma3_text", "head_dim": 64, "sliding_window": 16, "tie_word_embeddings": True}
EXPERTS = MIXTURE | {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 64}
BY_TOOL = {
    "llm-compressor": ("NVFP4", "MXFP4", "FP8-cache", "own-layout", "asymmetric-layout", "GPTQ-layout"),
    "modelopt": ("FP8-cache-modelopt", "NVFP4-modelopt"),
    "mlx": ("Q4-mlx", "Q6-mlx", "MXFP4-mlx", "NVFP4-mlx"),
}
SCHEMES = [scheme for own in BY_TOOL.values() for scheme in own if scheme != "GPTQ-layout"]
UP = "model.layers.1.mlp.up_proj"
# Runs transformers' own quantizer for FP8, which refuses to load a model without a GPU.
AS_NATIVE_FP8 = """
import json, pathlib, shutil, sys, types, safetensors.torch, transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize
source, folder = sys.argv[1], pathlib.Path(shutil.copytree(*sys.argv[1:3]))
config = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head", "mlp.gate"])
quantizer = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
tensors = transformers.AutoModelForCausalLM.from_pretrained(source).state_dict()
tensors |= quantizer.convert({name: x for name, x in tensors.items() if "_proj" in name})
safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
written = json.loads((folder / "config.json").read_text())
(folder / "config.json").write_text(json.dumps(written | {"quantization_config": config.to_dict()}))
"""


@pytest.fixture
def seeded(pool, settings):
    """A checkpoint in bfloat16."""
    return lambda model: pool.wait(
        artifact_of({"architecture": model, "recipe": 2}, {"backend": "transformers"}, pool, settings)
    )[0]


@pytest.fixture
def source(seeded):
    return seeded(WIDE)


@pytest.fixture
def made(source):
    """The tools start slowly, so each makes all of its schemes at once."""

    def make(scheme):
        tool = next(tool for tool, own in BY_TOOL.items() if scheme in own)
        return made_once(tool, lambda x: schemes.quantize(source, x, *BY_TOOL[tool], tools=ASSETS / tool)) / scheme

    return make


@pytest.fixture
def checked(run, source):
    def check(*paths, reference=source, **options):
        variants = {x.name: {"backend": "transformers", "path": str(x)} for x in paths}
        return run({"model": str(reference)}, variants, inputs={"max_new_tokens": 8, "long_cap": 128}, **options).cells

    return check


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_sound_one_passes_and_wrong_scales_and_a_base_fail_by_name(call, checked, source, made, scheme, tmp_path):
    done = call("check", source, sound := made(scheme), "--strict", "--max-new-tokens", 8, "--long-cap", 128)
    assert done.returncode == 0, done.stdout + done.stderr

    (scales,) = checked(edited(sound, tmp_path / "scales", schemes.scales_times(UP, 1.1)), static=True)
    assert scales.failed and f"{UP}.weight " in scales.reason, scales.reason
    may_move_freely = scheme.endswith("layout")  # as auto-round does, so only the output can tell
    tuned = edited(source, tmp_path / "tuned", schemes.fine_tuned(0.25 if may_move_freely else 0.05))
    (base,) = checked(sound, reference=tuned, static=not may_move_freely)
    assert base.failed and ("q_proj.weight errs" if may_move_freely else "another checkpoint") in base.reason


@pytest.mark.parametrize(("scheme", "name"), [("NVFP4", "input_global_scale"), ("NVFP4-modelopt", "input_scale")])
def test_the_stored_scale_of_nvfp4s_inputs(checked, made, scheme, name, tmp_path):
    def times(factor):
        return edited(made(scheme), tmp_path / str(factor), lambda tensors: tensors[f"{UP}.{name}"].mul_(factor))

    reasons = sorted(cell.reason.partition(":")[2].partition(":")[0] for cell in checked(times(0.02), times(50)))
    assert reasons == [f" {UP}.weight has an input scale that {fault}" for fault in ("clips", "is far too wide")]


@pytest.mark.parametrize(("scheme", "name"), [("FP8-cache", "k_scale"), ("FP8-cache-modelopt", "v_proj.v_scale")])
def test_the_scales_of_a_quantized_cache(checked, made, scheme, name, tmp_path):
    def changed(label, change):
        return edited(made(scheme), tmp_path / label, lambda x: change(x[f"model.layers.1.self_attn.{name}"]))

    narrow, wide, plain = checked(
        changed("narrow", lambda x: x.fill_(1e-3)),
        changed("wide", lambda x: x.fill_(50)),
        changed("1", lambda x: x.fill_(1)),
    )
    cached = f"the scale of layer 1's cached {'keys' if name == 'k_scale' else 'values'}"
    assert (f"{cached} clips" in narrow.reason, f"{cached} is far too wide" in wide.reason) == (True, True)
    assert plain.verdict == "pass"


@pytest.mark.parametrize("scheme", ["FP8-cache-modelopt", "NVFP4-modelopt", "GPTQ-layout"])
def test_a_scheme_that_only_a_side_file_names(checked, made, scheme, tmp_path):
    folder = shutil.copytree(made(scheme), tmp_path / "older")
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    if scheme == "GPTQ-layout":
        next(folder.glob("quant*_config.json")).rename(folder / "quantize_config.json")
    nameless = shutil.copytree(folder, tmp_path / "nameless", ignore=shutil.ignore_patterns("*quant*_config.json"))
    named, unnamed = checked(folder, nameless)
    assert (named.verdict, unnamed.failed, unnamed.verdict == "pass") == ("pass", False, False), named.reason
    assert "no config describes" in unnamed.reason + str(unnamed.not_examined)


def test_fp8_with_stacked_experts_and_scales_of_other_names(checked, seeded, script, tmp_path):
    def with_short_names(tensors):
        for name in [name for name in tensors if name.endswith(".weight_scale_inv")]:
            tensors[name.replace("weight_scale_inv", "scale")] = tensors.pop(name)

    model = seeded(EXPERTS)
    script(AS_NATIVE_FP8, model, stacked := tmp_path / "stacked")
    name = "model.layers.1.mlp.experts.down_proj"
    sound, renamed, wrong = checked(
        stacked,
        edited(stacked, tmp_path / "renamed", with_short_names),
        edited(stacked, tmp_path / "wrong", lambda tensors: tensors[f"{name}_scale_inv"][2].mul_(1.1)),
        reference=model,
    )
    assert (sound.verdict, renamed.verdict) == ("pass", "pass"), sound.reason
    assert f"{name}[2] is scaled by 1." in wrong.reason


def test_granites_experts_as_llm_compressor_saves_them(checked, seeded, tmp_path):
    model = seeded(WIDE | {"model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 2})
    schemes.quantize(model, tmp_path / "made", "FP8")
    expert = "model.layers.1.block_sparse_moe.experts.2.up_proj"
    wrong = edited(tmp_path / "made/FP8", tmp_path / "wrong", schemes.scales_times(expert, 1.1))
    sound, scaled = checked(tmp_path / "made/FP8", wrong, reference=model)
    assert (sound.verdict, f"{expert}.weight is scaled by 1." in scaled.reason) == ("pass", True), sound.reason


def test_gemmas_norms_under_awq(checked, seeded, tmp_path):
    model = seeded(GEMMA)
    schemes.quantize(model, tmp_path / "made", "AWQ")
    norm = "model.norm.weight"
    sound, wrong = checked(
        tmp_path / "made/AWQ",
        edited(tmp_path / "made/AWQ", tmp_path / "wrong", lambda x: x[norm].add_(0.02)),
        reference=model,
    )
    assert (sound.verdict, norm in wrong.reason) == ("pass", True), sound.reason


@pytest.mark.parametrize("entry", ["mlp.gate", "model.layers.1", "model.layers.*.mlp", "gate_proj", "layers.1.", "mlp"])
def test_modules_are_skipped_as_transformers_skips_them(entry):
    from transformers.quantizers.quantizers_utils import should_convert_module

    scheme = scheme_of({"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": [entry]}})
    modules = [f"model.layers.{n}.{x}" for n in (1, 11) for x in ("mlp.gate", "mlp.gate_proj", "self_attn.q_proj")]
    assert [bool(scheme.format_of(x)) for x in modules] == [should_convert_module(x, [entry]) for x in modules]


def test_the_text_model_of_a_multimodal_reference_saved_alone(checked, script, source, tmp_path):
    save = """
import shutil, sys, torch, transformers
torch.manual_seed(0)
sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
text, vision = sizes | dict(vocab_size=512, head_dim=16, sliding_window=16), sizes | dict(image_size=28, patch_size=14)
whole = transformers.Gemma3ForConditionalGeneration(transformers.Gemma3Config(text_config=text, vision_config=vision))
alone = transformers.Gemma3ForCausalLM(whole.config.text_config)
alone.model.load_state_dict(whole.model.language_model.state_dict())
alone.generation_config = whole.generation_config
for model, folder in zip((whole, alone), sys.argv[2:]):
    model.save_pretrained(shutil.copytree(sys.argv[1], folder))
"""
    script(save, source, whole := tmp_path / "whole", alone := tmp_path / "alone")
    wrong = edited(alone, tmp_path / "wrong", lambda tensors: tensors[f"{UP}.weight"].mul_(1.01))
    sound, scaled = checked(alone, wrong, reference=whole)
    assert (sound.verdict, "up_proj.weight is scaled by 1.01" in scaled.reason) == ("pass", True), sound.reason


def without(ending):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.endswith(ending)]


def in_each_group(**values):
    return lambda config: [group.update(values) for group in config["quantization_config"]["config_groups"].values()]


@pytest.mark.parametrize(
    ("scheme", "tensors", "config", "reason"),
    [
        ("FP8-cache", without("k_scale"), id, "cached keys has 0 values"),
        ("NVFP4", without("weight_global_scale"), id, "q_proj.weight is scaled by"),
        ("MXFP4", id, in_each_group(format="nvfp4-pack-quantized"), "a loader expects nvfp4-pack-quantized"),
        ("NVFP4", id, lambda x: x["quantization_config"].update(quantization_status="frozen"), "misreads the weights"),
        ("Q4-mlx", id, lambda x: x.pop("quantization"), "config.json: quantization is missing"),
    ],
)
def test_what_its_own_loader_would_misread(checked, made, scheme, tensors, config, reason, tmp_path):
    edit_json((folder := edited(made(scheme), tmp_path / "edited", tensors)) / "config.json", config)
    (cell,) = checked(folder, static=True)
    assert (cell.verdict == "pass", reason in cell.reason) == (False, True), cell.reason


def test_groups_are_matched_as_compressed_tensors_matches_them():
    import torch
    from compressed_tensors.utils.match import match_targets

    bits = {"Linear": 2, "re:.*_proj": 3, "re:.*\\.down_proj": 4, UP: 5, "Embedding": 6}
    weights = {"type": "int", "strategy": "channel"}
    groups = {x: {"targets": [x], "weights": weights | {"num_bits": count}} for x, count in bits.items()}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    scheme, linear = scheme_of({"quantization_config": config}), torch.nn.Linear(1, 1)
    modules = dict.fromkeys((UP, "model.layers.1.mlp.down_proj", "lm_head"), linear)
    for name, module in (modules | {"model.embed_tokens": torch.nn.Embedding(1, 1)}).items():
        assert scheme.format_of(name).bits == bits[match_targets(name, module, bits)[0]]
