"""The schemes that transformers loads under a `quant_method` of their own."""

import re
from collections.abc import Mapping
from typing import Any

from harness.protocol import Unsupported
from harness.weights.grids import FP8, WHOLE, InputRounding, Moves
from harness.weights.schemes.base import Format, Scheme, is_in_a_layer

FP8_IN_BLOCKS = "FP8 with a weight_scale_inv"
# auto-round's names for the layouts of GPTQ and AWQ.
_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
}


class NativeFp8(Scheme):
    read_keys = ("activation_scheme", "weight_block_size", "ignored_layers", "modules_to_not_convert", "fmt")
    record_keys = ("dequantize", "scale_fmt", "expert_dtype")
    rounds_inputs = True

    def __init__(self, config: Mapping[str, Any], recipe: str) -> None:
        super().__init__(config, recipe)
        self.name, self.cache = "FP8", FP8  # engines take a cache's scales from the tensors, where there are any

    def format_of(self, module: str) -> Format | None:
        if module == "lm_head" or self._skips(module, "ignored_layers", "modules_to_not_convert"):
            return None
        rows, columns = self.config.get("weight_block_size") or (WHOLE, WHOLE)
        is_static = self.config.get("activation_scheme") == "static"
        inputs, layout = InputRounding(FP8, (1, columns)), FP8_IN_BLOCKS if rows else ""
        return Format(8, (rows, columns), is_float=True, inputs=inputs, is_static=is_static, layout=layout)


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
        if not config or not is_listed or not (is_in_a_layer(module) or config.get("lm_head")):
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
        if not is_in_a_layer(module) or self._skips(module, "modules_to_not_convert"):
            return None
        return Format(4, (1, max(self.config.get("group_size", -1), WHOLE)), not self.config.get("zero_point", True))


class AutoRound(Scheme):
    """auto-round's own format: GPTQ's or AWQ's packing, with settings for single layers."""

    read_keys = (
        *("bits", "group_size", "sym", "data_type", "packing_format", "extra_config"),
        *("block_name_to_quantize", "to_quant_block_names"),
    )

    def __init__(self, config: Mapping[str, Any], recipe: str) -> None:
        super().__init__(config, recipe)
        packing = str(config.get("packing_format") or config.get("backend") or "auto_round:auto_gptq")
        if config.get("data_type", "int") != "int" or (config.get("act_bits") or 16) <= 8 or packing not in _PACKINGS:
            raise Unsupported(f"auto-round in {config.get('data_type')}, packed as {packing}")
        if config.get("rotation_config"):
            raise Unsupported("auto-round with rotations")
        self.layout, self.name, self.moves = _PACKINGS[packing], f"auto-round {config['bits']}-bit", Moves.FREELY

    def format_of(self, module: str) -> Format | None:
        extra = self.config.get("extra_config") or {}
        own: Any = extra.get(module) or next(
            (x for name, x in extra.items() if re.fullmatch(f".*(?:{name})", module)), {}
        )
        blocks = self.config.get("block_name_to_quantize") or self.config.get("to_quant_block_names")
        blocks = blocks.split(",") if isinstance(blocks, str) else blocks
        config = {**self.config, **own}
        if config["bits"] > 8 or not (own or (module.startswith(tuple(blocks)) if blocks else is_in_a_layer(module))):
            return None
        return Format(config["bits"], (1, max(config.get("group_size", -1), WHOLE)), config.get("sym", True))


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
        if self._skips(module, "llm_int8_skip_modules") if is_listed else not is_in_a_layer(module):
            return None
        return Format(4 if self.config.get("load_in_4bit") else 8, (1, WHOLE))
