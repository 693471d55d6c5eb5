"""What faster-whisper needs of a Whisper folder, beyond what the engine reads."""

import re
from collections.abc import Iterator
from typing import Any

from harness.engines.ctranslate2.folder import Folder
from harness.golden import whisper_settings
from harness.support.files import digest, read_json

TOKENIZER, FEATURES = "tokenizer.json", "preprocessor_config.json"
_DEFAULT_MELS = 80
# What faster-whisper downloads for a folder with no tokenizer: a digest of its words, and the id of <|notimestamps|>.
_STAND_INS = {
    ("6afc63b0724bddf87d9fff861e27295d", 50363): "openai/whisper-tiny",
    ("99fdfb25c091e0100c3c8e9acc75ccae", 50362): "openai/whisper-tiny.en",
}


def settings(folder: Folder, vocabulary: list[str]) -> dict[str, Any]:
    config, tokenizer, features = folder.config, _beside(folder, TOKENIZER), _beside(folder, FEATURES)
    ids = tokenizer and tokenizer["model"]["vocab"] | {x["content"]: x["id"] for x in tokenizer["added_tokens"]}
    return whisper_settings.comparable(
        vocabulary,
        tokenizer=sorted(ids, key=ids.get) if ids else None,
        mels=features.get("feature_size", _DEFAULT_MELS) if features else _mels(folder),
        languages=config.get("lang_ids", []),
        alignment_heads=config.get("alignment_heads", []),
        suppressed=config.get("suppress_ids") or [],
        suppressed_first=config.get("suppress_ids_begin") or [],
    )


def defects(folder: Folder, vocabulary: list[str]) -> Iterator[str]:
    layers = len({found[1] for name in folder.tensors if (found := re.match(r"decoder/layer_(\d+)/", name))})
    heads = folder.scalar("decoder/num_heads")
    for layer, head in folder.config.get("alignment_heads") or []:
        if not 0 <= layer < layers or (heads and not 0 <= head < heads):
            yield (
                f"alignment_heads in config.json names head {head} of layer {layer}, and the decoder has "
                f"{layers} layers of {heads} heads, so word timestamps kill the process. "
                "A distilled model needs heads of its own"
            )
            break
    if _mels(folder) != _DEFAULT_MELS and not (folder.path / FEATURES).exists():
        yield (
            f"the model takes {_mels(folder)} mels, and without a {FEATURES} faster-whisper computes {_DEFAULT_MELS}. "
            f'Write that file into the folder, with {{"feature_size": {_mels(folder)}}} in it'
        )
    if not (folder.path / TOKENIZER).exists() and not _stand_in(vocabulary):
        yield (
            f"the model has a vocabulary of its own and the folder has no {TOKENIZER}, so faster-whisper would use "
            "whisper-tiny's. Save the reference's fast tokenizer into the folder, with `save_pretrained`"
        )


def notes(folder: Folder, vocabulary: list[str]) -> Iterator[str]:
    if not (folder.path / TOKENIZER).exists() and (model := _stand_in(vocabulary)):
        yield f"The folder has no {TOKENIZER}. faster-whisper downloads that of {model}, which fits, but fails offline."
    if _mels(folder) == _DEFAULT_MELS and not (folder.path / FEATURES).exists():
        yield f"The folder has no {FEATURES}. faster-whisper's defaults fit this model."


def _stand_in(vocabulary: list[str]) -> str | None:
    if whisper_settings.END not in vocabulary or whisper_settings.NO_TIMESTAMPS not in vocabulary:
        return None
    words = vocabulary[: vocabulary.index(whisper_settings.END)]
    return _STAND_INS.get((digest(words), vocabulary.index(whisper_settings.NO_TIMESTAMPS)))


def _mels(folder: Folder) -> int:
    return folder.tensors["encoder/conv1/weight"].shape[1]


def _beside(folder: Folder, name: str) -> Any:
    return read_json(path) if (path := folder.path / name).exists() else None
