"""What a case runs its models on."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from harness.support.files import digest

Prompt = str | list[dict[str, str]] | dict[str, str]  # a text, a conversation, or `text` and `text_pair`


@dataclass(frozen=True, kw_only=True)
class Inputs:
    prompts: list[Prompt]
    own_prompts: bool = True  # false for the built-in ones
    expected: list[str | None] = field(default_factory=list)  # for each prompt, where a file gives any
    audio: list[Path] = field(default_factory=list)
    text: str = ""  # to measure quality on
    source_language: str | None = None
    target_language: str | None = None
    max_new_tokens: int
    long_cap: int
    reaches_cap: bool = False  # the user named `long_cap`, so a probe has to be that long

    @cached_property
    def digest(self) -> str:
        """A digest of those that a golden depends on. A key that is not used is left out, and so stales nothing."""
        optional = {
            "audio": [hashlib.sha256(path.read_bytes()).hexdigest() for path in self.audio],
            "source_language": self.source_language,
            "target_language": self.target_language,
        }
        always = {"prompts": self.prompts, "max_new_tokens": self.max_new_tokens, "long_cap": self.long_cap}
        return digest(always | {key: value for key, value in optional.items() if value})
