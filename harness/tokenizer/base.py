"""The tokenizers that can be held to the reference's. Each takes a path."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from harness.core.finding import Finding, not_examined, out_of_scope
from harness.core.inputs import Prompt
from harness.golden.declared import NAMED_TEMPLATES
from harness.protocol import Unsupported
from harness.support.errors import HarnessError
from harness.support.files import read_json
from harness.tokenizer.tables import Original, configured_items, form_of, tokenizer_json_items
from harness.tokenizer.tokenizing import load_tokenizer, tokenize

DEFAULT, FOR_TOOLS = "default", "tool_use"  # among a tokenizer's templates


def templates_of(tokenizer: Any) -> dict[str, str]:
    """The chat templates of one of transformers' tokenizers, by name."""
    template = getattr(tokenizer, "chat_template", None) or {}
    return {DEFAULT: template} if isinstance(template, str) else dict(template)


class Tokenizer:
    # None for what the artifact does not decide. An empty string where it should, and names none.
    chat_template: str | None = None
    named_templates: Mapping[str, str] | None = None  # its others, such as `tool_use`
    gives_its_template_every_token = True  # and not only `bos_token` and `eos_token`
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
        self.named_templates = templates_of(self._tokenizer)
        self.chat_template = self.named_templates.pop(DEFAULT, "")

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=add_special_tokens).input_ids)

    def encode_prompts(self, prompts: list[Prompt], source: str | None, target: str | None) -> list[list[int]]:
        return tokenize(self._tokenizer, prompts, source, target)

    def items(self, reference: Original) -> Iterable[Finding]:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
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
        named = {}
        if config := find("tokenizer_config.json"):
            self.folder, template = config.parent, read_json(config).get("chat_template") or ""
            named = {x["name"]: x["template"] for x in template} if isinstance(template, list) else {DEFAULT: template}
        files = {x.stem: x for x in folder.glob("*.jinja")} if (folder := find(NAMED_TEMPLATES)) else {}
        files |= {DEFAULT: file} if (file := find("chat_template.jinja")) else {}
        named = {
            name: file.read_text(encoding="utf-8") for name, file in files.items()
        } or named  # as transformers does
        self.chat_template, self.named_templates = named.pop(DEFAULT, "" if named else None), named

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

    def items(self, reference: Original) -> Iterable[Finding]:
        yield from super().items(reference)
        if reference.loaded.chat_template and not self.chat_template:
            yield out_of_scope("the chat template", "the folder has none, so your code has to take the reference's")


class TemplateAlone(Tokenizer):
    """A server's chat template, whose tokens are checked by asking the server."""

    def __init__(self, template: str) -> None:
        self.chat_template = template
