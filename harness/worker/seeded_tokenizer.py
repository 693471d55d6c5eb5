"""A seeded model's tokenizer. Converters need one on disk; only its special tokens mean anything."""

import itertools
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from harness.files import write_json
from harness.worker import architecture
from harness.worker.backends.whisper_settings import END, NO_TIMESTAMPS

_NAMES = {"pad": "<pad>", "bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_LANGUAGES = ("<|en|>", "<|de|>", "<|fr|>", "<|ja|>")
_TASKS = ("<|translate|>", "<|transcribe|>", "<|startoflm|>", "<|startofprev|>", "<|nospeech|>", NO_TIMESTAMPS)
# Engines find Whisper's tokens by this order, and take the empty token as the sign of many languages.
_WHISPER = ("", END, "<|startoftranscript|>", *_LANGUAGES, *_TASKS, *(f"<|{n * 0.02:.2f}|>" for n in range(64)))


def special_ids(config: dict[str, Any], size: int) -> dict[str, int]:
    kind = config["model_type"]
    if kind == "whisper":
        end = size - len(_WHISPER) + 1
        return dict.fromkeys(_NAMES, end) | {"start": end + 1}
    ids = {role: config.get(f"{role}_token_id") for role in ("pad", "eos", "bos")}
    kept = {role: token for role, token in ids.items() if isinstance(token, int) and 0 <= token < size}
    if kind == "marian":
        kept["pad"] = size - 1  # its converter takes the last token for padding
    elif kind in ("m2m_100", *architecture.ROBERTAS):
        kept.setdefault("pad", 1)  # positions count on from this id, and the converter assumes 1
    free = (token for token in itertools.count() if token not in kept.values())
    special = {role: kept[role] if role in kept else next(free) for role in ("pad", "eos", "bos", "unk")}
    start = "eos" if kind in ("bart", "mbart", "m2m_100") else "bos" if "gemma" in kind else "pad"
    return special | {"start": special[start]}


def write_tokenizer(folder: Path, model_type: str, size: int, special: dict[str, int]) -> None:
    tokens = [f"▁{index}" for index in range(size)]
    if model_type == "whisper":
        tokens[-len(_WHISPER) :] = _WHISPER
        _write_whisper_settings(folder, tokens)
    else:
        for role, name in _NAMES.items():
            tokens[special[role]] = name
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordLevel(ids, tokens[special["unk"]]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([token for token in tokens if token.startswith("<|")])
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {f"{role}_token": tokens[special[role]] for role in ("pad", "eos", "bos", "unk")}
    write_json(folder / "tokenizer_config.json", roles | {"tokenizer_class": "PreTrainedTokenizerFast"})


def _write_whisper_settings(folder: Path, tokens: list[str]) -> None:
    end, last = tokens.index(END), tokens.index(NO_TIMESTAMPS)
    settings = {
        "eos_token_id": end,
        "decoder_start_token_id": end + 1,
        "lang_to_id": {language: tokens.index(language) for language in _LANGUAGES},
        "alignment_heads": [[0, 0]],
        # Enough words that the list decides some token of any transcript.
        "suppress_tokens": [*range(0, end, 2), *range(end + 1, last + 1)],
        "begin_suppress_tokens": [1, end],
    }
    write_json(folder / "generation_config.json", settings)
