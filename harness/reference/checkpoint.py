"""A checkpoint's tensors, mapped and not read."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from harness.reference.checkpoint_files import weight_files
from harness.reference.quantized.matrices import refuse_unread, take_cache_scales, take_quantized
from harness.reference.streamed import Streamed
from harness.weights.schemes import scheme_in
from harness.weights.source import Rows, Tensor


def read_tensors(files: Iterable[Path]) -> dict[str, Any]:
    """Reads the safetensors file among these, or else the first PyTorch one."""
    return _tensors_in(min(files, key=lambda path: path.suffix != ".safetensors"), mmap=False)


class StoredCheckpoint:
    def __init__(self, folder: Path) -> None:
        """Raises `Unsupported` for a scheme that is not known, and for a matrix that cannot be read."""
        self.scheme = scheme_in(folder)
        self._plain = {name: x for file in weight_files(folder) for name, x in _tensors_in(file, mmap=True).items()}
        self.cache_scales = take_cache_scales(self._plain, self.scheme) if self.scheme else {}
        self.quantized = {x.tensor.name: x for x in take_quantized(self._plain, self.scheme)} if self.scheme else {}
        refuse_unread(self._plain)

    def dtype_of(self, name: str) -> str:
        """For a vector that transformers has renamed, that of most vectors."""
        vectors = [x for x in self._plain.values() if x.ndim == 1 and x.is_floating_point()]
        dtype = self._plain[name].dtype if name in self._plain else statistics.mode(x.dtype for x in vectors)
        return str(dtype).removeprefix("torch.") if dtype in (torch.float16, torch.bfloat16) else "float32"

    def streamed(self) -> dict[str, Any]:
        """The matrices are streamed, and the vectors are kept."""
        stored, tensors = dict(self._plain), {}
        for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_proj_blocks")]:
            tensors[name] = _from_mxfp4(stored.pop(f"{name}_blocks"), stored.pop(f"{name}_scales"))
        for name, x in stored.items():
            is_matrix = x.ndim > 1 and len(x) > 1 and x.is_floating_point()
            tensors[name] = Streamed(x.shape, x.dtype, "cpu", x.__getitem__, [name]) if is_matrix else x
        return tensors | self._streamed_matrices()

    def dequantized(self, dtype: Any) -> dict[str, Any]:
        return self._plain | {name: x.whole().to(dtype) for name, x in self._streamed_matrices().items()}

    def _streamed_matrices(self) -> dict[str, Any]:
        """The quantized ones, under the checkpoint's names."""
        matrices, stacks = {}, defaultdict(list)
        for name, matrix in self.quantized.items():
            streamed = Streamed(matrix.tensor.shape, torch.float32, "cpu", partial(_as_torch, matrix.tensor), [name])
            if matrix.stack:
                stacks[matrix.stack].append(streamed)
            else:
                matrices[name] = streamed
        return matrices | {name: torch.stack(experts) for name, experts in stacks.items()}


def _as_torch(tensor: Tensor, rows: Rows) -> Any:
    return torch.from_numpy(tensor.read(rows))


def _tensors_in(file: Path, *, mmap: bool) -> dict[str, Any]:
    if file.suffix == ".safetensors":
        return dict(load_file(file))
    return dict(torch.load(file, "cpu", weights_only=True, mmap=mmap))


def _from_mxfp4(blocks: Any, scales: Any) -> Any:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def read(rows: Rows) -> Any:
        return convert_moe_packed_tensors(blocks[rows], scales[rows]).cpu()

    experts, outputs, groups, pairs = blocks.shape
    return Streamed((experts, 2 * groups * pairs, outputs), torch.bfloat16, "cpu", read)
