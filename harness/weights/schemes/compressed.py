"""compressed-tensors, which llm-compressor writes."""

import re
from collections.abc import Mapping
from typing import Any

from harness.protocol import Unsupported
from harness.weights.grids import FP4, FP8, WHOLE, InputRounding, Levels, Moves, integers, microscaled
from harness.weights.schemes.base import Format, Scheme

PACKED, NVFP4, MXFP4, UNPACKED = "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "unpacked"
_LAYOUTS = {x: x for x in (PACKED, NVFP4, MXFP4)} | {f"{x}-quantized": UNPACKED for x in ("int", "float", "naive")}


class CompressedTensors(Scheme):
    package = "compressed_tensors"
    read_keys: tuple[str, ...] = ("config_groups", "format", "ignore")
    record_keys = ("global_compression_ratio", "version")

    def __init__(self, config: Mapping[str, Any], recipe: str) -> None:
        super().__init__(config, recipe)
        self._groups = list(config.get("config_groups", {}).values())
        for key, what in {"transform_config": "rotations", "sparsity_config": "sparsity"}.items():
            if config.get(key):
                raise Unsupported(f"compressed-tensors with {what}")
        formats = [group.get("format") or config.get("format") for group in self._groups]
        if unknown := [name for name in formats or ["no groups"] if name not in _LAYOUTS]:
            raise Unsupported(f"compressed-tensors in the format {unknown[0]}")
        self.name = " and ".join(dict.fromkeys(map(_label, self._groups)))
        is_gptq = "GPTQModifier" in recipe or any(group["weights"].get("actorder") for group in self._groups)
        cache = config.get("kv_cache_scheme")
        if cache and cache["num_bits"] == 8 and cache.get("symmetric", True) and not cache.get("dynamic"):
            self.cache, self.read_keys = _levels(cache), (*self.read_keys, "kv_cache_scheme")
            self.cache_scales_by = cache.get("strategy") or "tensor"
        # Under any other status transformers takes the stored steps for weights, and vLLM does not.
        self.read_keys += ("quantization_status",) if config.get("quantization_status") == "compressed" else ()
        self.moves = Moves.FREELY if "AutoRound" in recipe else Moves.GPTQ if is_gptq else Moves.NOT

    @property
    def rounds_inputs(self) -> bool:
        return any(group.get("input_activations") for group in self._groups)

    def format_of(self, module: str) -> Format | None:
        def names_it(pattern: str) -> bool:
            return bool(re.match(pattern[3:], module)) if pattern.startswith("re:") else pattern == module

        # The library takes an exact name first, then the patterns in alphabetical order, and then the class.
        by_target = {target: group for group in self._groups for target in group["targets"]}
        kind = "Embedding" if re.search(r"embed\w*$|\bw[tp]e$", module) else "Linear"
        targets = [*filter(names_it, sorted(by_target, key=lambda x: ("re:" in x, x))), *({kind} & by_target.keys())]
        if not targets or any(names_it(x) or x == kind for x in self.config.get("ignore") or ()):
            return None
        group = by_target[targets[0]]
        weights, inputs = group["weights"], group.get("input_activations")
        return Format(
            bits=weights["num_bits"],
            group=_group(weights),
            symmetric=weights.get("symmetric", True),
            is_float=weights["type"] == "float",
            inputs=inputs and InputRounding(_levels(inputs), _group(inputs), inputs.get("symmetric", True)),
            is_static=bool(inputs and inputs.get("dynamic") is not True),
            layout=_LAYOUTS[group.get("format") or self.config["format"]],
        )


def _levels(arguments: Mapping[str, Any]) -> Levels:
    if arguments["type"] != "float":
        return integers(arguments["num_bits"])
    levels = {4: FP4, 8: FP8}[arguments["num_bits"]]
    return microscaled(levels) if arguments.get("scale_dtype") == "torch.uint8" else levels


def _group(arguments: Mapping[str, Any]) -> tuple[int, int]:
    if arguments["strategy"] == "block":
        return arguments["block_structure"][0], arguments["block_structure"][1]
    return WHOLE if arguments["strategy"] == "tensor" else 1, max(arguments.get("group_size") or WHOLE, WHOLE)


def _label(group: Mapping[str, Any]) -> str:
    weights, inputs = group["weights"], group.get("input_activations")
    if weights["type"] != "float":
        return f"W{weights['num_bits']}A{inputs['num_bits'] if inputs else 16}"
    return "FP8" if weights["num_bits"] == 8 else "NVFP4" if weights["strategy"] == "tensor_group" else "MXFP4"
