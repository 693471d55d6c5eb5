"""Writes a GGUF file with other metadata. Every other byte is copied as it is."""

import mmap
import shutil
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.engines.llama_cpp.file import ARRAY, MAGIC, NUMBERS, STRING, Cursor

_TYPES: dict[type, int] = {bool: 7, int: 4, float: 6, str: STRING, list: ARRAY}  # for a key that the file lacks


class Header:
    def __init__(self, path: Path) -> None:
        """The file has been read before, so it is known to be whole."""
        with path.open("rb") as file:
            cursor = Cursor(content := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        self._path, self._version, self._tensors = path, cursor.number("I"), cursor.number("Q")
        self._values: dict[str, bytes] = {}  # each starts with its type
        self._alignment = 32
        for _ in range(cursor.number("Q")):
            key, start = cursor.text(), cursor.at
            value, self._values[key] = cursor.value(cursor.number("I")), content[start : cursor.at]
            self._alignment = value if key == "general.alignment" else self._alignment
        start = cursor.at
        for _ in range(self._tensors):
            cursor.text()
            axes = cursor.number("I")
            cursor.at += 8 * axes + 4 + 8  # its shape, its type and its offset
        self._index, self._data = content[start : cursor.at], cursor.at + -cursor.at % self._alignment

    def write(self, destination: Path, changes: Mapping[str, Any], *, with_tensors: bool = True) -> None:
        """`changes` has each key's new value, and None for a key to drop."""
        values = self._values | {key: x is not None and self._encoded(key, x) for key, x in changes.items()}
        entries = [_text(key) + value for key, value in values.items() if value]
        counts = struct.pack("<IQQ", self._version, self._tensors if with_tensors else 0, len(entries))
        with destination.open("wb") as new, self._path.open("rb") as old:
            new.write(MAGIC + counts + b"".join(entries) + (self._index if with_tensors else b""))
            new.write(bytes(-new.tell() % self._alignment))
            if with_tensors:
                old.seek(self._data)
                shutil.copyfileobj(old, new, 1 << 24)
        shutil.copymode(self._path, destination)

    def _encoded(self, key: str, value: Any) -> bytes:
        """In the type that the key has, as llama.cpp insists on it."""
        old = self._values.get(key)
        kind = struct.unpack_from("<I", old)[0] if old else _TYPES[type(value)]
        if kind != ARRAY:
            return struct.pack("<I", kind) + _single(kind, value)
        inner = struct.unpack_from("<I", old, 4)[0] if old else _TYPES[type(value[0])]
        return struct.pack("<IIQ", ARRAY, inner, len(value)) + b"".join(_single(inner, each) for each in value)


def _single(kind: int, value: Any) -> bytes:
    return _text(value) if kind == STRING else struct.pack(f"<{NUMBERS[kind]}", value)


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(encoded := text.encode())) + encoded
