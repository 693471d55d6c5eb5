"""Holds an artifact's decoding defaults to the reference's, as transformers resolves both."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from harness.core.finding import SETTINGS, Finding, checked, not_examined, wrong
from harness.core.harmless import DESCRIBES, HarmlessKeys
from harness.golden.declared import Declared, end_ids_in
from harness.inventory.settings import is_same, shown

FILE = "generation_config.json"
# What `generate` does where a model says nothing. A test holds these to transformers' own.
DEFAULTS: dict[str, Any] = {
    "max_length": 20,
    "min_length": 0,
    "do_sample": False,
    "early_stopping": False,
    "num_return_sequences": 1,
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "length_penalty": 1.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "remove_invalid_values": False,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "max_time", "stop_strings", "min_p", "top_h")),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(
        ("guidance_scale", "penalty_alpha", "token_healing", "watermarking_config", "cache_implementation")
    ),
}
_RESTORE = "Set it as the reference has it. Some tools change decoding defaults when they save a model."
TOKENS = ("eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id")
HARMLESS = HarmlessKeys(
    FILE,
    {
        DESCRIBES: ("transformers_version", "_from_model_config", "_commit_hash"),
        "it only chooses what is computed again, or returned beside the tokens": (
            *("use_cache", "output_attentions", "output_hidden_states", "output_scores", "return_dict_in_generate"),
        ),
        "only speculative decoding reads it, which keeps the model's own output": (
            *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
            *("assistant_lookbehind", "target_lookbehind"),
        ),
    },
)


def in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The decoding defaults of a model that has no generation_config.json."""
    return {key: value for key, value in config.items() if key in (*DEFAULTS, *TOKENS)}


def of_reference(reference: Declared) -> dict[str, Any]:
    return reference.generation or in_config(reference.config | reference.written)


def generation_items(file: str, own: Mapping[str, Any], reference: Declared, *, is_whole: bool) -> Iterator[Finding]:
    """`is_whole`: these are all of the artifact's decoding defaults, so one that it lacks is a difference too."""
    expected = of_reference(reference)
    yield stops(f"{file}: eos_token_id", end_ids_in(dict(own)), reference)
    for key in (key for key in {**own, **(expected if is_whole else {})} if key != "eos_token_id"):
        name, value = f"{file}: {key}", own.get(key)
        if key in HARMLESS:
            yield HARMLESS.item(name, key)
        elif key in ("bos_token_id", "pad_token_id"):
            yield special_token(name, value, reference)
        elif key in ("decoder_start_token_id", "forced_bos_token_id"):
            due = (reference.config | reference.written | reference.generation).get(key)
            yield checked(name, SETTINGS) if value == due else wrong(name, _differs(value, due), "audit")
        elif key in DEFAULTS or (key in own and key in expected):
            yield decoding_default(name, key, value, reference)
        else:
            yield not_examined(name) if key in own else not_examined(name, "the reference has it, and this file not")


def decoding_default(name: str, key: str, value: Any, reference: Declared) -> Finding:
    """`key` is transformers' name for it."""
    value, expected = (DEFAULTS.get(key) if x in (None, []) else x for x in (value, of_reference(reference).get(key)))
    if value == expected or (
        None not in (value, expected) and not isinstance(value, list) and is_same(value, expected)
    ):
        return checked(name, SETTINGS)
    return replace(wrong(name, _differs(value, expected), SETTINGS, moves_numbers=False), advice=_RESTORE)


def special_token(name: str, token: Any, reference: Declared) -> Finding:
    """Tools fill the BOS and padding ids with whichever special token is at hand. A word would reach the output."""

    def ids_of(*roles: str) -> list[Any]:
        keys = [f"{role}_token_id" for role in roles]
        return [*map(reference.special_ids.get, roles), *reference.values(*keys), *map(reference.generation.get, keys)]

    if token in (None, *reference.end_ids, *ids_of("pad", "unk")):
        return checked(name, SETTINGS)
    if token not in ids_of("bos", "start"):
        return wrong(name, f"is {shown(token)}, which is none of the reference's special tokens", "audit")
    if name.endswith("pad_token_id"):
        return wrong(name, f"is {token}, the BOS token, which `generate` would then mask in a prompt", "audit")
    return checked(name, SETTINGS)


def stops(name: str, ends: set[int], reference: Declared) -> Finding:
    if ends - set(reference.tokenizer_ends) == reference.end_ids:
        return checked(name, SETTINGS)
    return wrong(name, f"stops at {sorted(ends)}, and the reference at {sorted(reference.end_ids)}", "audit")


def _differs(value: Any, expected: Any) -> str:
    return f"is {shown(value)}, and the reference's is {shown(expected)}"
