"""The ways in which weights are stored. Each is an object that does its own rounding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from harness.protocol import Precision

Tensor = Any


class Storage:
    """It takes a tensor with one row for each output, or a vector."""

    name: str
    only_matrices = False  # of linear layers, convolutions and token embeddings

    def rounded(self, name: str, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def encoded(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """As a file has it: the values, and each row's scale if there is one."""
        raise NotImplementedError


@dataclass(frozen=True)
class Cast(Storage):
    name: str

    def rounded(self, name: str, rows: Tensor) -> Tensor:
        return self.encoded(rows)[0].to(rows.dtype)

    def encoded(self, rows: Tensor) -> tuple[Tensor, None]:
        return rows.to(getattr(torch, self.name)), None


@dataclass(frozen=True)
class Int8(Storage):
    """Symmetric, with a scale for each row."""

    name: str
    loaded_as: str = "float32"
    only_matrices = True

    def rounded(self, name: str, rows: Tensor) -> Tensor:
        steps, scale = to_int8(rows.to(getattr(torch, self.loaded_as)))
        return steps.div_(scale).to(rows.dtype)

    def encoded(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        steps, scale = to_int8(rows.to(getattr(torch, self.loaded_as)))
        return steps.to(torch.int8), scale[:, 0]


class OwnStorage(Storage):
    def __init__(self, precision: Precision) -> None:
        self.name, self._round = precision.name, precision.round_weights

    def rounded(self, name: str, rows: Tensor) -> Tensor:
        return torch.from_numpy(np.array(self._round(name, rows.cpu().clone().numpy()))).to(rows)


def to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    largest = rows.abs().amax(-1, keepdim=True).float()
    # Not `127 / largest`: torch takes that for a product with the reciprocal, and the last place turns roundings over.
    scale = torch.full_like(largest, 127).div_(torch.where(largest > 0, largest, 127))
    scale.clamp_(max=torch.finfo(torch.float32).max)
    return (rows * scale).round_(), scale


BUILT_IN: dict[str, Storage] = {
    storage.name: storage
    for storage in (
        *map(Cast, ("float32", "float16", "bfloat16")),
        Int8("int8"),
        Int8("float16+int8", "float16"),
        Int8("bfloat16+int8", "bfloat16"),
    )
}
