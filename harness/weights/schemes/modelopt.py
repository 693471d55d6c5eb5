"""NVIDIA's ModelOpt, in FP8 and NVFP4."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from harness.protocol import Unsupported
from harness.weights.grids import FP4, FP8, WHOLE, InputRounding
from harness.weights.schemes.base import Format, Scheme

_NVFP4_GROUP = 16


class ModelOpt(Scheme):
    """It has one spelling of its keys in config.json, and another in hf_quant_config.json."""

    read_keys: tuple[str, ...] = ("quant_algo", "group_size", "ignore", "exclude_modules")
    record_keys = ("producer", "config_groups")  # the latter repeats `quant_algo` in compressed-tensors' words

    def __init__(self, config: Mapping[str, Any], recipe: str) -> None:
        super().__init__(config, recipe)
        if config["quant_algo"] not in ("FP8", "NVFP4"):
            raise Unsupported(f"ModelOpt's {config['quant_algo']}")
        self.name, cache = config["quant_algo"], config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
        if cache == "FP8" or (isinstance(cache, dict) and (cache["type"], cache["num_bits"]) == ("float", 8)):
            self.cache, self.read_keys = FP8, (*self.read_keys, "kv_cache_scheme", "kv_cache_quant_algo")

    @property
    def rounds_inputs(self) -> bool:
        return True

    def format_of(self, module: str) -> Format | None:
        """Engines match its list of unquantized modules as shell patterns."""
        if any(fnmatchcase(module, x) for x in self.config.get("ignore") or self.config.get("exclude_modules") or ()):
            return None
        if self.name == "FP8":
            return Format(8, (WHOLE, WHOLE), is_float=True, inputs=InputRounding(FP8, (WHOLE, WHOLE)), is_static=True)
        group = (1, self.config.get("group_size") or _NVFP4_GROUP)
        return Format(4, group, is_float=True, inputs=InputRounding(FP4, group), is_static=True)
