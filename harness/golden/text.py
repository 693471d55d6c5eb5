"""Turns a vocabulary's pieces back into text, with no tokenizer."""

import re
from collections.abc import Iterable

# Byte-level vocabularies spell printable Latin-1 as itself, and each other byte as a letter from U+0100 on.
_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTED} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTED)))
}
_SPACE = chr(0x120)
_ONE_BYTE = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's, for what it has no piece for


def is_byte_level(pieces: Iterable[str]) -> bool:
    return any(piece.startswith(_SPACE) and len(piece) > 1 for piece in pieces)


def as_text(pieces: Iterable[str], *, byte_level: bool) -> str:
    return b"".join(_bytes(piece, byte_level) for piece in pieces).decode(errors="replace")


def _bytes(piece: str, byte_level: bool) -> bytes:
    if byte_level:
        return bytes(map(_BYTES.__getitem__, piece)) if set(piece) <= _BYTES.keys() else piece.encode(errors="replace")
    if found := _ONE_BYTE.fullmatch(piece):
        return bytes.fromhex(found[1])
    return piece.replace("▁", " ").encode(errors="replace")
