"""MLX's quantization, which mlx-lm writes under the reference's own names."""

from collections.abc import Mapping
from typing import Any

from harness.protocol import Unsupported
from harness.weights.schemes.base import Format, Scheme

_MODES = ("affine", "mxfp4", "nvfp4")


class Mlx(Scheme):
    """Its table has the defaults, and under a module's name that module's own settings."""

    config_key = "quantization"

    def __init__(self, config: Mapping[str, Any], recipe: str) -> None:
        super().__init__(config, recipe)
        of_modules = {key: own for key, own in config.items() if "." in key or isinstance(own, dict | bool)}
        modes = [own.get("mode", "affine") for own in (config, *of_modules.values()) if isinstance(own, Mapping)]
        if unknown := [mode for mode in modes if mode not in _MODES]:
            raise Unsupported(f"MLX's {unknown[0]}")
        self.name = f"MLX {config['bits']}-bit" if modes[0] == "affine" else f"MLX {modes[0].upper()}"
        self.read_keys = ("bits", "group_size", "mode", *of_modules)

    def format_of(self, module: str) -> Format | None:
        if not (own := self.config.get(module, True)):
            return None
        own = own if isinstance(own, Mapping) else self.config
        is_float = own.get("mode", "affine") != "affine"
        return Format(own["bits"], (1, own["group_size"]), symmetric=is_float, is_float=is_float)

    def must_be_quantized(self, module: str) -> bool:
        """For a module that the table does not list, mlx-lm goes by the tensors."""
        return bool(self.config.get(module))
