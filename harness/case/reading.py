"""Reads a user's text files, within the limits on size and nesting."""

import io
import re
import tomllib
from pathlib import Path
from typing import Any

from harness.support.errors import HarnessError
from harness.support.files import refuse_impostor

MOST_FILE_BYTES = 16 << 20
MOST_DEPTH = 32
TOO_DEEP = f"is nested more than {MOST_DEPTH} levels deep, which is the limit"

# tomllib's time grows with the square of a key's parts, so such a key has to be found before parsing.
_ENDLESS_KEY = re.compile(
    r"""(?:^|[\[{,])[ \t]*+(?:(?:[\w-]++|"[^"\n]{0,99}+"|'[^'\n]{0,99}+')[ \t]*+\.[ \t]*+){500}""", re.M
)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_FILE_BYTES + 1)
        if len(content) > MOST_FILE_BYTES:
            raise HarnessError(f"{path} has more than {MOST_FILE_BYTES:,} bytes, which is the limit. Split it.")
        if path.is_file():
            refuse_impostor(path)
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except OSError as error:
        raise HarnessError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise HarnessError(f"{path}, line {line}: the file is not UTF-8. Save it as UTF-8.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise HarnessError(f"{path}, line {line}: a NUL character, so this is not UTF-8 text. Save it as UTF-8.")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        if not _ENDLESS_KEY.search(text) and not too_deep(values := tomllib.loads(text)):
            return values
    except RecursionError:
        pass
    except ValueError as error:
        raise HarnessError(f"{path} is not valid TOML: {error}.") from error
    raise HarnessError(f"{path} {TOO_DEEP}.")


def too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return depth >= MOST_DEPTH or any(too_deep(each, depth + 1) for each in inner)
