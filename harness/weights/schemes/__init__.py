"""Finds a checkpoint's quantization scheme. It takes no model library."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.golden.declared import QUANTIZATION_KEYS
from harness.protocol import Unsupported
from harness.support.files import read_table
from harness.weights.schemes.base import Scheme
from harness.weights.schemes.compressed import CompressedTensors
from harness.weights.schemes.mlx import Mlx
from harness.weights.schemes.modelopt import ModelOpt
from harness.weights.schemes.native import AutoRound, BitsAndBytes, NativeAwq, NativeFp8, NativeGptq

RECIPE = "recipe.yaml"  # llm-compressor's
# Files that repeat config.json's table, or stand in for it. Each has the method that it implies.
SECOND_CONFIGS = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "unnamed",
}
_OLD_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
_SCHEMES: dict[str, type[Scheme]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": NativeFp8,
    "gptq": NativeGptq,
    "awq": NativeAwq,
    "auto-round": AutoRound,
    "bitsandbytes": BitsAndBytes,
    "modelopt": ModelOpt,
    "mlx": Mlx,
}


def scheme_of(config: Mapping[str, Any], recipe: str = "") -> Scheme | None:
    """Takes all of config.json. None for a checkpoint that is not quantized, or only has its experts in MXFP4."""
    if not (own := _table_in(config)) or (method := _method_of(own)) == "mxfp4":
        return None
    try:
        if method not in _SCHEMES:
            raise Unsupported(str(method))
        scheme = _SCHEMES[method](own, recipe)
        scheme.format_of("model.layers.0.mlp.up_proj")  # which reads its lists and patterns
        return scheme
    except Unsupported as error:
        raise Unsupported(f"it is quantized by {error}, which the harness does not know") from error
    except (LookupError, TypeError, AttributeError, re.error) as error:
        raise Unsupported(
            f"its quantization_config is not one of {method} that the harness can read ({error!r})"
        ) from error


def scheme_in(folder: Path) -> Scheme | None:
    recipe = (folder / RECIPE).read_text(errors="replace") if (folder / RECIPE).exists() else ""
    config = read_table(folder / "config.json")
    if not _table_in(config) and (file := next(filter(Path.is_file, map(folder.joinpath, SECOND_CONFIGS)), None)):
        config = {"quantization_config": second_config(file)}
    return scheme_of(config, recipe)


def known_scheme(source: Mapping[str, Any] | Path) -> Scheme | None:
    """Takes a checkpoint's folder, or all of its config.json."""
    with contextlib.suppress(Unsupported):
        return scheme_in(source) if isinstance(source, Path) else scheme_of(source)
    return None


def second_config(file: Path) -> dict[str, Any]:
    """One of `SECOND_CONFIGS`, as a `quantization_config`."""
    table = read_table(file)
    if isinstance(inner := table.get("quantization"), dict):  # ModelOpt's
        table = {key: value for key, value in table.items() if key != "quantization"} | inner
    return {"quant_method": SECOND_CONFIGS[file.name]} | {_OLD_AWQ_KEYS.get(key, key): x for key, x in table.items()}


def _table_in(config: Mapping[str, Any]) -> Mapping[str, Any]:
    tables = [part.get(key) for part in (config, config.get("text_config") or {}) for key in QUANTIZATION_KEYS]
    return next((table for table in tables if table and isinstance(table, Mapping)), {})


def _method_of(table: Mapping[str, Any]) -> str:
    """MLX and old releases of bitsandbytes and ModelOpt name none."""
    unnamed = "mlx" if "bits" in table else "modelopt" if "quant_algo" in table else "bitsandbytes"
    return str(table.get("quant_method", unnamed))
