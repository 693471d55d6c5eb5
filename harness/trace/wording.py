"""What a server's requests are held to: the work of the reference's tokenizer and template, kept in a golden."""

from dataclasses import dataclass, field
from typing import Any

UNREADABLE = "\ufffd"  # what a token decodes to if it is part of a character
# The groups of a golden's entries that only servers are asked.
CHAT, ENDING, FIRST, LONG_TEXT = SERVED_GROUPS = ("chat", "ending", "first", "long text")

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Sample:
    text: str
    ids: list[list[int]]  # transformers' first. tokenizer.json's are as right, where the two differ.


@dataclass(frozen=True)
class Rendering:
    """A conversation, as the reference's template writes it."""

    entry: str
    messages: Messages
    today: Sample
    another_day: Sample | None  # for a template that writes the date


@dataclass(frozen=True)
class Spelling:
    """An entry's prompt and target as one text."""

    text: str
    starts: list[int]  # where each token of the target starts, and then where the last one ends
    is_exact: list[bool]  # for each token of the target, whether the text before it is cut into the entry's own ids

    def before(self, step: int) -> str | None:
        return self.text[: self.starts[step]] if self.is_exact[step] else None


@dataclass(frozen=True, kw_only=True)
class Wording:
    """It is empty in a golden that was recorded for no server, and for a seeded model."""

    texts: list[Sample] = field(default_factory=list)
    chats: list[Rendering] = field(default_factory=list)
    spellings: dict[str, Spelling] = field(default_factory=dict)  # by entry
    pieces: dict[int, str] = field(default_factory=dict)  # the text of each id that the entries name
    added: list[int] = field(default_factory=list)  # the special and added ones among those, which servers may hide
    start_token: str = ""
    adds_start: bool = False  # whether the tokenizer puts it before every text
    longest: int | None = None  # the most tokens that the model takes

    def piece(self, token: int) -> str:
        return self.pieces.get(token, f"<id {token}>")


def wording_from(stored: dict[str, Any]) -> Wording:
    chats = [
        Rendering(x["entry"], x["messages"], Sample(**x["today"]), x["another_day"] and Sample(**x["another_day"]))
        for x in stored["chats"]
    ]
    parts: dict[str, Any] = {
        "texts": [Sample(**text) for text in stored["texts"]],
        "chats": chats,
        "spellings": {name: Spelling(**spelling) for name, spelling in stored["spellings"].items()},
        "pieces": {int(token): piece for token, piece in stored["pieces"].items()},
    }
    return Wording(**stored | parts)
