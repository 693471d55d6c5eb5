"""Seeded weights, which are the same under any library version. Stored goldens depend on both recipes."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.golden import stream
from harness.golden.sketch import Floats
from harness.support.files import write_json
from harness.weights.types import BFLOAT16

# Default initialisation hides faults: attention is flat, biases are zero, and norms do nothing.
NORM_SPREAD = 0.3
BIAS_SPREAD = 0.1
EMBEDDING_SPREAD = 0.02  # small enough for a norm's epsilon to matter
END_TOKEN_GAIN = 2.0  # so that some outputs stop by themselves

_SHARD_BYTES = 1 << 30
_BLOCK = 1 << 22  # values of the second recipe that are drawn at once
_NORMS_AROUND_ZERO = ("gemma", "gemma2", "gemma3", "gemma3_text", "t5gemma", "t5gemma2")


@dataclass(frozen=True)
class SeededTensor:
    name: str
    shape: tuple[int, ...]
    spread: Callable[[Floats], Floats]  # makes its values of normal ones
    row_gains: dict[int, float]

    def in_float32(self, seed: int) -> Iterator[np.ndarray]:
        """The first recipe."""
        values = self.spread(stream.normal(f"{seed}/{self.name}", self.shape))
        for row, gain in self.row_gains.items():
            values[row] = values[row] * gain if gain else 0
        yield values.astype("<f4", copy=False)

    def in_bfloat16(self, seed: int) -> Iterator[np.ndarray]:
        """The second recipe, for large models: each value is picked from a table, which takes a sixth of the time."""
        table, _ = BFLOAT16.encoded(self.spread(stream.normal("table", (1 << 16,))))
        rows, width = math.prod(self.shape[:-1]), math.prod(self.shape[-1:])
        for start in range(0, rows, step := max(1, _BLOCK // width)):
            count = min(step, rows - start)
            block = table.take(stream.words(f"{seed}/{self.name}/{start}", count * width)).reshape(count, width)
            for row, gain in self.row_gains.items():
                if start <= row < start + count:
                    block[row - start], _ = BFLOAT16.encoded(BFLOAT16.decoded(block[row - start], None) * gain)
            yield block.astype("<u2", copy=False)


@dataclass(frozen=True)
class SeedRecipe:
    dtype: str
    code: str  # of that dtype in safetensors
    bytes: int
    blocks: Callable[[SeededTensor, int], Iterator[np.ndarray]]
    linear_gain: float
    tied_embedding_spread: float  # large enough to give the logits a shape


RECIPES = {
    1: SeedRecipe("float32", "F32", 4, SeededTensor.in_float32, 1.5, 0.15),
    # With the first recipe's gain, 32 layers are chaotic: 4-bit rounding changes 95% of the top tokens.
    2: SeedRecipe("bfloat16", "BF16", 2, SeededTensor.in_bfloat16, 1.0, EMBEDDING_SPREAD),
}


def seeded_tensors(
    model: Any, config: dict[str, Any], special: dict[str, int], recipe: SeedRecipe
) -> Iterator[SeededTensor]:
    outputs = model.get_output_embeddings()
    # transformers 5 ties T5's output layer whatever the config says.
    if outputs is None:
        outputs = model.get_input_embeddings()  # an encoder
    elif not config.get("tie_word_embeddings", config["model_type"] not in ("mt5", "umt5")):
        outputs.weight = torch.nn.Parameter(torch.empty_like(outputs.weight))
    seen, is_tied = set(), model.get_input_embeddings().weight is outputs.weight
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in seen or not tensor.is_floating_point():
            continue
        seen.add(id(tensor))
        gains = {special["eos"]: END_TOKEN_GAIN} if tensor is outputs.weight else {}
        if config["model_type"] == "marian" and name.endswith(("shared.weight", "embed_tokens.weight")):
            gains[special["pad"]] = 0  # Marian's decoder starts from zeros
        yield SeededTensor(name, tuple(tensor.shape), partial(_spread, recipe, model, name, tensor, is_tied), gains)


def _spread(recipe: SeedRecipe, model: Any, name: str, tensor: Any, is_tied: bool, values: Floats) -> Floats:
    owner = model.get_submodule(name.rpartition(".")[0])
    if name.endswith("bias"):
        values *= BIAS_SPREAD
    elif tensor.ndim <= 1:
        values = values * NORM_SPREAD + (model.config.model_type not in _NORMS_AROUND_ZERO)
    elif isinstance(owner, torch.nn.Conv1d):
        values *= recipe.linear_gain / math.sqrt(tensor[0].numel())
    elif not isinstance(owner, torch.nn.Embedding):
        transposed = tensor.ndim == 3 or type(owner).__name__ == "Conv1D"
        values *= recipe.linear_gain / math.sqrt(tensor.shape[-2 if transposed else -1])
        if name.endswith("Attention.q.weight"):
            values /= math.sqrt(model.config.d_kv)  # T5 does not scale its attention scores
    elif "relative_attention_bias" not in name:
        values *= recipe.tied_embedding_spread if is_tied else EMBEDDING_SPREAD
    return values


def write_weights(
    folder: Path, tensors: Sequence[SeededTensor], recipe: SeedRecipe, seed: int, share_done: Callable[[float], None]
) -> None:
    """Writes safetensors files a block at a time, where the library would take a whole shard at once."""
    sizes = {x.name: math.prod(x.shape) * recipe.bytes for x in tensors}
    starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
    shards = [list(own) for _, own in itertools.groupby(tensors, lambda x: starts[x.name] // _SHARD_BYTES)]
    files, total = {}, sum(sizes.values())
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        for x in shard:
            start, files[x.name] = starts[x.name] - starts[shard[0].name], name
            header[x.name] = {"dtype": recipe.code, "shape": x.shape, "data_offsets": [start, start + sizes[x.name]]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 64 + 56)  # so that the tensors are aligned
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for x in shard:
                file.writelines(block.tobytes() for block in recipe.blocks(x, seed))
                share_done((starts[x.name] + sizes[x.name]) / total)
    if len(shards) > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
