"""Holds an artifact's config.json to the reference's, both ways, as transformers resolves them."""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.core.finding import OUTPUT, SETTINGS, Finding, checked, not_examined, out_of_scope, wrong
from harness.core.harmless import DESCRIBES, HarmlessKeys
from harness.golden.declared import QUANTIZATION_KEYS
from harness.inventory import generation, settings

FILE = "config.json"
HARMLESS = HarmlessKeys(
    FILE,
    {
        DESCRIBES: (
            *("transformers_version", "_name_or_path", "_commit_hash", "_attn_implementation_autoset"),
            *("export_model_type", "transformers.js_config", "unsloth_version", "unsloth_fixed"),
        ),
        "only training reads it": (
            *("initializer_range", "gradient_checkpointing", "attention_dropout", "attention_probs_dropout_prob"),
            *("hidden_dropout_prob", "classifier_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop", "dropout_rate"),
            *("output_router_logits", "router_aux_loss_coef"),
        ),
        "it only chooses what is computed again, or returned beside the output": (
            *("use_cache", "output_attentions", "output_hidden_states"),
        ),
    },
)
# Each acts on every token, so where it differs, output within float32's limit shows that it changes nothing.
_OF_EVERY_TOKEN = (
    *(*settings.EPSILON, *settings.ROPE_BASE, *settings.HEAD_WIDTH, *settings.VOCABULARY, "tie_word_embeddings"),
    *("hidden_act", "hidden_activation", "activation_function", "attention_bias", "mlp_bias", "scale_decoder_outputs"),
)
# Exporters and releases of transformers write these as they like. What they change, they change on every input.
_SHOWN_BY_THE_OUTPUT = (*generation.TOKENS, "position_embedding_type", "is_decoder", "pretraining_tp")
_DTYPES = ("dtype", "torch_dtype", "adapter_base_dtype")
_ROPES_BY_LENGTH = ("dynamic", "yarn", "longrope")  # their frequencies follow from the longest input


def differences(own: Mapping[str, Any], expected: Mapping[str, Any]) -> bool:
    """Whether two configs differ as they are written, so that transformers has to say what each means."""
    return any(own.get(key) != expected.get(key) for key in {*own, *expected} if key not in HARMLESS)


def config_items(own: Mapping[str, Any], expected: Mapping[str, Any]) -> Iterator[Finding]:
    """Decoding defaults and the quantization have checks of their own."""
    own, expected = dict(_flat(own)), dict(_flat(expected))
    ropes = [value for path, value in (*own.items(), *expected.items()) if path.endswith(("rope_type", ".type"))]
    for path in {**own, **expected}:
        key = path if path in HARMLESS else path.rpartition(".")[2]
        name, value, due = f"{FILE}: {path}", own.get(path), expected.get(path)
        reason = f"is {settings.shown(value)}, and the reference's is {settings.shown(due)}"
        if value == due or (None not in (value, due) and settings.is_same(value, due)):
            yield checked(name, SETTINGS)
        elif key in HARMLESS:
            yield HARMLESS.item(name, key)
        elif key in _SHOWN_BY_THE_OUTPUT:
            yield checked(name, OUTPUT)
        elif key in _DTYPES:
            yield out_of_scope(name, "each cell has its own precision")
        elif key in settings.LONGEST and value and due and not any(rope in _ROPES_BY_LENGTH for rope in ropes):
            yield settings.other_context(name, value, due)
        elif key in settings.WINDOW and _has_no_window(own) and _has_no_window(expected):
            yield checked(name, OUTPUT)
        elif key in (*_OF_EVERY_TOKEN, *settings.WINDOW) or (path in own and path in expected):
            yield wrong(name, reason, SETTINGS, is_sure=key not in _OF_EVERY_TOKEN)
        else:
            yield not_examined(name, f"it {reason}, and an engine may read it")


def _has_no_window(config: Mapping[str, Any]) -> bool:
    """Only Qwen's models read that switch."""
    return config.get("use_sliding_window") is False and str(config.get("model_type")).startswith("qwen")


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if not prefix and (key in QUANTIZATION_KEYS or key in generation.DEFAULTS) and key != "top_k":
            continue  # some mixtures of experts call their number of experts `top_k`
        if isinstance(value, dict) and key not in (*HARMLESS.reasons, "id2label", "label2id"):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
