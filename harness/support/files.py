"""Writing files so that a kill or a full disk leaves the old one whole."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.support.errors import HarnessError

_IMPOSTORS: dict[tuple[bytes, ...], str] = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the file itself. Run: git lfs pull",
    (b"pk\x03\x04",): "a zip archive, as PyTorch checkpoints and Excel workbooks are. Unpack, convert or export it.",
    (b"\x1f\x8b",): "a gzip archive. Unpack it.",
    (b"<!doctype html", b"<html"): "a web page. Download the file itself, not the page that shows it.",
}


def write_atomically(path: Path, content: bytes | str, *, durable: bool = True) -> None:
    """A file that is not `durable` is whole for other processes, and need not outlast a power cut."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise HarnessError(f"Cannot write {path}: {error.strerror}.") from error


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    write_atomically(path, json.dumps(value), durable=durable)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except RecursionError as error:
        raise HarnessError(f"{path} is nested too deeply to be read.") from error
    except ValueError as error:
        refuse_impostor(path)
        raise HarnessError(f"{path} is not valid JSON: {error}.") from error


def read_table(path: Path) -> dict[str, Any]:
    if not isinstance(table := read_json(path), dict):
        raise HarnessError(f"{path} is not a JSON object. Copy it again.")
    return table


def refuse_impostor(path: Path) -> None:
    """Raises where a copy or a download has left something else under the file's name."""
    with path.open("rb") as file:
        start = file.read(64).lstrip().lower()
    for signatures, problem in _IMPOSTORS.items():
        if start.startswith(signatures):
            raise HarnessError(f"{path} is {problem}")


def digest(value: Any) -> str:
    """A name for a JSON value that does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def stamp(paths: Iterable[Path]) -> str:
    """Changes whenever one of the files is written or replaced, and costs no reading."""
    stats = [(str(path), path.stat()) for path in paths if path.exists()]
    return digest([(path, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in stats])
