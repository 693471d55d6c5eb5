"""The keys of a GGUF file, each held to the reference."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.core.finding import OUTPUT, SETTINGS, Finding, checked, not_examined, out_of_scope, wrong
from harness.core.harmless import DESCRIBES, HarmlessKeys
from harness.engines.llama_cpp.file import BYTE, NORMAL, ROPE_TABLES, STOP_ROLES, Gguf
from harness.engines.llama_cpp.tensor_types import dequantize, has_only_a_bound
from harness.golden.declared import EXPERTS, Declared
from harness.inventory import generation, settings
from harness.support.spelling import quoted

# By the rest of a key, after the architecture's name.
BY_KEY = {
    "block_count": settings.LAYERS,
    "embedding_length": settings.WIDTH,
    "feed_forward_length": settings.FEED_FORWARD,
    "vocab_size": settings.VOCABULARY,
    "attention.head_count": settings.HEADS,
    "attention.head_count_kv": settings.KEY_VALUE_HEADS,
    "attention.head_dim": settings.HEAD_WIDTH,  # Ollama writes it
    "attention.key_length": settings.HEAD_WIDTH,
    "attention.value_length": settings.HEAD_WIDTH,
    "attention.layer_norm_epsilon": settings.EPSILON,
    "attention.layer_norm_rms_epsilon": settings.EPSILON,
    "attention.sliding_window": settings.WINDOW,
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "rope.freq_base": settings.ROPE_BASE,
    "rope.freq_base_swa": settings.ROPE_BASE,
    "rope.scaling.factor": ("factor",),
    "rope.scaling.original_context_length": (*settings.ORIGINAL_LENGTH, *settings.LONGEST),
    "rope.scaling.yarn_beta_fast": ("beta_fast",),
    "rope.scaling.yarn_beta_slow": ("beta_slow",),
    "attention.q_lora_rank": ("q_lora_rank",),
    "attention.kv_lora_rank": ("kv_lora_rank",),
    "ssm.conv_kernel": ("conv_kernel", "mamba_d_conv", "linear_conv_kernel_dim"),
    "ssm.state_size": ("state_size", "ssm_state_size", "mamba_d_state", "linear_key_head_dim"),
    "ssm.group_count": ("n_groups", "mamba_n_groups", "linear_num_key_heads"),
    "shortconv.l_cache": ("conv_L_cache",),
    "expert_count": EXPERTS,
    "expert_used_count": ("num_experts_per_tok", "moe_k"),
    "expert_weights_scale": ("routed_scaling_factor",),
    "expert_weights_norm": ("norm_topk_prob",),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "use_parallel_residual": ("use_parallel_residual",),
}
_OF_EVERY_TOKEN = re.compile(
    r"rope\.(dimension_(count|sections)|scaling\.(type|finetuned|attn_factor|yarn_(attn_factor|ext_factor|log_multiplier)))|"
    r"attention\.(causal|scale|max_alibi_bias|clamp_kqv)|(logit|residual|embedding)_scale|"
    r"expert_(shared_(count|feed_forward_length)|gating_func)|leading_dense_block_count|"
    r"ssm\.(inner_size|time_step_rank|dt_b_c_rms)|full_attention_interval|interleave_moe_layer_step|nextn_predict_layers|tensor_data_layout"
)
_OF_A_SOURCE = ("name", "author", "version", "organization", "description", "url", "doi", "uuid", "repo_url")
# A list's entries are numbered from 0, and 0 stands for each of them here.
HARMLESS = HarmlessKeys(
    "GGUF",
    {
        DESCRIBES: (
            *(f"general.{start}{key}" for start in ("", "base_model.0.", "dataset.0.") for key in _OF_A_SOURCE),
            *(f"general.source.{key}" for key in ("url", "doi", "uuid", "repo_url", "huggingface.repository")),
            *(f"general.{key}" for key in ("type", "finetune", "basename", "quantized_by", "size_label", "tags")),
            *(f"general.{key}" for key in ("languages", "datasets", "file_type", "quantization_version")),
            *(f"general.{key}" for key in ("license", "license.name", "license.link", "parameter_count")),
            *("general.base_model.count", "general.dataset.count"),
            *(f"quantize.imatrix.{key}" for key in ("file", "dataset", "entries_count", "chunks_count")),
        ),
        "generating and embedding do not use it": ("tokenizer.ggml.padding_token_id", "tokenizer.ggml.mask_token_id"),
    },
)
SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {x: x for x in ("top_k", "top_p", "min_p")}
_CUTS_TEXT = re.compile(
    r"tokenizer\.(chat_template(s|\.\w+)?|ggml\.(model|pre|merges|scores|token_type|add_(bos|eos|sep|padding|unknown)_token|add_space_prefix|"
    r"normalizer\.(nfc|lowercase|strip_accents)|metaspace\.prepend_scheme|"
    r"remove_extra_whitespaces|precompiled_charsmap|(bos|unknown|seperator|cls)_token_id))"
)
_STOPS = re.compile(rf"tokenizer\.ggml\.({'|'.join(STOP_ROLES)})_token_id")
_OF_INFILLING = [
    f"tokenizer.ggml.{x}_token_id" for x in ("fim_pre", "fim_suf", "fim_mid", "prefix", "suffix", "middle")
]
POOLINGS = {0: "unset", 1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}  # in sentence-transformers' words
DEFAULT_BASE = 10_000


def file_items(file: Gguf, reference: Declared) -> Iterator[Finding]:
    own = f"{file.architecture}."
    for key, value in file.metadata.items():
        if key.startswith(own) and key != f"{own}pooling_type":
            yield model_item(key, key.removeprefix(own), value, reference)
        elif not key.startswith(own):
            yield file_item(file, key, value, reference)
    if f"{own}rope.freq_base" not in file.metadata and reference.values(*settings.ROPE_BASE):
        yield settings.held_to(f"{own}rope.freq_base, by default,", DEFAULT_BASE, settings.ROPE_BASE, reference)
    if file.metadata.get(f"{own}rope.scaling.type") == "yarn" and False in reference.values("truncate"):
        reason = "is rounded to whole dimensions by llama.cpp, with any file, and the reference has truncate = false"
        yield wrong("YaRN's correction range", reason, SETTINGS, is_sure=False)
    for kind in sorted({tensor.type for tensor in file.tensors.values()}):
        if has_only_a_bound(kind, calibrated=file.is_calibrated):
            why = "that type rounds so coarsely that a fine-tune or an unmerged adapter would keep to its bound"
            advice = "Check the unquantized file that it was made from, and then accept this."
            yield not_examined(
                f"whether its {kind} tensors are of this checkpoint", why, advice=advice, gap="coarse-types"
            )
    yield from _rope_tables(file, reference)
    yield from _pooling(file, reference)


def model_item(key: str, rest: str, value: Any, reference: Declared) -> Finding:
    if rest == "context_length":
        return settings.context_length(key, value, reference)
    if rest.startswith(("attention.head_count_kv", "attention.key_", "attention.value_")) and reference.values(
        "kv_lora_rank"
    ):
        return checked(key, OUTPUT)  # latent attention is stored as one wide head
    if isinstance(value, list) and rest in BY_KEY:
        return checked(key, OUTPUT) if "window" not in rest else not_examined(key)  # by layer
    if value == 0 and rest in ("feed_forward_length", "attention.head_count"):
        return checked(key, "weights")  # a state space has neither
    if rest == "classifier.output_labels":
        return checked(key, "head")
    if rest == "n_deepstack_layers":
        return out_of_scope(key, "only images use it")
    if rest in BY_KEY:
        return settings.held_to(key, value, BY_KEY[rest], reference)
    return checked(key, OUTPUT) if _OF_EVERY_TOKEN.fullmatch(rest) else not_examined(key)


def file_item(file: Gguf, key: str, value: Any, reference: Declared) -> Finding:
    if (listed := re.sub(r"\.\d+\.", ".0.", key)) in HARMLESS:
        return HARMLESS.item(key, listed)
    if (name := key.removeprefix("general.sampling.")) != key and name in SAMPLING:
        return generation.decoding_default(key, SAMPLING[name], value, reference)
    if key == "general.architecture":
        return checked(key, OUTPUT)
    if key in (
        "general.alignment",
        "split.no",
        "split.count",
        "split.tensors.count",
        "tokenizer.ggml.token_type_count",
    ):
        return checked(key, "weights")
    if key in ("tokenizer.ggml.tokens", "tokenizer.ggml.eos_token_id"):
        return checked(key, "audit")
    if _STOPS.fullmatch(key):
        return _stop(file, key, value, reference)
    if key in _OF_INFILLING:
        return out_of_scope(key, "only llama.cpp's infilling uses it, which the reference does not have")
    if key == "tokenizer.ggml.clean_spaces":
        return out_of_scope(key, "only llama_detokenize reads it, and llama.cpp spells an answer token by token")
    return checked(key, "tokenizer") if _CUTS_TEXT.fullmatch(key) else not_examined(key)


def _stop(file: Gguf, key: str, token: Any, reference: Declared) -> Finding:
    """llama.cpp stops at each of these, beside the EOS token."""
    if token in (*reference.end_ids, file.token("eos")):
        return checked(key, SETTINGS)
    if not isinstance(token, int) or not 0 <= token < len(file.token_types):
        return not_examined(key, "it names no token")
    text = quoted(file.vocabulary[token])
    if file.token_types[token] in (NORMAL, BYTE):
        return wrong(key, f"names {text}, an ordinary word, so llama.cpp would stop there", "audit")
    return not_examined(
        key, f"llama.cpp stops at {text} and the reference does not, which matters if the model says it"
    )


def _rope_tables(file: Gguf, reference: Declared) -> Iterator[Finding]:
    scaled, long, short = ROPE_TABLES
    tables = {
        x.name: dequantize(x.content(), x.type)[0].tolist() for x in file.tensors.values() if x.name in ROPE_TABLES
    }
    for name, setting in {long: settings.LONG_FACTORS, short: ("short_factor",)}.items():
        if name in tables:
            yield settings.held_to(f"tensor {name}", tables[name], setting, reference)
    if "llama3" in reference.values("rope_type", "type"):
        expected = _llama3_factors(reference, len(tables.get(scaled, [1])))
        yield settings.compared(f"tensor {scaled}", tables.get(scaled), [expected])
    elif scaled in tables:
        yield not_examined(f"tensor {scaled}", "the reference's RoPE has no such table")


def _llama3_factors(reference: Declared, count: int) -> list[float]:
    """What each of RoPE's frequencies is divided by: 1 for the fast ones, the whole factor for the slow."""
    keys = ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", *settings.ORIGINAL_LENGTH)
    base, factor, low, high, length = (reference.values(key)[0] for key in keys)
    turns = length * base ** -(np.arange(count) / count) / (2 * np.pi)
    return list((1 / np.interp(turns, [low, high], [1 / factor, 1])).tolist())


def _pooling(file: Gguf, reference: Declared) -> Iterator[Finding]:
    key, pooling = f"{file.architecture}.pooling_type", POOLINGS.get(file.pooling, str(file.pooling))
    if reference.poolings == [pooling]:
        yield checked(key, SETTINGS)
    elif reference.poolings:
        yield wrong(key, f"is {pooling}, and the reference pools by {' and '.join(reference.poolings)}", SETTINGS)
    if file.has_a_classifier:
        yield checked("its classifier", "head")
    if file.has_a_classifier and max(reference.values("type_vocab_size"), default=1) > 1:
        reason = "is always 0 in llama.cpp, with any file, and the reference gives type 1 to the second text of a pair"
        yield wrong("a token's type", reason, SETTINGS)
    if file.pooling:
        yield checked("its pooled output", "head")
