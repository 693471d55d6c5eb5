"""The settings in a folder's model.bin and config.json, and its other files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.core.finding import OUTPUT, Finding, checked, not_examined
from harness.core.harmless import DESCRIBES, HarmlessKeys
from harness.engines.ctranslate2.folder import ROPE_TABLES, Folder
from harness.engines.ctranslate2.whisper_folder import FEATURES
from harness.golden.declared import Declared
from harness.inventory import settings
from harness.inventory.side_files import side_files
from harness.weights.types import BUILT_IN

_SETTINGS = {
    "num_heads": settings.HEADS,
    "num_heads_kv": settings.KEY_VALUE_HEADS,
    "head_dim": settings.HEAD_WIDTH,
    "rotary_base": settings.ROPE_BASE,
    "rotary_low_freq_factor": ("low_freq_factor",),
    "rotary_high_freq_factor": ("high_freq_factor",),
    "rotary_scaling_long_factor": settings.LONG_FACTORS,
    "rotary_scaling_short_factor": ("short_factor",),
    "original_max_position_embeddings": settings.ORIGINAL_LENGTH,
    "max_position_embeddings": settings.LONGEST,
    "sliding_window": settings.WINDOW,
    "relative_attention_max_distance": settings.FARTHEST_BUCKET,
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
}
_OF_EVERY_TOKEN = (
    *("activation", "pre_norm", "alibi", "scale_embeddings", "scale_outputs", "queries_scale", "layer_scalar"),
    *("rotary_dim", "rotary_interleave", "rotary_scaling_type", "rotary_scaling_factor", "start_from_zero_embedding"),
    *("layer_norm_use_residual", "multiply_by_sqrt_depth", "alibi_use_positive_positions", "scale_alibi"),
    *("embeddings_merge", "multi_query_attention", "merged_encoder_attention"),
)
_ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function", "dense_act_fn", "activation")
_ACTIVATIONS = {"relu": 0, "gelu_new": 1, "gelu_pytorch_tanh": 1, "gelu_fast": 1, "silu": 2, "swish": 2, "gelu": 3}
HARMLESS_SCALARS = HarmlessKeys(
    "model.bin", {"it only chooses the attention that is returned": ("alignment_heads", "alignment_layer")}
)
HARMLESS_CONFIG = HarmlessKeys("a converted config.json", {DESCRIBES: ("ctranslate2_version", "loader")})
_AUDITED = re.compile(
    "_token$|^add_source_|^with_(source|target)_|^user_decoder_start|^(lang|suppress)_ids|^alignment_heads$"
)
_OWN_FILES = re.compile(r"model\.bin|config\.json|(\w+_)?vocabulary\.(json|txt)")


def folder_items(folder: Folder, reference: Declared, originals: Path | None) -> Iterator[Finding]:
    for name, tensor in folder.tensors.items():
        if name.endswith(ROPE_TABLES):
            yield _rope_table(folder, name, reference)
        elif name.endswith("/absolute_window"):
            yield _absolute_window(folder, name)
        elif not tensor.shape or name.endswith("_token"):
            yield scalar_item(name, folder.scalar(name).item(), reference)
    for key, value in folder.config.items():
        yield _config_key(folder, key, value, reference)
    yield checked("the vocabulary", "audit")
    others = other_files(folder)
    if folder.task == "speech" and folder.path / FEATURES in others:
        others.remove(folder.path / FEATURES)
        yield checked(f"file {FEATURES}", "end-to-end", "audit")
    yield from side_files(others, reference, originals)


def other_files(folder: Folder) -> list[Path]:
    """Those that the engine does not read."""
    return [file for file in sorted(folder.path.iterdir()) if not _OWN_FILES.fullmatch(file.name)]


def right_scalar(name: str, reference: Declared) -> Any:
    """The value that a scalar of model.bin should have, where `scalar_item` finds it wrong."""
    if (key := name.rpartition("/")[2]) == "activation":
        return _ACTIVATIONS[_activations_of(reference)[0]]
    if key == "scale_outputs":
        return _output_scale(reference)
    return next(iter(settings.values_of(_SETTINGS[key], reference)), 0)


def activation_name(code: int) -> str | int:
    return next((name for name, own in _ACTIVATIONS.items() if own == code), code)


def has_default_epsilon(folder: Folder, epsilon: float) -> bool:
    """Whether the engine takes this value where config.json has none. It has one for each kind of norm."""
    is_layer_norm = any(name.endswith("/beta") for name in folder.tensors)
    return settings.is_same(epsilon, 1e-5 if is_layer_norm else 1e-6)


def _activations_of(reference: Declared) -> list[str]:
    return [name for name in reference.values(*_ACTIVATION_KEYS) if name in _ACTIVATIONS]


def _output_scale(reference: Declared) -> float:
    is_tied = reference.config.get("scale_decoder_outputs", reference.written.get("tie_word_embeddings", True))
    return float(reference.config["d_model"] ** -0.5) if is_tied else 1


def _rope_table(folder: Folder, name: str, reference: Declared) -> Finding:
    """The converter rounds it as it does the weights."""
    setting, kind = _SETTINGS[name.rpartition("/")[2]], BUILT_IN[folder.tensors[name].dtype]
    values = kind.decoded(folder.content(name).view(kind.name.replace("bfloat", "uint")), None).tolist()
    expected = [kind.rounded(np.array(each, np.float32)).tolist() for each in reference.values(*setting)]
    return settings.compared(f"model.bin: {name}", values, expected, setting)


def _absolute_window(folder: Folder, name: str) -> Finding:
    """How a layer keeps its cache past its window. The converter sets it in just the layers that slide."""
    window, label = name.replace("absolute_window", "sliding_window"), f"model.bin: {name}"
    if bool(folder.scalar(name).item()) == (window in folder.tensors and folder.scalar(window).item() > 0):
        return checked(label, "long")
    return not_examined(label, "it should be set in just the layers that have a sliding window")


def scalar_item(name: str, value: Any, reference: Declared) -> Finding:
    key, label = name.rpartition("/")[2], f"model.bin: {name}"
    if key == "sliding_window" and not value:
        return checked(label, "long")  # a layer of full attention, among others that slide
    if key in _SETTINGS and not (key == "num_heads_kv" and reference.config.get("multi_query")):
        return settings.held_to(label, value, _SETTINGS[key], reference)
    if key == "scale_outputs" and reference.written.get("model_type") in ("t5", "mt5"):
        return settings.compared(label, value, [_output_scale(reference)])
    if key == "activation" and (names := _activations_of(reference)):
        same = [name for name in (*names, *_ACTIVATIONS) if _ACTIVATIONS[name] == value]
        return settings.compared(label, next(iter(same), value), names)
    if key in HARMLESS_SCALARS:
        return HARMLESS_SCALARS.item(label, key)
    if key == "pooler_activation":
        return checked(label, "pooled")
    if key in _OF_EVERY_TOKEN or key in _SETTINGS:
        return checked(label, OUTPUT)
    return checked(label, "audit") if _AUDITED.search(key) else not_examined(label)


def _config_key(folder: Folder, key: str, value: Any, reference: Declared) -> Finding:
    name = f"config.json: {key}"
    if key == "layer_norm_epsilon":
        return checked(name, OUTPUT) if value is None else settings.held_to(name, value, settings.EPSILON, reference)
    if key.startswith("quantization_") and not value:  # some releases write AWQ's keys for every model
        return checked(name, "weights")
    if (key == "bos_token" and not folder.adds_to_source("bos")) or (key == "eos_token" and folder.task == "encoder"):
        return checked(name, OUTPUT)  # the engine puts it into no text
    if key == "multi_query_attention":
        return checked(name, OUTPUT)  # it acts on every token of a sharded cell, and on none of any other
    if _AUDITED.search(key):
        return checked(name, "audit")
    return HARMLESS_CONFIG.item(name, key) if key in HARMLESS_CONFIG else not_examined(name)
