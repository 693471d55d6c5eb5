"""What a folder's own files decide. It takes no engine, so a folder that does not load can be audited too."""

import json

from harness.engines.ctranslate2 import whisper_folder
from harness.engines.ctranslate2.folder import Folder
from harness.protocol import Loaded
from harness.support.errors import HarnessError
from harness.trace.golden import Facts, Golden
from harness.trace.sketch import vocabulary_digests

_ROLES = {"end": "eos_token", "start": "decoder_start_token", "bos": "bos_token", "unk": "unk_token"}
_ADDED = {"source_start": "bos", "source_end": "eos"}
_MOST_SPECIAL_TOKENS = 3  # a start, an end and a language


def contents(folder: Folder) -> Loaded:
    """As far as it is known before loading."""
    vocabulary, tokens = folder.vocabulary(), folder.special_tokens()
    source = folder.vocabulary("source")
    special = {role: _index(vocabulary, tokens[key]) for role, key in _ROLES.items() if tokens.get(key)}
    notes, settings, defects = [], {}, []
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
        settings, defects = (
            whisper_folder.settings(folder, vocabulary),
            list(whisper_folder.defects(folder, vocabulary)),
        )
        notes += whisper_folder.notes(folder, vocabulary)
    if folder.binary_version >= 6 and not (folder.path / "config.json").exists():
        defects.insert(0, "the folder lacks the config.json that the converter wrote")
    return Loaded(
        computed="",
        stored=folder.stored,
        whole_bytes=sum(tensor.size for tensor in folder.tensors.values()),
        vocabulary=vocabulary,
        source_vocabulary=source if source != vocabulary else (),
        special_ids=special,
        settings=settings,
        notes=notes,
        defects=defects,
    )


def other_model(folder: Folder, facts: Facts) -> str:
    if folder.task != facts.task:
        return f"it is of the kind {folder.task}, and the reference is {facts.task}"
    if folder.embedding_width != facts.embedding_width:
        return f"its width is {folder.embedding_width}, and the reference's is {facts.embedding_width}"
    vocabulary = folder.vocabulary()
    alike = set(vocabulary_digests(vocabulary, facts.tokens)) & set(facts.vocabulary)
    if alike or abs(len(vocabulary) - facts.tokens) <= facts.tokens // 100:
        return ""
    return f"it has another vocabulary, of {len(vocabulary):,} tokens against {facts.tokens:,}"


def refuse_empty_sources(folder: Folder, golden: Golden) -> None:
    """The engine answers a source of special tokens alone without running the model."""
    for entry in (entry for entry in golden.group("text") if len(entry.prompt) <= _MOST_SPECIAL_TOKENS):
        vocabulary, tokens = folder.vocabulary("source"), folder.special_tokens()
        pieces = [vocabulary[token] if token < len(vocabulary) else "" for token in entry.prompt]
        rest = pieces[1:] if pieces[0] == tokens.get("bos_token") else pieces
        if not rest or (len(rest) <= 2 and rest[0] == tokens.get("eos_token")):
            raise HarnessError(
                f"{entry.name}, {json.dumps(entry.text, ensure_ascii=False)}, has only special tokens "
                f"({' '.join(pieces)}), and CTranslate2 does not run the model on such a source. Remove it."
            )


def _index(vocabulary: list[str], token: str | None) -> int:
    return vocabulary.index(token) if token is not None and token in vocabulary else -1
