"""How the reference's template writes a model's turn, and scripts for a puppet in that style. No family is named."""

import json
from dataclasses import dataclass, field
from typing import Any

from harness.checks.serving.texts import has_words
from harness.core.inputs import Conversation
from harness.golden.parts import Part
from harness.instances.server.answers import Call
from harness.instances.server.client import ServerClient


def tool(name: str, description: str, required: list[str], **types: Any) -> dict[str, Any]:
    """Each parameter is given by its type, or by its schema."""
    properties = {
        key: (x if isinstance(x, dict) else {"type": x}) | {"description": f"Its {key}."} for key, x in types.items()
    }
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


@dataclass(frozen=True, kw_only=True)
class Script:
    """An answer for a puppet to give."""

    name: str  # as it stands in a sentence
    request: str  # a `Conversation` as JSON, with the answer's text at the puppet's distance from its end
    text: str
    tokens: int
    content: str
    reasoning: str
    calls: list[Call]

    @property
    def conversation(self) -> Conversation:
        return Conversation(**json.loads(self.request))


@dataclass(frozen=True, kw_only=True)
class Style:
    takes_tools: bool = False
    writes_calls: bool = False
    calls_in_json: bool = False  # each is an object with the name and the arguments
    before_a_call: str = ""  # up to its name, without white space
    around_a_value: tuple[str, str] = ("", "")  # the end of a tag before it, and the tag after it, where it has such
    after_reasoning: str = ""  # the marker that ends it. It is empty where the template knows of no reasoning.
    markup: list[str] = field(default_factory=list)  # the words that the template adds to a turn
    special: dict[int, str] = field(default_factory=dict)  # the tokens whose text a server may hide
    scripts: list[Script] = field(default_factory=list)


STYLE = Part[Style](
    "style of turns", Style, wanted_by=ServerClient, applies=has_words, takes_weights=False, is_costly=True
)

TOKENS_TO_REASON = 512  # the limit of an answer that starts with reasoning
