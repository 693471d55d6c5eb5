"""What a server's requests are held to: the work of the reference's tokenizer and template, kept in a golden."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.core.inputs import Conversation, Prompt
from harness.golden.golden import Golden
from harness.golden.noise import BLOCK_NOISES
from harness.golden.parts import Part
from harness.instances.server.answers import Description, Messages
from harness.instances.server.client import ServerClient
from harness.tokenizer.dates import Dated

# The groups of the entries that this part adds to a golden.
CHAT, ENDING, FIRST, LONG_TEXT, PROSE = "chat", "ending", "first", "long text", "prose"


_MOST_OWN_CONVERSATIONS = 8  # of the others, only the rendering is checked
STORY = (
    "The harbour town of Velmar lies where the river Oss meets the sea. Its oldest building is the lighthouse, which "
    "Marta Ilves designed in 1871 after a storm sank nine fishing boats. The lighthouse is 42 metres tall, and its "
    "lamp can be seen from the island of Korr. Every spring the town holds a market on the north pier, where farmers "
    "sell cheese, honey and wool. The mayor, Tomas Brandt, opened a new library last year, next to the railway "
    "station. It has twelve thousand books, a reading room for children, and a map of the coast drawn by hand. Most "
    "visitors arrive by train in the morning, walk along the river to the old bridge, and take the ferry to the island "
    "in the afternoon. In winter the ferry runs only on Sundays, because the wind is too strong. The school has four "
    "teachers and ninety pupils, who learn to sail before they learn to drive. The baker, Ines Falk, is known for a "
    "dark bread with seeds, which she bakes before dawn."
)
SENTENCES = re.findall(r"\S[^.]*\.", STORY)


def _tool(name: str = "look_up_capital", description: str = "Gives the capital of a country.", *more: str) -> Any:
    properties = {key: {"type": "string", "description": "Its name."} for key in ("country", *more)}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOL = _tool()
# Each makes a prompt longer than `TOOL` does, if that part of a request's tools reaches the model.
LONGER_TOOLS = {
    "their names": [_tool("look_up_the_capital_city_of_any_country_on_earth")],
    "their descriptions": [_tool(description="Gives the capital of a country, as it is spelled on English maps.")],
    "their parameters": [_tool("look_up_capital", "Gives the capital of a country.", "continent", "language")],
    "more than the first": [TOOL, _tool("look_up_flag")],
}


@dataclass(frozen=True)
class Sample:
    text: str
    ids: list[list[int]]  # transformers' first. tokenizer.json's are as right, where the two differ.


@dataclass(frozen=True)
class Rendering:
    """A conversation, as the reference's template writes it."""

    entry: str  # none for one that is only rendered
    messages: Messages
    today: Sample  # a template that writes the date has the fixed day here
    another_day: Sample | None  # for such a template, to show which of the ids are the date's
    dated: Dated | None = None


@dataclass(frozen=True)
class Spelling:
    """An entry's prompt and target as one text."""

    text: str
    starts: list[int]  # where each token of the target starts, and then where the last one ends
    is_exact: list[bool]  # for each token of the target, whether the text before it is cut into the entry's own ids

    def before(self, step: int) -> str | None:
        return self.text[: self.starts[step]] if self.is_exact[step] else None


@dataclass(frozen=True, kw_only=True)
class RequestTexts:
    """What the reference's tokenizer and template make of texts. It is empty for a seeded model."""

    texts: list[Sample] = field(default_factory=list)
    chats: list[Rendering] = field(default_factory=list)
    spellings: dict[str, Spelling] = field(default_factory=dict)  # by entry
    pieces: dict[int, str] = field(default_factory=dict)  # the text of each id that the entries name
    added: list[int] = field(default_factory=list)  # the special and added ones among those, which servers may hide
    start_token: str = ""
    adds_start: bool = False  # whether the tokenizer puts it before every text
    longest: int | None = None  # the most tokens that the model takes
    template: str = ""  # the reference's own
    writes_tools: bool = False  # whether that puts a request's tools into the prompt
    writes_of_tools: list[str] = field(default_factory=list)  # and which of `LONGER_TOOLS` it writes at more length

    def piece(self, token: int) -> str:
        return self.pieces.get(token, f"<id {token}>")


REQUEST_TEXTS = Part[RequestTexts](
    "requests",
    RequestTexts,
    wanted_by=ServerClient,
    applies=lambda golden, _: golden.facts.task == "decoder",
    with_entries=True,
    noises=BLOCK_NOISES,
)


def asked_for_numbers(prompts: Sequence[Prompt]) -> dict[str, Conversation]:
    """The user's conversations whose answers a server's are held to, by entry. Each has only one right rendering."""
    own = {f"prompt {n}": x for n, x in enumerate(prompts, 1) if isinstance(x, Conversation)}
    names = [
        name
        for name, x in own.items()
        if x.is_plain and x.messages[-1]["role"] != "assistant" and all(y["role"] != "developer" for y in x.messages)
    ]
    return {name: own[name] for name in names[:_MOST_OWN_CONVERSATIONS]}


def has_words(golden: Golden, _: object) -> bool:
    """Whether the reference is a decoder that knows words, as no seeded model does."""
    return golden.facts.task == "decoder" and not golden.is_seeded


def texts_in(golden: Golden) -> RequestTexts:
    return golden.part(REQUEST_TEXTS) or RequestTexts()


def chats_for(texts: RequestTexts, server: Description) -> list[Rendering]:
    """The conversations to ask. The long one is left out where it does not fit the server's context."""
    return [x for x in texts.chats if x.entry or len(x.today.ids[0]) < (server.context or math.inf)]
