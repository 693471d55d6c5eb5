"""Words in messages: plurals, sizes, quoting, and what a mistyped one may have meant."""

import difflib
import importlib.metadata
import itertools
import json
import operator
import re
import shlex
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

_PACKAGE = "model-regression-harness"


def nearest(word: str, known: list[str] | tuple[str, ...]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."


def plural(count: int, noun: str) -> str:
    return noun if count == 1 else f"{noun}s"


def sentence(text: str) -> str:
    """With a capital and a full stop. A key's or a program's name keeps its spelling."""
    starts_with_a_name = re.match(r"(?!log-prob)(\S*[._/-]\w|\w+[A-Z])", text)
    return (text if starts_with_a_name else text[:1].upper() + text[1:]).rstrip(".") + "."


def counted(count: int, noun: str) -> str:
    return f"{count} {plural(count, noun)}"


def some_of(texts: Sequence[str], separator: str = ", ", most: int = 3) -> str:
    more = [f"and {len(texts) - most:,} more"] if len(texts) > most else []
    return separator.join([*texts[:most], *more])


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def refusal(model: str, error: Exception) -> str:
    """Why the hub does not give a model, from its client's error."""
    if type(error).__name__ == "GatedRepoError":  # by name, as its module differs between the hub's releases
        return f"{model} is gated. Accept its terms on the hub, and set HF_TOKEN."
    fix = "Check the name, the network and HF_TOKEN."
    said = textwrap.shorten(f"{type(error).__name__}: {error}".partition(". ")[0], 200)
    return f"{model} is not a file or folder here, and the hub does not give it. {fix} ({said})"


def extra_command(extra: str) -> str:
    """It names what this package was installed from, as the package is on no index."""
    found = next(iter(importlib.metadata.distributions(name=_PACKAGE)), None)
    source = json.loads((found and found.read_text("direct_url.json")) or "{}")
    if not source:
        return f'pip install ".[{extra}]", in the harness\'s checkout'
    if "dir_info" in source:
        editable = "--editable " if source["dir_info"].get("editable") else ""
        folder = Path(unquote(urlsplit(source["url"]).path))
        return (
            f"pip install {editable}{shlex.quote(f'{folder}[{extra}]')}"
            if folder != Path.cwd()
            else f'pip install {editable}".[{extra}]"'
        )
    git = source.get("vcs_info")
    url = f"{git['vcs']}+{source['url']}@{git['commit_id']}" if git else source["url"]
    return f"pip install {shlex.quote(f'{_PACKAGE}[{extra}] @ {url}')}"


_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Prompts, names and logs are data: none of their characters may steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """The text with its line breaks shown as text, so that a name or a reason cannot start a line of its own."""
    return re.sub("[\n\u2028\u2029]", lambda match: match[0].encode("unicode_escape").decode(), printable(text))


def common_start(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def in_ranges(numbers: Iterable[int]) -> str:
    """Numbers in order, with each run of four or more as "4 to 9"."""
    runs = itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    texts = ([str(number) for _, number in run] for _, run in runs)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 3 else ", ".join(run) for run in texts)
