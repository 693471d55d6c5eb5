"""Holds an artifact's settings to the reference's config, as values. A window needs no long input to be seen so."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.core.finding import OUTPUT, RECORD_AGAIN, SETTINGS, Finding, checked, not_examined, out_of_scope, wrong
from harness.golden.declared import Declared

NO_CONFIG = "the golden lacks the reference's config"

# A setting is the config keys that may hold it.
Setting = tuple[str, ...]
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
FEED_FORWARD = ("intermediate_size", "n_inner", "hidden_dim", "ffn_dim", "ffn_hidden_size", "d_ff")
VOCABULARY = ("vocab_size",)
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads")
KEY_VALUE_HEADS = ("num_key_value_heads",)
HEAD_WIDTH = ("head_dim", "d_kv")
EPSILON = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")
ROPE_BASE = ("rope_theta", "rotary_emb_base", "rope_local_base_freq")
LONGEST = ("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len")
WINDOW = ("sliding_window", "window_size", "local_attention")
ORIGINAL_LENGTH = ("original_max_position_embeddings",)
FARTHEST_BUCKET = ("relative_attention_max_distance",)
LONG_FACTORS = ("long_factor",)

_SIZES = (LAYERS, WIDTH, FEED_FORWARD, VOCABULARY)  # the weights show these too
# Only long inputs show these, so right output on short ones says nothing of them.
_OF_LONG_INPUTS = {
    *WINDOW,
    *ORIGINAL_LENGTH,
    *FARTHEST_BUCKET,
    *LONG_FACTORS,
    "attention_chunk_size",
    "use_sliding_window",
}
_FLOAT32_ERROR = 1e-5


def values_of(setting: Setting, reference: Declared) -> list[Any]:
    """Each value that the reference has for a setting."""
    values = reference.values(*setting)
    if setting == HEAD_WIDTH and not values:
        return [width // heads for width in reference.values(*WIDTH) for heads in reference.values(*HEADS)]
    return [] if setting == WINDOW and False in reference.values("use_sliding_window") else values


def linear_rope_factor(reference: Declared) -> float | None:
    """What the reference divides its positions by. None where its RoPE is scaled in another way."""
    kinds = set(reference.values("rope_type", "type")) - {"default"}
    return None if kinds - {"linear"} else next(iter(reference.values("factor")), 1) if kinds else 1


def held_to(name: str, value: Any, setting: Setting, reference: Declared) -> Finding:
    expected = values_of(setting, reference)
    if not reference.config and setting != WINDOW:
        return checked(name, "long", "head")
    if setting == WINDOW:
        return _window(name, value, expected, reference)
    if setting == FEED_FORWARD and not expected and value in [4 * width for width in reference.values(*WIDTH)]:
        expected = [value]
    return compared(name, value, expected, setting)


def compared(name: str, value: Any, expected: Sequence[Any], setting: Setting = ()) -> Finding:
    """`expected` has each value that is right: layers may differ, and so may a config's spellings."""
    is_sure = not _OF_LONG_INPUTS.isdisjoint(setting)
    if not expected:
        return not_examined(name, "the reference has no such setting") if is_sure else checked(name, OUTPUT)
    if any(is_same(value, each) for each in expected):
        return checked(name, SETTINGS)
    reason = f"is {shown(value)}, and the reference's is {shown(expected[0])}"
    probes = (SETTINGS, "weights") if setting in _SIZES else (SETTINGS,)
    return wrong(name, reason, *probes, is_sure=is_sure)


def context_length(name: str, length: Any, reference: Declared) -> Finding:
    longest = next(iter(reference.values(*LONGEST)), length)
    return checked(name, SETTINGS) if length == longest else other_context(name, length, longest)


def other_context(name: str, length: Any, longest: Any) -> Finding:
    """A shorter context is a part of the model that the artifact does not offer. A longer one is past the model."""
    if type(length) is not int:
        return not_examined(name, "it is not a length")
    return out_of_scope(f"inputs past {min(length, longest):,} tokens", f"{name} is {length:,}, for {longest:,}")


def is_same(value: Any, expected: Any) -> bool:
    if type(value) is type(expected) is int:
        return value == expected
    try:
        return bool(value == expected or np.allclose(value, expected, rtol=_FLOAT32_ERROR, atol=0))
    except (TypeError, ValueError):
        return False


def shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value[:4]))}{', …' if len(value) > 4 else ''}]"
    return f"{value:,.7g}" if type(value) in (int, float) else "unset" if value is None else str(value)[:40]


def _window(name: str, value: Any, expected: Sequence[Any], reference: Declared) -> Finding:
    if not reference.config:
        return not_examined(name, NO_CONFIG, advice=RECORD_AGAIN)
    if expected:
        return compared(name, value, expected, WINDOW)
    if not value or any(value >= longest for longest in reference.values(*LONGEST)):
        return checked(name, SETTINGS)
    if any(value == each and "window" in key for key, each in reference.config.items() if key not in WINDOW):
        return not_examined(name, "the reference has it under a key that the harness does not know")
    return wrong(name, f"is {shown(value)}, and the reference has no window", SETTINGS)
