"""A model's sizes, and the memory and disk that follow from them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# A worker before it loads, with room for a batch's logits. tests/runner/test_needs.py holds them to real runs.
TORCH_PROCESS = 400 << 20
LIGHT_PROCESS = 120 << 20
CUDA_CONTEXT = 600 << 20


@dataclass(frozen=True)
class Needs:
    """The memory and disk that one rank needs, in bytes."""

    host: int = 0
    device: int = 0
    disk: int = 0


@dataclass(frozen=True, kw_only=True)
class Shape:
    model_type: str
    task: str
    heads: int
    kv_heads: int
    experts: int
    width: int
    ffn: int
    vocabulary: int
    checkpoint_dtype: str
    checkpoint_bytes: int
    tensors: dict[str, int]  # elements by name, with * for a layer's number
    largest_tensor: int
    tp_plan: dict[str, str]  # transformers' own, or ours for T5
    ep_plan: dict[str, str]  # for experts that `tp_plan` leaves whole

    @property
    def parameters(self) -> int:
        return sum(self.tensors.values())

    @property
    def recording_bytes(self) -> int:
        return TORCH_PROCESS + 4 * (self.parameters + 2 * self.largest_tensor)

    def held(self, ranks: int, is_split: Callable[[str], bool]) -> int:
        """The parameters on one rank."""
        return sum(math.ceil(count / ranks) if is_split(name) else count for name, count in self.tensors.items())


def bytes_of(dtype: str) -> int:
    if dtype.startswith("int8"):
        return 1
    return 2 if dtype.endswith("16") else 4


def undivided(counts: Mapping[str, int], ranks: int) -> str:
    """The first count that does not divide over the ranks, in words."""
    for name, count in counts.items():
        if count % ranks:
            subject = f"1 {name[:-1]} does" if count == 1 else f"{count} {name} do"
            return f"{subject} not divide over {ranks} ranks"
    return ""
