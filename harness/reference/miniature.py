"""Shrinks a config to a few megabytes, and keeps what conversion and sharding depend on."""

import copy
import itertools
import math
from typing import Any

Config = dict[str, Any]

VOCABULARY = 512
WINDOW = 24  # longer than the shortest prompts and shorter than the longest
ROPE_LENGTH = 160  # past every sequence but the long one that is made to cross it
AUDIO_POSITIONS = 200  # 4 s, which holds the built-in clip

_HEADS = ("num_attention_heads", "num_heads", "n_head", "n_heads", "decoder_attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads")
_WIDTHS = ("hidden_size", "d_model", "n_embd", "dim")
_HEAD_WIDTHS = ("head_dim", "d_kv")
FEED_FORWARD = ("intermediate_size", "d_ff", "ffn_dim", "n_inner", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim")
_SIDES_LAYERS = ("num_decoder_layers", "encoder_layers", "decoder_layers")
_LAYERS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", *_SIDES_LAYERS)
_FIRST_DENSE = ("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers")
_LATENT = dict.fromkeys(("head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
_LATENT |= {"qk_head_dim": 16, "kv_lora_rank": 32, "q_lora_rank": 32}
_PARTS = ("text_config", "encoder", "decoder")


def head_counts(config: Config) -> tuple[int, int]:
    heads = next((config[key] for key in _HEADS if config.get(key)), 1)
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        return heads, 1
    return heads, next((config[key] for key in _KV_HEADS if config.get(key)), heads)


def with_every_part(config: Config) -> Config:
    """The config from which a miniature keeps its layers of experts, and a latent attention that fits its heads.

    A golden's fingerprint has this config, so one that was recorded without these changes is known to be stale.
    """
    small = {key: 1 for key in _FIRST_DENSE if (config.get(key) or 0) > 1}
    if config.get("qk_rope_head_dim"):
        small |= {key: min(config[key], most) for key, most in _LATENT.items() if config.get(key)}
    return config | small


def shrink(given: Config, full: Config, *, is_deep: bool = False) -> Config:
    """`given` is the config as it was written, and `full` the same with every default filled in.

    A deep miniature has enough layers for the faults of a pipeline.
    """
    small = {key: copy.deepcopy(value) for key, value in given.items() if key != "quantization_config"}
    for key in _PARTS:
        if isinstance(full.get(key), dict):
            small[key] = shrink(given.get(key) or {}, full[key], is_deep=is_deep)
    for key in ("vocab_size", "decoder_vocab_size", "vocab_size_per_layer_input"):
        if full.get(key):
            small[key] = min(full[key], VOCABULARY)
    if full.get("max_source_positions"):
        small["max_source_positions"] = min(full["max_source_positions"], AUDIO_POSITIONS)
    if any(full.get(key) for key in _WIDTHS):
        small |= _widths(full) | _layers(full, is_deep)
        _shorten(small, full)
    return small


def _widths(full: Config) -> Config:
    heads, _ = head_counts(full)
    width_key = next(key for key in _WIDTHS if full.get(key))
    width = full[width_key]
    head_key = next((key for key in _HEAD_WIDTHS if full.get(key)), None)
    head = full[head_key] if head_key else width // heads
    small_head = min(head, max(8, 8 * math.ceil(8 / heads)))
    # Converters have assumed that the heads fill the width, so whether they do is kept.
    fills = head * heads == width and head_key != "d_kv"
    small_width = small_head * heads if fills else _like(width, 64, heads)
    if not fills and head_key != "d_kv" and small_width == small_head * heads:
        small_width = _like(width, small_width + 1, heads)
    sizes = {width_key: small_width} | ({head_key: small_head} if head_key else {})

    experts = full.get("num_local_experts") or full.get("num_experts") or 0
    for key in (*FEED_FORWARD, "ffn_hidden_size", "moe_intermediate_size"):
        if isinstance(full.get(key), int):
            sizes[key] = _like(full[key], 16 if experts > 8 else 128, heads)
    for key in ("word_embed_proj_dim", "cross_attention_hidden_size"):
        if full.get(key):
            sizes[key] = max(full[key] * small_width // width, 8)
    if full.get("rotary_dim"):
        sizes["rotary_dim"] = max(2, full["rotary_dim"] * small_head // head // 2 * 2)
    if full.get("query_pre_attn_scalar"):
        sizes["query_pre_attn_scalar"] = max(1, full["query_pre_attn_scalar"] * small_head // head)
    if full.get("hidden_size_per_layer_input"):
        sizes["hidden_size_per_layer_input"] = 8
    if full.get("global_head_dim") or full.get("per_layer_config"):
        sizes["global_head_dim"] = 2 * small_head
    return sizes


def _like(size: int, least: int, heads: int) -> int:
    """The smallest size from `least` up that the same likely degrees divide."""
    degrees = math.lcm(heads, 16)
    return min(size, next(n for n in itertools.count(least) if math.gcd(n, degrees) == math.gcd(size, degrees)))


def _layers(full: Config, is_deep: bool) -> Config:
    kinds = full.get("layer_types") or []
    # Long enough for every kind of layer to appear.
    count = max([2, *(kinds.index(kind) + 1 for kind in kinds)])
    if is_deep and not full.get("num_kv_shared_layers"):
        count = 2 * count + 1  # each kind is then on more than one stage, and an even number of stages is uneven
    layers: Config = {key: min(full[key], count) for key in _LAYERS if full.get(key)}
    if kinds:
        layers["layer_types"] = kinds[:count]
    if full.get("num_kv_shared_layers"):
        layers |= {"num_hidden_layers": 2 * count, "layer_types": kinds[:count] * 2, "num_kv_shared_layers": count}
    return layers


def _shorten(small: Config, full: Config) -> None:
    for key in ("sliding_window", "attention_chunk_size"):
        if full.get(key):
            small[key] = min(full[key], WINDOW)
    for key in ("per_layer_config", "rope_parameters" if "rope_scaling" in small else ""):
        small.pop(key, None)

    key = "rope_parameters" if "rope_parameters" in small else "rope_scaling"
    rope = copy.deepcopy(small.get(key) or full.get("rope_parameters") or full.get("rope_scaling") or {})
    kind = rope.get("rope_type", rope.get("type"))
    original = rope.get("original_max_position_embeddings") or full.get("original_max_position_embeddings")
    if kind == "dynamic":
        small["max_position_embeddings"] = min(full["max_position_embeddings"], ROPE_LENGTH)
    elif original and original > ROPE_LENGTH and kind not in (None, "default"):
        # Scaling depends on the ratio of the two lengths.
        small["max_position_embeddings"] = full["max_position_embeddings"] * ROPE_LENGTH // original
        for holder, source in ((rope, rope), (small, full)):
            if "original_max_position_embeddings" in source:
                holder["original_max_position_embeddings"] = ROPE_LENGTH
        small[key] = rope
    if "long_factor" in rope:
        heads, _ = head_counts(full)
        before = full.get("head_dim") or full["hidden_size"] // heads
        after = small.get("head_dim") or small["hidden_size"] // heads
        for name in ("short_factor", "long_factor"):
            rope[name] = rope[name][:: before // after][: len(rope[name]) * after // before]
        small[key] = rope
