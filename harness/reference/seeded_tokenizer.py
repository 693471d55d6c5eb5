"""A seeded model's tokenizer. Converters need one on disk; only its special tokens mean anything."""

from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from harness.golden.whisper_settings import END, NO_TIMESTAMPS
from harness.reference.seeded_tokens import LANGUAGES, NAMES, WHISPER
from harness.support.files import write_json


def write_tokenizer(folder: Path, model_type: str, size: int, special: dict[str, int]) -> None:
    tokens = [f"▁{index}" for index in range(size)]
    if model_type == "whisper":
        tokens[-len(WHISPER) :] = WHISPER
        _write_whisper_settings(folder, tokens)
    else:
        for role, name in NAMES.items():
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
        "lang_to_id": {language: tokens.index(language) for language in LANGUAGES},
        "alignment_heads": [[0, 0]],
        # Enough words that the list decides some token of any transcript.
        "suppress_tokens": [*range(0, end, 2), *range(end + 1, last + 1)],
        "begin_suppress_tokens": [1, end],
    }
    write_json(folder / "generation_config.json", settings)
