"""Writes a model with seeded weights, which are the same under any library version."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from harness.reference import architecture
from harness.reference.miniature import shrink
from harness.reference.seeded_tokenizer import write_tokenizer
from harness.reference.seeded_tokens import special_ids
from harness.support.errors import HarnessError
from harness.support.files import write_json
from harness.trace import stream
from harness.trace.sketch import SLICES
from harness.wire.jobs import Seed
from harness.wire.messages import Context

# Default initialisation hides faults: attention is flat, biases are zero, and norms do nothing.
LINEAR_GAIN = 1.5
NORM_SPREAD = 0.3
BIAS_SPREAD = 0.1
EMBEDDING_SPREAD = 0.02  # small enough for a norm's epsilon to matter
TIED_EMBEDDING_SPREAD = 0.15  # large enough to give the logits a shape
END_TOKEN_GAIN = 2.0  # so that some outputs stop by themselves

_SHARD_BYTES = 1 << 30
_NORMS_AROUND_ZERO = ("gemma", "gemma2", "gemma3", "gemma3_text", "t5gemma", "t5gemma2")
_SUPPRESSED = ("suppress_tokens", "begin_suppress_tokens")
_NOT_SEEDED = ("auto_map", "architectures", "dtype", "quantization_config", "transformers_version")


def run(context: Context, job: Seed) -> None:
    context.progress("seeding")
    config = {key: value for key, value in job.config.items() if key not in _NOT_SEEDED}
    if job.miniature:
        config = shrink(config, architecture.read_config(config).to_dict())
    size = min(architecture.settings(architecture.read_config(config), "vocab_size"))
    if size < 2 * SLICES:
        raise HarnessError(f"A vocabulary of {size} is too small to sketch. Set vocab_size to {2 * SLICES} or more.")
    special = special_ids(config, size) | ({} if job.start is None else {"start": job.start})
    config = _portable(config, special)
    model = architecture.skeleton(architecture.read_config(config))

    folder = context.folder / "model"
    write_json(folder / "config.json", config | {"architectures": [type(model).__name__]})
    write_tokenizer(folder, config["model_type"], size, special)
    _write_weights(folder, _tensors(model, config, special, job.seed), context)


def _portable(config: dict[str, Any], special: dict[str, int]) -> dict[str, Any]:
    """Spells the config so that transformers 4 and 5 read the same model from it."""
    tokens = {f"{role}_token_id": special[role] for role in ("pad", "eos", "bos")}
    config = config | tokens | {"torch_dtype": "float32"}
    for key in ("forced_eos_token_id", "forced_bos_token_id", "bad_words_ids", "forced_decoder_ids", *_SUPPRESSED):
        config.pop(key, None)
    for key in ("text_config", "encoder", "decoder"):
        if isinstance(config.get(key), dict):
            config[key] = config[key] | tokens
    if architecture.read_config(config).is_encoder_decoder:
        config["decoder_start_token_id"] = special["start"]
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    if "rope_theta" in rope:
        config.pop("rope_parameters", None)
        config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        config["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    if rope.get("rope_type", "default") != "default" and config.get("rope_scaling"):
        config["rope_scaling"] = {"type": rope["rope_type"]} | config["rope_scaling"]
    if config["model_type"] in ("bart", "marian", "mbart", "pegasus", "m2m_100"):
        # Real checkpoints carry these keys, which only the converter reads.
        config.setdefault("normalize_embedding", config["model_type"] in ("bart", "mbart"))
        config.setdefault("normalize_before", config["model_type"] not in ("bart", "marian"))
    return config


def _tensors(model: Any, config: dict[str, Any], special: dict[str, int], seed: int) -> Iterator[tuple[str, Any]]:
    inputs, outputs = model.get_input_embeddings().weight, model.get_output_embeddings()
    # transformers 5 ties T5's output layer whatever the config says.
    if outputs is None:
        outputs = model.get_input_embeddings()  # an encoder
    elif not config.get("tie_word_embeddings", config["model_type"] not in ("mt5", "umt5")):
        outputs.weight = torch.nn.Parameter(torch.empty_like(outputs.weight))
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in seen or not tensor.is_floating_point():
            continue
        seen.add(id(tensor))
        owner = model.get_submodule(name.rpartition(".")[0])
        values = stream.normal(f"{seed}/{name}", tuple(tensor.shape))
        if name.endswith("bias"):
            values *= BIAS_SPREAD
        elif tensor.ndim <= 1:
            values = values * NORM_SPREAD + (config["model_type"] not in _NORMS_AROUND_ZERO)
        elif isinstance(owner, torch.nn.Conv1d):
            values *= LINEAR_GAIN / math.sqrt(tensor[0].numel())
        elif not isinstance(owner, torch.nn.Embedding):
            transposed = tensor.ndim == 3 or type(owner).__name__ == "Conv1D"
            values *= LINEAR_GAIN / math.sqrt(tensor.shape[-2 if transposed else -1])
            if name.endswith("Attention.q.weight"):
                values /= math.sqrt(model.config.d_kv)  # T5 does not scale its attention scores
        elif "relative_attention_bias" not in name:
            values *= TIED_EMBEDDING_SPREAD if inputs is outputs.weight else EMBEDDING_SPREAD
        if tensor is outputs.weight:
            values[special["eos"]] *= END_TOKEN_GAIN
        if config["model_type"] == "marian" and name.endswith(("shared.weight", "embed_tokens.weight")):
            values[special["pad"]] = 0  # Marian's decoder starts from zeros
        yield name, values.astype(np.float32, copy=False)


def _write_weights(folder: Path, tensors: Iterator[tuple[str, Any]], context: Context) -> None:
    """Writes the tensors in shards, so that memory does not grow with the model."""
    shard: dict[str, Any] = {}
    files: dict[str, str] = {}

    def flush(name: str) -> None:
        safetensors.numpy.save_file(shard, folder / name, metadata={"format": "pt"})
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, values in tensors:
        if sum(array.nbytes for array in shard.values()) > _SHARD_BYTES:
            flush(f"model-{len(files):05}.safetensors")
        shard[name] = values
        context.progress("seeding")
    if not files:
        flush("model.safetensors")
        return
    flush(f"model-{len(files):05}.safetensors")
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
