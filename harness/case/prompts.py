"""The built-in prompts, and prompts from a user's file."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path

from harness.case.schema import Prompt, parse_prompt
from harness.errors import HarnessError

MOST_FILE_BYTES = 16 << 20
MOST_PROMPTS = 10_000
MOST_PROMPT_CHARACTERS = 1_000_000
AUDIO = (".wav", ".flac", ".mp3", ".ogg")

# Short and long, questions and continuations, code, digits and other scripts. Every golden that
# uses them goes stale if they change.
BUILT_IN = (
    "Who is president of united states?",
    "Translate English to German: The old bridge was closed for repairs, so we took the ferry.",
    "Once upon a time",
    "Answer step by step: a crate holds 24 bottles. How many bottles are in 7 crates?",
    "def mean(values):\n    return",
    "Summarize: The council met on Tuesday to discuss the harbour. Fishermen want a deeper channel, "
    "residents fear the noise of dredging, and the mayor has put the vote off until the spring.",
    "Écris une phrase sur la neige à Zürich, puis traduis 雪 et снег.",
    "Write a short review of a restaurant that serves only soup.",
)


def read_text(path: Path) -> str:
    try:
        if (size := path.stat().st_size) > MOST_FILE_BYTES:
            raise HarnessError(f"{path} has {size:,} bytes; the limit is {MOST_FILE_BYTES:,}. Split it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise HarnessError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise HarnessError(f"{path}, line {line}: the file is not UTF-8. Save it as UTF-8.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise HarnessError(f"{path}, line {line}: a NUL character, so this is not UTF-8 text. Save it as UTF-8.")
    return text


def read_prompts(path: Path) -> list[Prompt]:
    readers = {".txt": _lines, ".jsonl": _json_lines, ".csv": _rows}
    if (reader := readers.get(path.suffix.lower())) is None:
        raise HarnessError(f"{path}: prompts come as {', '.join(readers)}. Rename or convert the file.")
    prompts = [prompt for prompt in reader(read_text(path), path) if not isinstance(prompt, str) or prompt.strip()]
    if not prompts:
        raise HarnessError(f"{path} has no prompts.")
    return prompts


def check_size(prompts: list[Prompt], source: object) -> None:
    if len(prompts) > MOST_PROMPTS:
        raise HarnessError(f"{source} has {len(prompts):,} prompts; the limit is {MOST_PROMPTS:,}. Take a sample.")
    for number, prompt in enumerate(prompts, 1):
        if (
            len(prompt) if isinstance(prompt, str) else sum(len(x["content"]) for x in prompt)
        ) > MOST_PROMPT_CHARACTERS:
            raise HarnessError(f"{source}: prompt {number} has over {MOST_PROMPT_CHARACTERS:,} characters.")


def _lines(text: str, _: Path) -> Iterator[str]:
    return (line.strip() for line in text.split("\n"))


def _json_lines(text: str, path: Path) -> Iterator[Prompt]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except ValueError as error:
            raise HarnessError(f"{path}, line {number}: not JSON ({error}). Write one value a line.") from error
        prompt = value.get("prompt", value) if isinstance(value, dict) else value
        try:
            yield prompt if isinstance(prompt, str) else parse_prompt(prompt)
        except ValueError as error:
            raise HarnessError(
                f'{path}, line {number}: write a string, or an object with a "prompt" string or with "messages", '
                'each with a "role" and a "content".'
            ) from error


def _rows(text: str, path: Path) -> Iterator[str]:
    csv.field_size_limit(MOST_FILE_BYTES)
    reader = csv.reader(io.StringIO(text), strict=True, skipinitialspace=True)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        header = [cell.strip().lower() for cell in next(rows, ["prompt"])]
        if header.count("prompt") != 1:
            raise csv.Error("the first row must name one column `prompt`, with commas between the columns")
        for row in rows:
            if any(row[len(header) :]) or len(row) <= header.index("prompt"):
                raise csv.Error(f"{len(row)} cells under {len(header)} headings. Quote text that has commas")
            yield row[header.index("prompt")]
    except csv.Error as error:
        raise HarnessError(f"{path}, line {reader.line_num}: {error}.") from error
