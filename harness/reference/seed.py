"""Writes a model with seeded weights and a tokenizer."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from harness.core.step import Context
from harness.golden.sketch import SLICES
from harness.reference import architecture
from harness.reference.miniature import shrink
from harness.reference.model import VERSION
from harness.reference.seeded_tokenizer import write_tokenizer
from harness.reference.seeded_tokens import special_ids
from harness.reference.seeded_weights import RECIPES, seeded_tensors, write_weights
from harness.reference.step_values import Seeding
from harness.support.errors import HarnessError
from harness.support.files import write_json

_SUPPRESSED = ("suppress_tokens", "begin_suppress_tokens")
_NOT_SEEDED = ("auto_map", "architectures", "dtype", "quantization_config", "transformers_version")


def write_seeded(context: Context, job: Seeding) -> None:
    context.progress("seeding")
    config = {key: value for key, value in job.config.items() if key not in _NOT_SEEDED}
    if job.miniature:
        config = shrink(config, architecture.read_config(config).to_dict(), is_deep=job.is_deep)
    if architecture.takes_only_images(architecture.read_config(config)):
        raise HarnessError("A model of images cannot be seeded. Give a `model`, and run it at its full size.")
    size = min(architecture.settings(architecture.read_config(config), "vocab_size"))
    if size < 2 * SLICES:
        raise HarnessError(f"A vocabulary of {size} is too small to sketch. Set vocab_size to {2 * SLICES} or more.")
    special = special_ids(config, size) | ({} if job.start is None else {"start": job.start})
    recipe = RECIPES[job.recipe]
    config = _portable(config, special) | {"torch_dtype": recipe.dtype}
    model = architecture.skeleton(architecture.read_config(config))

    folder = context.output / "model"
    write_json(folder / "config.json", config | {"architectures": [type(model).__name__]})
    write_tokenizer(folder, config["model_type"], size, special)
    write_weights(folder, list(seeded_tensors(model, config, special, recipe)), recipe, job.seed, context.share_done)
    if architecture.task_of(model.config) == "decoder" and (folder / "model.safetensors").exists():
        _lay_out_as_published(model, folder / "model.safetensors")


def _lay_out_as_published(model: Any, file: Path) -> None:
    """transformers 5 renames tensors and stacks experts as it loads them. Converters know only the published form."""
    if VERSION < (5, 0):
        return
    from transformers.core_model_loading import revert_weight_conversion

    seeded = load_file(file)
    if (published := revert_weight_conversion(model, seeded)).keys() != seeded.keys():
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in published.items()}
        file.unlink()  # it is mapped
        save_file(copies, file, metadata={"format": "pt"})


def _portable(config: dict[str, Any], special: dict[str, int]) -> dict[str, Any]:
    """Spells the config so that transformers 4 and 5 read the same model from it."""
    tokens = {f"{role}_token_id": special[role] for role in ("pad", "eos", "bos")}
    config = config | tokens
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
