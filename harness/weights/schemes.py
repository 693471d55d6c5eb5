"""What a checkpoint's `quantization_config` says of each module. It takes no model library."""

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.protocol import Unsupported
from harness.support.errors import HarnessError
from harness.support.files import read_table
from harness.support.spelling import extra_command
from harness.weights.grids import FP8, WHOLE, InputRounding, Levels, Moves, integers

RECIPE = "recipe.yaml"  # llm-compressor's
# What auto-round adds to each layout: how it tuned, and the same scheme again in its own words.
_AUTO_ROUND_KEYS = (
    *("autoround_version", "provider", "amp", "iters", "lr", "minmax_lr", "nsamples", "seqlen", "batch_size"),
    *("enable_quanted_input", "enable_minmax_tuning", "low_gpu_mem_usage", "block_name_to_quantize", "data_type"),
    *("to_quant_block_names", "bits", "group_size", "sym", "act_bits", "act_data_type", "act_dynamic", "act_sym"),
    "act_group_size",
)
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True)
class Format:
    """How one module's weights are to be stored."""

    bits: int
    group: tuple[int, int]
    symmetric: bool = True
    is_float: bool = False
    inputs: InputRounding | None = None
    is_static: bool = False  # its inputs' scale is stored


class Scheme:
    """The constructor raises `Unsupported` for a scheme that the harness does not know."""

    package = ""  # that reads it
    read_keys: tuple[str, ...] = ()  # which say how the tensors are to be read
    record_keys: tuple[str, ...] = ()  # which say how it was made, or how an engine is to run it

    def __init__(self, config: Mapping[str, Any], recipe: str) -> None:
        self.config, self.name, self.moves = config, "", Moves.NOT
        self.record_keys += _AUTO_ROUND_KEYS if "autoround_version" in config else ()

    def check_installed(self) -> None:
        if self.package and not importlib.util.find_spec(self.package):
            raise HarnessError(f"Reading {self.name} takes {self.package}. Run: {extra_command('checkpoints')}")

    @property
    def rounds_inputs(self) -> bool:
        return False

    def format_of(self, module: str) -> Format | None:
        """Takes the name of a linear layer. None for one that is to be left as it is."""
        raise NotImplementedError

    def _skips(self, module: str, *keys: str) -> bool:
        named = [name for key in keys for name in self.config.get(key) or ()]
        return any(
            name in module or re.match(name.replace(".*", "*").replace("*", ".*") + "$", module) for name in named
        )


class CompressedTensors(Scheme):
    package = "compressed_tensors"
    read_keys = ("config_groups", "format", "ignore", "quantization_status")
    record_keys = ("global_compression_ratio", "version")

    def __init__(self, config: Mapping[str, Any], recipe: str) -> None:
        super().__init__(config, recipe)
        self._groups = list(config.get("config_groups", {}).values())
        for key, what in {"transform_config": "rotations", "sparsity_config": "sparsity"}.items():
            if config.get(key):
                raise Unsupported(f"compressed-tensors with {what}")
        formats = [group.get("format") or config.get("format") for group in self._groups]
        if unknown := [name for name in formats or ["no groups"] if name not in _FORMATS]:
            raise Unsupported(f"compressed-tensors in the format {unknown[0]}")
        self.name = " and ".join(dict.fromkeys(map(_label, self._groups)))
        is_gptq = "GPTQModifier" in recipe or any(group["weights"].get("actorder") for group in self._groups)
        self.moves = Moves.FREELY if "AutoRound" in recipe else Moves.GPTQ if is_gptq else Moves.NOT

    @property
    def rounds_inputs(self) -> bool:
        return any(group.get("input_activations") for group in self._groups)

    def format_of(self, module: str) -> Format | None:
        def names_it(pattern: str) -> bool:
            return bool(re.match(pattern[3:], module)) if pattern.startswith("re:") else pattern == module

        by_name = [group for group in self._groups if any(map(names_it, group["targets"]))]
        groups = by_name or [group for group in self._groups if "Linear" in group["targets"]]
        if not groups or any(names_it(x) or x == "Linear" for x in self.config.get("ignore") or ()):
            return None
        weights, inputs = groups[0]["weights"], groups[0].get("input_activations")
        rounding = inputs and InputRounding(_levels(inputs), _group(inputs), inputs.get("symmetric", True))
        is_float, is_static = weights["type"] == "float", bool(inputs and not inputs.get("dynamic"))
        return Format(
            weights["num_bits"], _group(weights), weights.get("symmetric", True), is_float, rounding, is_static
        )


class NativeFp8(Scheme):
    read_keys = ("activation_scheme", "weight_block_size", "ignored_layers", "modules_to_not_convert", "fmt")
    record_keys = ("dequantize", "scale_fmt")
    rounds_inputs = True

    def __init__(self, config: Mapping[str, Any], recipe: str) -> None:
        super().__init__(config, recipe)
        self.name = "FP8"

    def format_of(self, module: str) -> Format | None:
        if module == "lm_head" or self._skips(module, "ignored_layers", "modules_to_not_convert"):
            return None
        rows, columns = self.config.get("weight_block_size") or (WHOLE, WHOLE)
        is_static = self.config.get("activation_scheme") == "static"
        return Format(8, (rows, columns), is_float=True, inputs=InputRounding(FP8, (1, columns)), is_static=is_static)


