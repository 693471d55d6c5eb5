"""What a case runs its models on."""

import base64
import copy
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.support.files import digest

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """A request to OpenAI's chat API, without what says how to decode."""

    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)  # its other keys, such as `tools`

    @property
    def is_plain(self) -> bool:
        """Whether it has only roles and texts."""
        has_texts = all(x.keys() == {"role", "content"} and isinstance(x["content"], str) for x in self.messages)
        return has_texts and not self.options


Prompt = str | Conversation | dict[str, str]  # the last is a pair: `text` and `text_pair`


@dataclass(frozen=True, kw_only=True)
class Inputs:
    prompts: list[Prompt]
    own_prompts: bool = True  # false for the built-in ones
    expected: list[str | None] = field(default_factory=list)  # for each prompt, where a file gives any
    audio: list[Path] = field(default_factory=list)
    image_prompts: list[Conversation] = field(default_factory=list)  # each image is a full path, or a data URL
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
            "images": list(map(_by_content, self.image_prompts)),
            "source_language": self.source_language,
            "target_language": self.target_language,
        }
        always = {
            "prompts": list(map(_as_json, self.prompts)),
            "max_new_tokens": self.max_new_tokens,
            "long_cap": self.long_cap,
        }
        return digest(always | {key: value for key, value in optional.items() if value})


def _as_json(prompt: Prompt) -> object:
    if not isinstance(prompt, Conversation):
        return prompt
    # As a text, since a template writes a tool's keys in their order.
    return prompt.messages if prompt.is_plain else {"request": json.dumps([prompt.messages, prompt.options])}


def about_images(sources: Sequence[str]) -> Conversation:
    """The prompt for images that come without one."""
    parts = [{"type": "image_url", "image_url": {"url": source}} for source in sources]
    return Conversation([{"role": "user", "content": [*parts, {"type": "text", "text": "Describe what you see."}]}])


def image_parts(conversation: Conversation) -> list[dict[str, Any]]:
    lists = [x["content"] for x in conversation.messages if isinstance(x.get("content"), list)]
    return [part["image_url"] for parts in lists for part in parts if part["type"] == "image_url"]


def images_in(prompt: Prompt) -> list[str]:
    return [part["url"] for part in image_parts(prompt)] if isinstance(prompt, Conversation) else []


def with_images(conversation: Conversation, sources: Sequence[str]) -> Conversation:
    """A copy in which its images are these."""
    for part, source in zip(image_parts(conversation := copy.deepcopy(conversation)), sources, strict=True):
        part["url"] = source
    return conversation


def image_bytes(source: str) -> bytes:
    return base64.b64decode(source.partition(",")[2]) if source.startswith("data:") else Path(source).read_bytes()


def _by_content(conversation: Conversation) -> object:
    hashes = [hashlib.sha256(image_bytes(source)).hexdigest() for source in images_in(conversation)]
    return _as_json(with_images(conversation, hashes))
