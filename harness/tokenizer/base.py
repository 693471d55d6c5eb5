"""The tokenizers that can be held to the reference's. Each takes a path."""

from collections.abc import Callable, Iterable
from pathlib import Path

import tokenizers

from harness.core.finding import Finding, not_examined
from harness.core.inputs import Prompt
from harness.protocol import Unsupported
from harness.support.errors import HarnessError
from harness.support.files import read_json
from harness.tokenizer.tables import Original, configured_items, form_of, tokenizer_json_items
from harness.tokenizer.tokenizing import load_tokenizer, tokenize


class Tokenizer:
    # None for what the artifact does not decide. An empty string where it should, and names none.
    chat_template: str | None = None
    start_token: str | None = None
    end_token: str | None = None
    hint = ""  # what in the artifact decides how text is cut
    folder: Path | None = None  # where transformers finds a tokenizer_config.json, which can overrule `encode`
    unread_file: Path | None = None  # a tokenizer.json whose rules `encode` may replace by transformers' own
    may_be_resaved = False  # transformers may have written it, so it may cut text as transformers does

    def __init__(self, path: Path) -> None:
        """Raises `Unsupported` where the artifact has no tokenizer."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """A special token that is spelled out in the text becomes that token."""
        raise NotImplementedError

    def encode_prompts(self, prompts: list[Prompt], source: str | None, target: str | None) -> list[list[int]] | None:
        """The ids as a golden has them, with a template and language tokens. None where it cannot add those."""
        return None

    def is_known_to_differ(self, text: str) -> bool:
        """Whether the engine cuts such text otherwise with any artifact. `items` then lists that as out of scope."""
        return False

    def items(self, reference: Original) -> Iterable[Finding]:
        """Its tables, each held to the reference's."""
        return []


class TransformersTokenizer(Tokenizer):
    """A folder's tokenizer, as this environment's transformers loads it."""

    may_be_resaved = True

    def __init__(self, path: Path) -> None:
        self._tokenizer = load_tokenizer(str(path))
        self.unread_file = file if (file := path / "tokenizer.json").exists() else None
        template = getattr(self._tokenizer, "chat_template", None)
        self.chat_template = template if isinstance(template, str) else None if template else ""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=add_special_tokens).input_ids)

    def encode_prompts(self, prompts: list[Prompt], source: str | None, target: str | None) -> list[list[int]]:
        return tokenize(self._tokenizer, prompts, source, target)

    def items(self, reference: Original) -> Iterable[Finding]:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if self._tokenizer.chat_template != reference.loaded.chat_template and self.chat_template is None:
            yield not_examined("the chat template", "it is several, which are not the reference's")
        yield from configured_items(self._tokenizer, reference)
        yield from () if backend is None else tokenizer_json_items(form_of(backend, as_called=True), reference)


class TokenizerFiles(Tokenizer):
    """Hugging Face's files, which `find` gives by name."""

    def __init__(self, find: Callable[[str], Path | None]) -> None:
        if not (file := find("tokenizer.json")):
            raise Unsupported("there is no tokenizer.json beside the model")
        self._tokenizer = tokenizers.Tokenizer.from_file(str(file))
        self._form = form_of(self._tokenizer)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if config := find("tokenizer_config.json"):
            self.folder, template = config.parent, read_json(config).get("chat_template", "")
            named = {x.get("name"): x.get("template") for x in template} if isinstance(template, list) else {}
            self.chat_template = template if isinstance(template, str) else named.get("default")
        if file := find("chat_template.jinja"):
            self.chat_template = file.read_text(encoding="utf-8")

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def items(self, reference: Original) -> Iterable[Finding]:
        yield from tokenizer_json_items(self._form, reference)
        if self.folder:
            try:
                yield from configured_items(load_tokenizer(str(self.folder)), reference)
            except HarnessError as error:
                yield not_examined("tokenizer_config.json", str(error).rstrip("."))


class CopiedTokenizer(TokenizerFiles):
    """Files that a user has put into a folder whose engine reads none of them. Only those that are there count."""

    may_be_resaved = True

    def __init__(self, path: Path) -> None:
        super().__init__(lambda name: path / name if (path / name).exists() else None)
        self.chat_template = self.chat_template or None


class TemplateAlone(Tokenizer):
    """A server's chat template, whose tokens are checked by asking the server."""

    def __init__(self, template: str) -> None:
        self.chat_template = template