class NativeGptq(Scheme):
    read_keys = (
        *("bits", "group_size", "sym", "desc_act", "checkpoint_format", "format", "lm_head", "pack_dtype", "method"),
        *("modules_in_block_to_quantize", "dynamic"),
    )
    record_keys = (
        *("meta", "damp_percent", "true_sequential", "static_groups", "model_name_or_path", "dataset"),
        *("model_file_base_name", "use_exllama", "exllama_config", "use_cuda_fp16", "backend", "batch_size"),
    )

    def __init__(self, config: Mapping[str, Any], recipe: str) -> None:
        super().__init__(config, recipe)
        self.layout = str(config.get("checkpoint_format") or config.get("format") or "gptq")
        rotation = config.get("rotation") or (config.get("meta") or {}).get("rotation")
        if rotation or self.layout not in ("gptq", "gptq_v2") or config.get("bits") not in (2, 4, 8):
            raise Unsupported(
                "GPTQ with rotations" if rotation else f"GPTQ in {config.get('bits')} bits, as {self.layout}"
            )
        self.name = f"GPTQ {config['bits']}-bit"
        self.moves = Moves.FREELY if re.search("auto.?round", str(config), re.I) else Moves.GPTQ

    def format_of(self, module: str) -> Format | None:
        config, only = dict(self.config), self.config.get("modules_in_block_to_quantize")
        for pattern, changes in (config.get("dynamic") or {}).items():
            if re.match(pattern.removeprefix("-:").removeprefix("+:"), module):
                config = {} if pattern.startswith("-:") else config | changes
                break
        is_listed = not only or any(module.endswith(name) for names in only for name in names)
        if not config or not is_listed or not (re.search(r"\.\d+\.", module) or config.get("lm_head")):
            return None
        return Format(config["bits"], (1, max(config.get("group_size", -1), WHOLE)), config.get("sym", True))


class NativeAwq(Scheme):
    read_keys = (
        *("bits", "group_size", "zero_point", "version", "modules_to_not_convert", "sym", "format", "lm_head"),
        *("checkpoint_format", "pack_dtype", "method"),
    )
    record_keys = ("meta", "backend", "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "exllama_config", "desc_act")

    def __init__(self, config: Mapping[str, Any], recipe: str) -> None:
        super().__init__(config, recipe)
        layout = str(config.get("version") or config.get("format") or "gemm").lower()
        if layout != "gemm" or config.get("bits") != 4:
            raise Unsupported(f"AWQ in {config.get('bits')} bits, as {layout}")
        self.name = "AWQ 4-bit"
        self.moves = Moves.FREELY if re.search("auto.?round", str(config), re.I) else Moves.NOT

    def format_of(self, module: str) -> Format | None:
        if not re.search(r"\.\d+\.", module) or self._skips(module, "modules_to_not_convert"):
            return None
        return Format(4, (1, max(self.config.get("group_size", -1), WHOLE)), not self.config.get("zero_point", True))


class BitsAndBytes(Scheme):
    package = "bitsandbytes"
    read_keys = (
        *("load_in_4bit", "load_in_8bit", "_load_in_4bit", "_load_in_8bit", "llm_int8_skip_modules"),
        *("bnb_4bit_quant_type", "bnb_4bit_quant_storage", "bnb_4bit_use_double_quant", "llm_int8_has_fp16_weight"),
    )
    record_keys = ("bnb_4bit_compute_dtype", "llm_int8_enable_fp32_cpu_offload", "llm_int8_threshold")

    def __init__(self, config: Mapping[str, Any], recipe: str) -> None:
        super().__init__(config, recipe)
        self.name = str(config.get("bnb_4bit_quant_type", "fp4")).upper() if config.get("load_in_4bit") else "LLM.int8"

    def format_of(self, module: str) -> Format | None:
        is_listed = self.config.get("llm_int8_skip_modules") is not None
        if self._skips(module, "llm_int8_skip_modules") if is_listed else not re.search(r"\.\d+\.", module):
            return None
        return Format(4 if self.config.get("load_in_4bit") else 8, (1, WHOLE))


_SCHEMES: dict[str, type[Scheme]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": NativeFp8,
    "gptq": NativeGptq,
    "awq": NativeAwq,
    "bitsandbytes": BitsAndBytes,
}


def scheme_of(config: Mapping[str, Any], recipe: str = "") -> Scheme | None:
    """Takes all of config.json. None for a checkpoint that is not quantized, or only has its experts in MXFP4."""
    own = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not own or (method := own.get("quant_method", "bitsandbytes")) == "mxfp4":
        return None
    try:
        if method not in _SCHEMES:
            raise Unsupported(str(method))
        return _SCHEMES[method](own, recipe)
    except Unsupported as error:
        raise Unsupported(f"it is quantized by {error}, which the harness does not know") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise Unsupported(
            f"its quantization_config is not one of {method} that the harness can read ({error!r})"
        ) from error


def scheme_in(folder: Path) -> Scheme | None:
    recipe = (folder / RECIPE).read_text(errors="replace") if (folder / RECIPE).exists() else ""
    return scheme_of(read_table(folder / "config.json"), recipe)


def known_scheme(config: Mapping[str, Any]) -> Scheme | None:
    try:
        return scheme_of(config)
    except Unsupported:
        return None


def _levels(arguments: Mapping[str, Any]) -> Levels:
    return FP8 if arguments["type"] == "float" else integers(arguments["num_bits"])


def _group(arguments: Mapping[str, Any]) -> tuple[int, int]:
    if arguments["strategy"] == "block":
        return arguments["block_structure"][0], arguments["block_structure"][1]
    return WHOLE if arguments["strategy"] == "tensor" else 1, max(arguments.get("group_size") or WHOLE, WHOLE)


def _label(group: Mapping[str, Any]) -> str:
    weights, inputs = group["weights"], group.get("input_activations")
    return "FP8" if weights["type"] == "float" else f"W{weights['num_bits']}A{inputs['num_bits'] if inputs else 16}"
