"""Quantizes a checkpoint with a real tool, as its users do. Each tool has a folder of packages of its own.

python quantize.py SOURCE DESTINATION SCHEME [SCHEME ...]      writes DESTINATION/SCHEME
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

SAMPLES, LENGTH = 16, 256
MORE_BITS = "model.layers.0.self_attn.v_proj"
CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
linear = torch.nn.functional.linear


def wide_linear(inputs, weight, bias=None):
    """Half-precision products add up in float32, and most CPUs are far faster asked that way."""
    return linear(inputs.float(), weight.float(), None if bias is None else bias.float()).to(inputs.dtype)


def calibration(source, samples):
    """Python's own manual, or random ids for a seeded model."""
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(source), " ".join(" ".join(topics.values()).split())
    if len(tokenizer) < 1000:
        return torch.randint(4, len(tokenizer), (samples, LENGTH)).tolist()
    starts = range(0, len(text) - 4000, len(text) // samples)
    return [tokenizer(text[start : start + 4000]).input_ids[:LENGTH] for start in starts][:samples]


def by_llm_compressor(source, destination, scheme):
    import datasets
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, QuIPModifier, SmoothQuantModifier

    def options(preset, **changes):
        own = preset_name_to_scheme(preset, ["Linear"])
        if own.weights.group_size == 128:
            own.weights.group_size = 64  # SmolLM2 is 576 wide
        for key, value in changes.items():
            setattr(own.input_activations, key, value)
        return {"config_groups": {"group_0": own}, "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*router.*"]}

    static = {"dynamic": False, "strategy": "tensor", "observer": "static_minmax"}
    recipe = {
        "FP8": lambda: [QuantizationModifier(**options("FP8_DYNAMIC"))],
        "FP8-static": lambda: [QuantizationModifier(**options("FP8"))],
        "FP8-block": lambda: [QuantizationModifier(**options("FP8_BLOCK"))],
        "W8A8": lambda: [SmoothQuantModifier(smoothing_strength=0.8), GPTQModifier(**options("W8A8"))],
        "W8A8-static": lambda: [
            SmoothQuantModifier(smoothing_strength=0.8),
            QuantizationModifier(**options("W8A8", **static)),
        ],
        "W4A16": lambda: [QuantizationModifier(**options("W4A16"))],
        "GPTQ": lambda: [GPTQModifier(**options("W4A16"))],
        "AWQ": lambda: [AWQModifier(), QuantizationModifier(**options("W4A16_ASYM"))],
        "NVFP4": lambda: [QuantizationModifier(**options("NVFP4"))],
        "MXFP4": lambda: [QuantizationModifier(**options("MXFP4"))],
        "FP8-cache": lambda: [QuantizationModifier(**options("FP8"), kv_cache_scheme=CACHE)],
        "rotated": lambda: [QuIPModifier(transform_block_size=64), QuantizationModifier(**options("W4A16"))],
    }[scheme]()
    torch.Tensor.pin_memory = lambda self: self  # it needs a GPU
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    rows = calibration(source, 4 if scheme == "AWQ" else SAMPLES)
    data = datasets.Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    is_calibrated = scheme not in ("FP8", "FP8-block", "W4A16", "MXFP4", "rotated")
    oneshot(
        model=model, recipe=recipe, **({"dataset": data, "num_calibration_samples": len(rows)} if is_calibrated else {})
    )
    model.save_pretrained(destination, save_compressed=True)


def by_bitsandbytes(source, destination, scheme):
    options = {
        "NF4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        "FP4": {"load_in_4bit": True},
        "LLM.int8": {"load_in_8bit": True},
    }[scheme]
    config = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(destination)


def by_gptqmodel(source, destination, scheme):
    from gptqmodel import GPTQModel, QuantizeConfig

    model = GPTQModel.load(source, QuantizeConfig(bits=4, group_size=64, device="cpu", desc_act=True))
    rows = calibration(source, SAMPLES)
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows])
    model.save(destination)


def by_auto_round(source, destination, scheme):
    """It writes each native layout on a CPU. With no steps of tuning it rounds."""
    from auto_round import AutoRound

    layout, options = {
        "GPTQ-layout": ("auto_gptq", {"scheme": "W4A16", "group_size": 64}),
        "AWQ-layout": ("auto_awq", {"scheme": "W4A16", "group_size": 64, "sym": False}),
        "FP8-layout": ("fp8", {"scheme": "FP8_BLOCK"}),
        "own-layout": ("auto_round", {"scheme": "W4A16", "group_size": 64, "layer_config": {MORE_BITS: {"bits": 8}}}),
        "asymmetric-layout": ("auto_round", {"scheme": "W4A16", "group_size": 64, "sym": False}),
    }[scheme]
    with tempfile.TemporaryDirectory() as folder:
        AutoRound(source, iters=0, disable_opt_rtn=True, device_map="cpu", **options).quantize_and_save(folder, layout)
        shutil.copytree(next(Path(folder).rglob("config.json")).parent, destination)
    # auto-round switches sampling on for a model that decodes greedily. That is a fault, which a user would undo.
    if (saved := Path(destination, "generation_config.json")).exists():
        shutil.copy(saved, f"{destination}.generation_config.json")
        saved.write_text(json.dumps(json.loads(saved.read_text()) | {"do_sample": False}))


def by_modelopt(source, destination, scheme):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = mtq.NVFP4_DEFAULT_CFG if scheme.startswith("NVFP4") else mtq.FP8_DEFAULT_CFG
    if "cache" in scheme:
        config = mtq.utils.update_quant_cfg_with_kv_cache_quant(config, mtq.FP8_KV_CFG["quant_cfg"])
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    mtq.quantize(model, config, lambda model: model(torch.tensor(calibration(source, SAMPLES))))
    with torch.inference_mode():
        export_hf_checkpoint(model, export_dir=destination)


def by_mlx(source, destination, scheme):
    from mlx_lm import convert

    kind = scheme.partition("-")[0]
    options = {"q_bits": int(kind[1:]), "q_group_size": 64} if kind[0] == "Q" else {"q_mode": kind.lower()}
    convert(source, destination, quantize=True, **options)


def main(source, folder, *schemes):
    for scheme in schemes:
        torch.manual_seed(0)
        is_bnb = scheme in ("NF4", "FP4", "LLM.int8")
        torch.nn.functional.linear = linear if is_bnb else wide_linear
        others = {"native": by_gptqmodel, "layout": by_auto_round, "modelopt": by_modelopt, "mlx": by_mlx}
        tool = by_bitsandbytes if is_bnb else others.get(scheme.rpartition("-")[2], by_llm_compressor)
        tool(source, f"{folder}/{scheme}", scheme)
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(f"{folder}/{scheme}")


if __name__ == "__main__":
    main(*sys.argv[1:])
