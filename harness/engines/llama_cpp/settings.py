"""A variant's `load` table: the settings in which the user runs llama.cpp."""

from dataclasses import dataclass, field
from typing import Any, Literal

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1"]


@dataclass(frozen=True, kw_only=True)
class LlamaSettings:
    """None leaves the choice to the build, or to the harness."""

    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    flash_attention: bool | None = None
    batch_size: int | None = field(default=None, metadata={"ge": 1})  # llama.cpp's --ubatch-size
    threads: int | None = field(default=None, metadata={"ge": 1})
    repack: bool = True  # a copy of the weights, in the order that the CPU's kernels like

    def __post_init__(self) -> None:
        if self.cache_type_v.startswith("q") and self.flash_attention is False:
            raise ValueError("llama.cpp can quantize the cache's values only with `flash_attention`")


EXACT: dict[str, Any] = {"cache_type_k": "f32", "cache_type_v": "f32", "flash_attention": False, "repack": False}
