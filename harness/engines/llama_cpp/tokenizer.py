"""A GGUF file's own tokenizer, as llama.cpp runs it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from harness.core.finding import Finding, not_examined, out_of_scope, wrong
from harness.engines.llama_cpp.binding import LlamaModel
from harness.engines.llama_cpp.file import BYTE, CONTROL, NORMAL, STOP_ROLES, UNKNOWN, Gguf, read_gguf
from harness.support.spelling import quoted
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.request import has_marks, lacks_marks
from harness.tokenizer.tables import Original, merges_of, table_item

_MARKER = re.compile(r"\s*[<\[].*[>\]]|[\s▁]+", re.S)  # converters type such a token by its looks
_LOOKS_SPECIAL = re.compile(r"<[|｜].*[|｜]>|<(unused.*|pad|mask|2mass)>|\[@BOS@\]")
_BYTE = re.compile("<0x[0-9A-F]{2}>")


TEMPLATE = "tokenizer.chat_template"
_NFC = "tokenizer.ggml.normalizer.nfc"


class GgufTokenizer(Tokenizer):
    gives_its_template_every_token = False

    def __init__(self, path: Path) -> None:
        self._file = file = read_gguf(path)
        # Some builds abort on printing an architecture's sizes, which they have not read for a vocabulary alone.
        # Only encoders' tokenizers depend on the architecture.
        read_as = "llama" if file.task == "decoder" else ""
        self._model, vocabulary = LlamaModel(file.parts[0], vocabulary_only=True, read_as=read_as), file.vocabulary
        # llama.cpp's WordPiece misreads some scripts with any file. That is a fault only of a model that knows them.
        is_word_piece = file.metadata.get("tokenizer.ggml.model") == "bert"
        self._lacks_scripts = is_word_piece and lacks_marks(vocabulary)
        self.chat_template = file.metadata.get(TEMPLATE, "")
        named = {key.partition(f"{TEMPLATE}.")[2]: text for key, text in file.metadata.items()}
        self.named_templates = {name: text for name, text in named.items() if name}
        self.start_token, self.end_token = (
            vocabulary[token] if 0 <= token < len(vocabulary) else ""
            for token in (self._model.start_id, self._model.end_id)
        )
        if file.metadata.get("tokenizer.ggml.model") == "gpt2":
            name = file.metadata.get("tokenizer.ggml.pre", "unset")
            self.hint = f"; its pre-tokenizer, tokenizer.ggml.pre, is {name}"

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._model.tokenize(text, add_special_tokens=add_special_tokens)

    def is_known_to_differ(self, text: str) -> bool:
        return self._lacks_scripts and has_marks(text)

    def items(self, reference: Original) -> Iterator[Finding]:
        if self._lacks_scripts:
            why = "this vocabulary is not made for it, and llama.cpp's WordPiece cuts it differently with any file"
            yield out_of_scope("text in Hangul, or with combining marks", why)
        tokens = zip(self._file.vocabulary[: len(reference.loaded)], self._file.token_types, strict=False)
        yield from filter(None, (type_item(self._file, at, *token, reference) for at, token in enumerate(tokens)))
        metadata, forms = self._file.metadata, reference.forms
        normalizes = re.search('"NFK?[CD]"', json.dumps([x["normalizer"] for x in forms]))
        if self._file.task == "decoder" and normalizes:
            why = "the reference normalizes it first, and most builds of llama.cpp do not"
            yield out_of_scope("text that is not in Unicode's normal form", why)
        if metadata.get(_NFC) and not normalizes:
            yield wrong(_NFC, "is true, and the reference does not normalize text", "tokenizer")
        if merges := metadata.get("tokenizer.ggml.merges"):
            yield table_item("tokenizer.ggml.merges", merges, merges_of(forms[0]) if forms else None)
        reads_scores = metadata.get("tokenizer.ggml.model") != "gpt2"  # that one ranks by its merges
        if reads_scores and len(set(scores := metadata.get("tokenizer.ggml.scores", []))) > 1:
            yield self._scores(scores, reference)
        if (unknown := reference.loaded.unk_token_id) is not None and self._file.token("unknown") not in (
            None,
            unknown,
        ):
            yield not_examined("tokenizer.ggml.unknown_token_id", "it is not the reference's")
        if self._file.task == "decoder":
            yield from self._stops(reference)

    def _scores(self, scores: list[float], reference: Original) -> Finding:
        import sentencepiece

        files = sorted(reference.folder.glob("*.model"))
        if not files:
            return table_item("tokenizer.ggml.scores", scores, None)
        pieces, kinds = sentencepiece.SentencePieceProcessor(str(files[0])), self._file.token_types
        words = [(text, scores[token]) for token, text in enumerate(self._file.vocabulary) if kinds[token] == NORMAL]
        expected = [(text, pieces.get_score(pieces.piece_to_id(text))) for text, _ in words]
        return table_item("tokenizer.ggml.scores", words, expected)

    def _stops(self, reference: Original) -> Iterator[Finding]:
        vocabulary = self._file.vocabulary
        for token in (
            token for token in reference.end_ids if token < len(vocabulary) and not self._model.stops_at(token)
        ):
            yield wrong(f"the EOS token {quoted(vocabulary[token])}", "does not stop llama.cpp", "audit")
        keys = list(map(self._file.token, STOP_ROLES))
        for token in set(filter(self._model.stops_at, range(len(vocabulary)))) - set(reference.end_ids):
            if token not in keys:  # a key of the file has an item of its own
                yield out_of_scope(f"text after {quoted(vocabulary[token])}", "llama.cpp stops there, with any file")


def type_item(file: Gguf, token: int, text: str, kind: int, reference: Original) -> Finding | None:
    """None for a token whose type is right."""
    special, has_bytes = reference.added.get(token), file.metadata.get("tokenizer.ggml.model") == "llama"
    if special is None and kind == (BYTE if has_bytes and _BYTE.fullmatch(text) else NORMAL):
        return None
    name = f"the token {quoted(text)}"
    if special is None and _MARKER.fullmatch(text) and not _BYTE.fullmatch(text):
        return not_examined(name, "it is typed as a marker, and the reference's tokenizer does not list it as one")
    if special is None:
        return wrong(name, "is an ordinary word, and is not typed as one", "tokenizer", "audit")
    if special and kind == NORMAL:
        return wrong(name, "is a special token, and is typed as an ordinary word", "tokenizer", "audit")
    if not special and kind == CONTROL and not _LOOKS_SPECIAL.fullmatch(text):
        return wrong(name, "is typed as a control token, so it would vanish from the output", "tokenizer", "audit")
    if special and kind not in (CONTROL, UNKNOWN):
        return out_of_scope(f"hiding {name}", "llama.cpp prints it, where the reference's caller can skip it")
    return None
