"""What an engine gives so that an artifact's own tokenizer can be held to the reference's."""

from collections.abc import Callable
from pathlib import Path

import tokenizers

from harness.protocol import Unsupported
from harness.support.files import read_json


class OwnTokenizer:
    # None for what the artifact does not decide. An empty string where it should, and names none.
    chat_template: str | None = None
    start_token: str | None = None
    end_token: str | None = None
    hint = ""  # what in the artifact decides how text is cut
    folder: Path | None = None  # where transformers finds a tokenizer_config.json, which can overrule `encode`
    may_be_resaved = False  # so that it is right where it cuts text as transformers does with the reference

    def __init__(self, path: Path) -> None:
        """Raises `Unsupported` where the artifact has no tokenizer."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """A special token that is spelled out in the text becomes that token."""
        raise NotImplementedError


class TokenizerFiles(OwnTokenizer):
    """Hugging Face's files, which `find` gives by name."""

    def __init__(self, find: Callable[[str], Path | None]) -> None:
        if not (file := find("tokenizer.json")):
            raise Unsupported("there is no tokenizer.json beside the model")
        self._tokenizer = tokenizers.Tokenizer.from_file(str(file))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if config := find("tokenizer_config.json"):
            self.folder, template = config.parent, read_json(config).get("chat_template", "")
            self.chat_template = template if isinstance(template, str) else None
        if file := find("chat_template.jinja"):
            self.chat_template = file.read_text(encoding="utf-8")

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


class CopiedTokenizer(TokenizerFiles):
    """Files that a user has put into a folder whose engine reads none of them. Only those that are there count."""

    may_be_resaved = True

    def __init__(self, path: Path) -> None:
        super().__init__(lambda name: path / name if (path / name).exists() else None)
        self.chat_template = self.chat_template or None
