"""A checkpoint's tensors, mapped and not read."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from harness.reference.checkpoint_files import weight_files
from harness.reference.streamed import Streamed
from harness.weights.source import Rows


def read_tensors(files: Iterable[Path]) -> dict[str, Any]:
    """Reads the safetensors file among these, or else the first PyTorch one."""
    return _tensors_in(min(files, key=lambda path: path.suffix != ".safetensors"), mmap=False)


def streamed_tensors(folder: Path) -> dict[str, Any]:
    """The matrices are streamed, and the vectors are kept."""
    stored = {name: x for file in weight_files(folder) for name, x in _tensors_in(file, mmap=True).items()}
    tensors = {}
    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_proj_blocks")]:
        tensors[name] = _from_mxfp4(stored.pop(f"{name}_blocks"), stored.pop(f"{name}_scales"))
    for name, x in stored.items():
        is_matrix = x.ndim > 1 and len(x) > 1 and x.is_floating_point()
        tensors[name] = Streamed(x.shape, x.dtype, "cpu", x.__getitem__) if is_matrix else x
    return tensors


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
