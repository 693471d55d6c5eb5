"""The built-in prompts, and prompts from a user's file."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from harness.case.reading import MOST_FILE_BYTES, TOO_DEEP, read_text, too_deep
from harness.case.schema import parse_prompt
from harness.core.inputs import Conversation, Prompt
from harness.support.errors import HarnessError

MOST_PROMPTS = 10_000
MOST_PROMPT_CHARACTERS = 1_000_000
_DELIMITERS = ",;\t|"
_HEADING = re.compile(rf'(?:^|[{_DELIMITERS}]) *"? *prompt *"? *(?:$|[{_DELIMITERS}])', re.I)
_MOST_TITLE_LINES = 20
_OF_A_REQUEST = ("messages", "system", "tools", "documents", "response_format")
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


class PromptRow(NamedTuple):
    prompt: Prompt
    expected: str | None = None  # the output that the user wants, which no golden depends on


def read_rows(path: Path) -> list[PromptRow]:
    readers = {".txt": _lines, ".jsonl": _json_lines, ".csv": _rows, ".tsv": _rows}
    if not path.exists():
        raise HarnessError(f"{path}: No such file. Prompts come in a file: {', '.join(readers)}.")
    if (reader := readers.get(path.suffix.lower())) is None:
        raise HarnessError(f"{path}: prompts come as {', '.join(readers)}. Rename or convert the file.")
    rows = [
        row
        for row in reader(_without_fence(read_text(path)), path)
        if not isinstance(row.prompt, str) or row.prompt.strip()
    ]
    if not rows:
        raise HarnessError(f"{path} has no prompts.")
    return rows


def audio_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := sorted(x for x in path.iterdir() if x.suffix.lower() in AUDIO and not x.name.startswith("."))):
        raise HarnessError(f"{path} has no audio files: {', '.join(AUDIO)}.")
    return files


def check_size(prompts: list[Prompt], source: object) -> None:
    if len(prompts) > MOST_PROMPTS:
        raise HarnessError(f"{source} has {len(prompts):,} prompts; the limit is {MOST_PROMPTS:,}. Take a sample.")
    for number, prompt in enumerate(prompts, 1):
        if _characters(prompt) > MOST_PROMPT_CHARACTERS:
            raise HarnessError(f"{source}: prompt {number} has over {MOST_PROMPT_CHARACTERS:,} characters.")


def _without_fence(text: str) -> str:
    """A file that was copied from a chat or a page may stand in a Markdown fence. Its lines keep their numbers."""
    fenced = re.fullmatch(r"(\s*)(```+|~~~+)[\w-]* *(\n.*\n) *\2\s*", text, re.S)
    return fenced[1] + fenced[3] if fenced else text


def _lines(text: str, _: Path) -> Iterator[PromptRow]:
    return (PromptRow(line.strip()) for line in text.split("\n") if not re.fullmatch(r"\s*(```+|~~~+)[\w-]*\s*", line))


def _characters(prompt: Prompt) -> int:
    if isinstance(prompt, Conversation):
        return sum(len(str(value)) for part in (*prompt.messages, prompt.options) for value in part.values())
    return len(prompt) if isinstance(prompt, str) else sum(map(len, prompt.values()))


def _json_lines(text: str, path: Path) -> Iterator[PromptRow]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            if too_deep(value := json.loads(line)):
                raise RecursionError
        except RecursionError:
            raise HarnessError(f"{path}, line {number} {TOO_DEEP}.") from None
        except ValueError as error:
            raise HarnessError(f"{path}, line {number}: not JSON ({error}). Write one value a line.") from error
        try:
            yield _row_of(value)
        except ValueError as error:
            ending = "" if str(error).endswith((".", "?")) else "."
            raise HarnessError(f"{path}, line {number}: {error}{ending}") from error


def _row_of(value: Any) -> PromptRow:
    """Raises ValueError."""
    if not isinstance(value, dict):
        return PromptRow(value if isinstance(value, str) else parse_prompt(value))
    keys = [key.strip().lower() for key in value]
    for key in (key for key in keys if keys.count(key) > 1):
        raise ValueError(f"two keys are spelled `{key}`. Keep one")
    row = dict(zip(keys, value.values(), strict=True))
    row.pop("id", None)  # it only names the row
    expected = None if (given := row.pop("expected", None)) is None else str(given)
    if not row.keys() & {"prompt", "messages", "text_pair"}:
        raise ValueError('write a string, a pair of strings, or an object with a "prompt" string or with "messages"')
    if "prompt" not in row:
        return PromptRow(parse_prompt(row), expected)
    prompt = row.pop("prompt")
    if isinstance(prompt, str) and "text_pair" in row:
        return PromptRow(parse_prompt(row | {"text": prompt}), expected)
    if isinstance(prompt, list) and row and "messages" not in row:
        return PromptRow(parse_prompt(row | {"messages": prompt}), expected)
    for key in row:
        raise ValueError(f'the key {key!r} would not be used. Remove it. A request has "messages" in place of "prompt"')
    return PromptRow(prompt if isinstance(prompt, str) else parse_prompt(prompt), expected)


def _rows(text: str, path: Path) -> Iterator[PromptRow]:
    lines = io.StringIO(text).readlines()
    # What stands above the headings is a title, or Excel's `sep=` line.
    found = (number for number, line in enumerate(lines[:_MOST_TITLE_LINES]) if _HEADING.search(line.rstrip("\n")))
    if (start := next(found, None)) is None:
        raise HarnessError(f"{path}: no row of headings names a column `prompt`. Add one.")
    csv.field_size_limit(MOST_FILE_BYTES)
    reader = csv.reader(lines[start:], delimiter=_delimiter(lines, start, path), strict=True, skipinitialspace=True)
    try:
        header = [cell.strip().lower() for cell in next(reader)]
        if header.count("prompt") != 1:
            raise csv.Error("the headings must name one column `prompt`, with one kind of separator between them")
        for name in (name for name in header if name in _OF_A_REQUEST):
            raise csv.Error(f"the column `{name}` would not be used. Write conversations in a .jsonl file")
        column = header.index("prompt")
        for row in (row for row in reader if any(cell.strip() for cell in row)):
            headings = [cell.strip().lower() for cell in row]
            if any(row[len(header) :]) or len(row) <= column:
                raise csv.Error(f"{len(row)} cells under {len(header)} headings. Quote text that has a separator in it")
            if "prompt" in headings and headings[column] != "prompt" and sum(map(bool, header)) == 1:
                raise csv.Error("this may be the row of headings, and the one above a title. Remove one of them")
            if headings != header or len(header) == 1:  # joined files repeat their headings
                cells = dict(zip(header, row, strict=False))
                paired = "text_pair" in header and row[column].strip()
                if paired and not cells.get("text_pair", "").strip():
                    raise csv.Error("its `text_pair` is empty")
                prompt = parse_prompt([row[column], cells["text_pair"]]) if paired else row[column]
                yield PromptRow(prompt, cells.get("expected") or None)
    except csv.Error as error:
        raise HarnessError(f"{path}, line {start + reader.line_num}: {error}.") from error


def _delimiter(lines: list[str], start: int, path: Path) -> str:
    """The delimiter, judged by the headings alone: prompts are full of commas and quotes."""
    if stated := re.match(rf'"?sep=([{_DELIMITERS}])', lines[0], re.I):
        return stated[1]
    try:
        # A separator that touches the `prompt` heading is the table's; others may be part of a heading.
        heading = _HEADING.search(lines[start].rstrip("\n"))
        return csv.Sniffer().sniff(heading[0] if heading else "", _DELIMITERS).delimiter
    except csv.Error:
        return "\t" if path.suffix.lower() == ".tsv" else ","  # there is one column
