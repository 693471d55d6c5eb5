"""Checkpoints from the real quantizers, and the faults that people make with them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.planted.checkpoints import edit_json, with_adapter

TOOLS = Path(sys.prefix) / "assets/llm-compressor"


def quantize(source, folder, *schemes, tools=TOOLS):
    """Writes `folder/SCHEME` for each. `tools` is the folder with their quantizer's packages."""
    folder.mkdir(exist_ok=True)
    line = [sys.executable, Path(__file__).parents[1] / "quantize.py", source, folder, *schemes]
    done = subprocess.run(line, cwd=folder, env=os.environ | {"PYTHONPATH": str(tools)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def edited(source, destination, *changes):
    """Each change takes the dict of tensors, in whatever dtypes they are stored."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.safetensors", "*.index.json"))
    tensors = {name: x.clone() for file in source.glob("*.safetensors") for name, x in load_file(file).items()}
    for change in changes:
        change(tensors)
    save_file(
        {name: x.contiguous() for name, x in tensors.items()}, destination / "model.safetensors", {"format": "pt"}
    )
    return destination


def scales_times(module, factor):
    def change(tensors):
        own = ("weight_scale", "weight_scale_inv", "scales", "SCB", "weight.nested_absmax", "weight.absmax")
        own = ("weight_scale_2", *own)
        if f"{module}.weight_global_scale" in tensors:
            tensors[f"{module}.weight_global_scale"] /= factor
        elif (scales := tensors[next(name for x in own if (name := f"{module}.{x}") in tensors)]).is_floating_point():
            scales *= factor
        else:
            scales += 1  # exponents, or the bytes of FP8
        if f"{module}.weight.nested_absmax" in tensors:
            from bitsandbytes.utils import pack_dict_to_tensor, unpack_tensor_to_dict

            state = unpack_tensor_to_dict(tensors[name := f"{module}.weight.quant_state.bitsandbytes__nf4"])
            tensors[name] = pack_dict_to_tensor(state | {"nested_offset": factor * state["nested_offset"]})

    return change


def input_scale_times(module, factor):
    return lambda tensors: tensors[f"{module}.input_scale"].mul_(factor)


def packed_backwards(module):
    """The values of each 32-bit word, or of each byte where that is the unit."""
    import torch

    def change(tensors):
        name = next(name for x in ("weight_packed", "qweight", "weight") if (name := f"{module}.{x}") in tensors)
        stored = tensors[name].contiguous()
        content = stored.view(torch.uint8)
        if stored.dtype != torch.uint8:
            content = content.reshape(-1, 4).flip(1).reshape(content.shape)
        if stored.dtype in (torch.uint8, torch.int32):
            content = content << 4 | content >> 4
        tensors[name] = content.view(stored.dtype)

    return change


def fine_tuned(share, endings=("q_proj.weight", "v_proj.weight")):
    import torch

    def change(tensors):
        own = {name: x.float().numpy() for name, x in tensors.items() if name.endswith(endings)}
        with_adapter(share, endings)(own)
        tensors.update({name: torch.from_numpy(x).to(tensors[name].dtype) for name, x in own.items()})

    return change


def listed_as_unquantized(source, destination, module):
    def change(config):
        own = config["quantization_config"]
        if own["quant_method"] == "gptq":
            own["dynamic"] = {f"-:{module}": {}}
        else:
            keys = {"compressed-tensors": "ignore", "bitsandbytes": "llm_int8_skip_modules"}
            own[keys.get(own["quant_method"], "modules_to_not_convert")] = ["lm_head", module]

    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("quant*_config.json"))
    edit_json(destination / "config.json", change)
    return destination
