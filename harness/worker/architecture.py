"""What a config says about its model, without any weights."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from harness.errors import HarnessError
from harness.files import write_json
from harness.worker.job import describe_error

# transformers rounds Falcon's ALiBi to bfloat16 even in float32, which holds 256 positions exactly.
_FALCON_ALIBI_EXACT = 256


@dataclass(frozen=True)
class Limit:
    """A length past which the model behaves differently."""

    name: str
    length: int


def read_config(values: dict[str, Any]) -> Any:
    """Goes through a file, because configs are read differently from how they are constructed."""
    if values.get("model_type") not in transformers.CONFIG_MAPPING:
        raise HarnessError(
            f"transformers {transformers.__version__} has no model type {values.get('model_type')!r}. "
            "Check `model_type`, or upgrade transformers. A model's own code is never run."
        )
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), values)
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise HarnessError(f"transformers refuses the model's config. {describe_error(error)}") from error


def task_of(config: Any) -> str:
    if config.is_encoder_decoder:
        if config.model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
            return "encoder-decoder"
    elif config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and (
        config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    ):
        return "decoder"
    raise HarnessError(f"A {config.model_type} model does not generate text from text, so it cannot be checked.")


def auto_class(config: Any) -> Any:
    decoder = task_of(config) == "decoder"
    return transformers.AutoModelForCausalLM if decoder else transformers.AutoModelForSeq2SeqLM


def skeleton(config: Any) -> Any:
    """The model's modules and shapes, with no memory behind them."""
    model_class = auto_class(config)
    try:
        with torch.device("meta"):
            model = model_class.from_config(config)
    except Exception as error:
        raise HarnessError(f"transformers cannot build a model from this config. {describe_error(error)}") from error
    model.tie_weights()
    return model


def settings(config: Any, *keys: str) -> list[Any]:
    """The values of these keys anywhere in the config's text model, nested ones included."""

    def walk(values: dict[str, Any]) -> Iterator[Any]:
        for key, value in values.items():
            if isinstance(value, dict):
                yield from () if key in ("vision_config", "audio_config") else walk(value)
            elif key in keys and value is not None:
                yield value

    return list(walk(config.to_dict()))


def length_limits(config: Any) -> list[Limit]:
    keys = {
        "sliding window": ("sliding_window", "attention_chunk_size", "window_size"),
        "original RoPE length": ("original_max_position_embeddings",),
        "farthest relative bucket": ("relative_attention_max_distance",),
    }
    if False in settings(config, "use_sliding_window"):
        del keys["sliding window"]
    if _stretches(config):
        keys["original RoPE length"] += ("max_position_embeddings",)
    longest = max_length(config) or float("inf")
    limits = {Limit(name, value) for name, names in keys.items() for value in settings(config, *names)}
    return sorted((x for x in limits if 0 < x.length < longest), key=lambda x: (x.length, x.name))


def max_length(config: Any) -> int | None:
    """The most tokens that the model takes. T5's `n_positions` is a leftover that nothing reads."""
    if _stretches(config) or settings(config, "relative_attention_num_buckets"):
        return None
    return min(settings(config, "max_position_embeddings", "n_positions", "max_seq_len"), default=None)


def trusted_length(config: Any) -> int | None:
    """The length past which the reference itself is off."""
    return _FALCON_ALIBI_EXACT if config.model_type == "falcon" and config.alibi else None


def _stretches(config: Any) -> bool:
    return "dynamic" in settings(config, "rope_type", "type")
