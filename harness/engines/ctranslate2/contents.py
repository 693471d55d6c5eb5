"""What a folder's own files decide. It takes no engine, so a folder that does not load can be audited too."""

from typing import Any

from harness import whisper_settings
from harness.files import read_json
from harness.folder import Folder
from harness.protocol import Loaded

_ROLES = {"end": "eos_token", "start": "decoder_start_token", "bos": "bos_token", "unk": "unk_token"}
_ADDED = {"source_start": "bos", "source_end": "eos"}
_WHISPER_MELS = 80  # what faster-whisper computes unless it is told otherwise


def contents(folder: Folder) -> Loaded:
    """As far as it is known before loading."""
    vocabulary, tokens = folder.vocabulary(), folder.special_tokens()
    source = folder.vocabulary("source")
    special = {role: _index(vocabulary, tokens[key]) for role, key in _ROLES.items() if tokens.get(key)}
    notes, settings = [], {}
    if folder.task == "encoder":
        # Its config also names a start and an end token, which are defaults that nothing reads.
        special = {role: token for role, token in special.items() if role == "unk"}
    if folder.flag("decoder/start_from_zero_embedding"):
        special.pop("start", None)  # Marian's names one, and never reads it
    for role, name in _ADDED.items():
        if folder.adds_to_source(name):
            special[role] = _index(source, token := tokens.get(f"{name}_token"))
            notes.append(f"The engine adds {token} to each source itself, so send yours without.")
    if folder.task == "speech":
        settings = _whisper_settings(folder, vocabulary)
        if _mels(folder) != _WHISPER_MELS and not _beside(folder, "preprocessor_config.json"):
            notes.append(
                f"The model takes {_mels(folder)} mels. Without a preprocessor_config.json, faster-whisper gives it 80."
            )
    return Loaded(
        computed="",
        stored=folder.stored,
        whole_bytes=sum(tensor.size for tensor in folder.tensors.values()),
        vocabulary=vocabulary,
        source_vocabulary=source if source != vocabulary else (),
        special_ids=special,
        settings=settings,
        notes=notes,
    )


def _index(vocabulary: list[str], token: str | None) -> int:
    return vocabulary.index(token) if token is not None and token in vocabulary else -1


def _whisper_settings(folder: Folder, vocabulary: list[str]) -> dict[str, Any]:
    config = folder.config
    tokenizer, features = _beside(folder, "tokenizer.json"), _beside(folder, "preprocessor_config.json")
    ids = tokenizer and tokenizer["model"]["vocab"] | {x["content"]: x["id"] for x in tokenizer["added_tokens"]}
    return whisper_settings.comparable(
        vocabulary,
        tokenizer=sorted(ids, key=ids.get) if ids else None,
        mels=features.get("feature_size", _WHISPER_MELS) if features else _mels(folder),
        languages=config.get("lang_ids", []),
        alignment_heads=config.get("alignment_heads", []),
        suppressed=config.get("suppress_ids") or [],
        suppressed_first=config.get("suppress_ids_begin") or [],
    )


def _mels(folder: Folder) -> int:
    return folder.tensors["encoder/conv1/weight"].shape[1]


def _beside(folder: Folder, name: str) -> Any:
    """A file that faster-whisper reads, and the engine does not."""
    return read_json(path) if (path := folder.path / name).exists() else None
