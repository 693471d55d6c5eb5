"""Quantizes a checkpoint with a real tool, as its users do. Each tool has a folder of packages of its own.

python quantize.py SOURCE DESTINATION SCHEME [SCHEME ...]      writes DESTINATION/SCHEME
"""

import shutil
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

SAMPLES, LENGTH = 16, 256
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
        if own.weights.group_size:
            own.weights.group_size = 64  # SmolLM2 is 576 wide
        for key, value in changes.items():
            setattr(own.input_activations, key, value)
        return {"config_groups": {"group_0": own}, "ignore": ["lm_head", "re:.*mlp.gate$"]}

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
        "rotated": lambda: [QuIPModifier(transform_block_size=64), QuantizationModifier(**options("W4A16"))],
    }[scheme]()
    torch.Tensor.pin_memory = lambda self: self  # it needs a GPU
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    rows = calibration(source, 4 if scheme == "AWQ" else SAMPLES)
    data = datasets.Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    is_calibrated = scheme not in ("FP8", "FP8-block", "W4A16", "rotated")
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
    }[scheme]
    with tempfile.TemporaryDirectory() as folder:
        AutoRound(source, iters=0, disable_opt_rtn=True, device_map="cpu", **options).quantize_and_save(folder, layout)
        shutil.copytree(next(Path(folder).rglob("config.json")).parent, destination)
    # auto-round switches sampling on for a model that decodes greedily. That is a fault, which a user would undo.
    saved = Path(destination, "generation_config.json")
    shutil.copy(saved, f"{destination}.generation_config.json")
    shutil.copy(Path(source, saved.name), saved)


def main(source, folder, *schemes):
    for scheme in schemes:
        torch.manual_seed(0)
        is_bnb = scheme in ("NF4", "FP4", "LLM.int8")
        torch.nn.functional.linear = linear if is_bnb else wide_linear
        others = {"native": by_gptqmodel, "layout": by_auto_round}
        tool = by_bitsandbytes if is_bnb else others.get(scheme.rpartition("-")[2], by_llm_compressor)
        tool(source, f"{folder}/{scheme}", scheme)
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(f"{folder}/{scheme}")


if __name__ == "__main__":
    main(*sys.argv[1:])
