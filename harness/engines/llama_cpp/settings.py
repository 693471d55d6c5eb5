"""A variant's `load` table: the settings in which the user runs llama.cpp."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from harness.support.spelling import nearest

CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1")


@dataclass(frozen=True, kw_only=True)
class LlamaSettings:
    """None leaves the choice to the build, or to the harness."""

    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    flash_attention: bool | None = None
    batch_size: int | None = None  # llama.cpp's --ubatch-size
    threads: int | None = None
    repack: bool = True  # a copy of the weights, in the order that the CPU's kernels like


EXACT = {"cache_type_k": "f32", "cache_type_v": "f32", "flash_attention": False, "repack": False}


def read_settings(table: Mapping[str, Any]) -> LlamaSettings:
    """Raises ValueError."""
    known = [field.name for field in fields(LlamaSettings)]
    for key, value in table.items():
        if key not in known:
            raise ValueError(f"llama.cpp has no load option {key!r}. {nearest(key, known)}")
        if key.startswith("cache_type") and value not in CACHE_TYPES:
            raise ValueError(f"`{key}` is {value!r}. Choose from: {', '.join(CACHE_TYPES)}")
        if key in ("flash_attention", "repack") and not isinstance(value, bool):
            raise ValueError(f"`{key}` is true or false")
        if key in ("batch_size", "threads") and (type(value) is not int or value < 1):
            raise ValueError(f"`{key}` is a whole number, 1 or more")
    settings = LlamaSettings(**table)
    if settings.cache_type_v.startswith("q") and settings.flash_attention is False:
        raise ValueError("llama.cpp can quantize the cache's values only with `flash_attention`")
    return settings
