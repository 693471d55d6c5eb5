"""How a long answer has fared."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class WrongToken:
    at: int
    got: str | None  # none where the answer ended there
    wanted: str
    behind: float  # nats
    passes_over_a_repeat: bool = False  # the better token has occurred before


@dataclass(frozen=True, kw_only=True)
class Score:
    tokens: int  # in the answer
    scored: int  # of those. It stops at what a text cannot show, such as a broken character.
    wrong: list[WrongToken] = field(default_factory=list)
