"""Reads what a reference's files declare."""

import json
from pathlib import Path
from typing import Any

from transformers.models.auto import modeling_auto

from harness.golden.declared import (
    IMAGE_PROCESSORS,
    QUANTIZATION_KEYS,
    Declared,
    digest_of,
    modules_in,
    pooling_config_in,
    poolings_in,
)
from harness.inventory.side_files import KNOWN
from harness.reference import architecture
from harness.support.files import read_table

_USUAL_CLASS = "the usual class"


def declared_by(folder: Path) -> Declared:
    config = json.loads(architecture.config_in(str(folder)).to_json_string(use_diff=False))
    generation = folder / "generation_config.json"
    return Declared(
        config={key: value for key, value in config.items() if "label" not in key and not key.startswith("_")},
        written={key: value for key, value in read_table(folder / "config.json").items() if key != "_name_or_path"},
        generation=read_table(generation) if generation.exists() else {},
        modules=list(modules_in(folder).values()),
        poolings=poolings_in(folder),
        pools_prompts=pooling_config_in(folder).get("include_prompt", True),
        files={name: digest_of(folder / name) for name in (*KNOWN, *IMAGE_PROCESSORS) if (folder / name).is_file()},
    )


def resolved_config(written: dict[str, Any]) -> dict[str, Any]:
    """The text model's config with every default filled in, and with transformers' own spelling of each setting."""
    config = architecture.read_config({key: value for key, value in written.items() if key not in QUANTIZATION_KEYS})
    text = getattr(config, "text_config", None) or config
    resolved: dict[str, Any] = json.loads(text.to_json_string(use_diff=False))
    named = (config.architectures or [_USUAL_CLASS])[0]
    is_usual = named.lower() in _usual_classes(config)
    return resolved | {"architectures": _USUAL_CLASS if is_usual else named, "auto_map": written.get("auto_map")}


def _usual_classes(config: Any) -> list[str]:
    """The classes that give what is checked of this kind of model. Any other has another head, or is another model."""
    kinds = ["FOR_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_"]
    if config.is_encoder_decoder:
        kinds = ["FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_SPEECH_SEQ_2_SEQ_"]
    elif architecture.takes_only_images(config):
        kinds = [""]
    elif config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        kinds = ["", "FOR_MASKED_LM_", "FOR_PRETRAINING_"]
    mappings = (getattr(modeling_auto, f"MODEL_{kind}MAPPING_NAMES", {}) for kind in kinds)
    return [str(mapping.get(config.model_type)).lower() for mapping in mappings]
