"""What a quantization scheme says of each module of a checkpoint."""

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.support.errors import HarnessError
from harness.support.spelling import extra_command
from harness.weights.grids import InputRounding, Levels, Moves

# What auto-round adds to each layout: how it tuned, and the same scheme again in its own words.
_AUTO_ROUND_KEYS = (
    *("autoround_version", "provider", "amp", "iters", "lr", "minmax_lr", "nsamples", "seqlen", "batch_size"),
    *("enable_quanted_input", "enable_minmax_tuning", "low_gpu_mem_usage", "block_name_to_quantize", "data_type"),
    *("to_quant_block_names", "bits", "group_size", "sym", "act_bits", "act_data_type", "act_dynamic", "act_sym"),
    *("act_group_size", "model_free"),
)


@dataclass(frozen=True)
class Format:
    """How one module's weights are to be stored."""

    bits: int
    group: tuple[int, int]
    symmetric: bool = True
    is_float: bool = False
    inputs: InputRounding | None = None
    is_static: bool = False  # its inputs' scale is stored
    layout: str = ""  # of its tensors, where the loader goes by the config and not by them


class Scheme:
    """The constructor raises `Unsupported` for a scheme that the harness does not know."""

    package = ""  # that reads it
    read_keys: tuple[str, ...] = ()  # which say how the tensors are to be read
    record_keys: tuple[str, ...] = ()  # which say how it was made, or how an engine is to run it
    cache: Levels | None = None  # what keys and values are rounded to, by stored scales
    cache_scales_by = ""  # "tensor" or "attn_head", where a loader needs each layer to have them
    config_key = ""  # of config.json, where its loader looks only there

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

    def must_be_quantized(self, module: str) -> bool:
        """Whether a loader looks for this linear layer's scales, and fails without them."""
        return bool(self.format_of(module))

    def _skips(self, module: str, *keys: str) -> bool:
        """As transformers reads such a list: an entry ends the module's name, or matches its start up to a dot."""
        entries = [entry for key in keys for entry in self.config.get(key) or ()]
        return any(module.endswith(entry) or re.match(rf"(?:{entry})(?:(?<=\.)|\.|$)", module) for entry in entries)


def is_in_a_layer(module: str) -> bool:
    return bool(re.search(r"\.\d+\.", module))
