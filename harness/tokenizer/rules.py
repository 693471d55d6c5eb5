"""transformers 5 can drop rules from a tokenizer as it saves it. A fine-tune gets them back from its base."""

from pathlib import Path
from typing import Any

from harness.support.files import read_table

TOKENIZER_JSON = "tokenizer.json"
_RULES = ("normalizer", "pre_tokenizer")


def was_resaved(folder: Path) -> bool:
    return "backend" in _config_in(folder)  # a key that only transformers 5 writes


def shares_a_vocabulary(own: Path, base: Path) -> bool:
    """Whether they have the same tokens, apart from those that were added."""
    files = [folder / TOKENIZER_JSON for folder in (own, base)]
    return all(map(Path.exists, files)) and _words(read_table(files[0])) == _words(read_table(files[1]))


def has_more_than(own: Path, base: Path) -> bool:
    """Whether it has a chat template, added tokens or an EOS token of its own."""
    template = _template_in(own)
    tokens = [
        ({x["content"] for x in read_table(folder / TOKENIZER_JSON)["added_tokens"]}, _end_token_in(folder))
        for folder in (own, base)
    ]
    return bool(template and template != _template_in(base)) or tokens[0] != tokens[1]


def with_rules_of(base: Path, own: Path) -> dict[str, Any]:
    """The fine-tune's tokenizer.json, with the base's rules."""
    rules = read_table(base / TOKENIZER_JSON)
    return read_table(own / TOKENIZER_JSON) | {key: rules.get(key) for key in _RULES}


def _words(tokenizer: dict[str, Any]) -> list[Any]:
    vocabulary = tokenizer["model"]["vocab"]
    return (
        sorted(vocabulary, key=vocabulary.__getitem__) if isinstance(vocabulary, dict) else [x[0] for x in vocabulary]
    )


def _config_in(folder: Path) -> dict[str, Any]:
    return read_table(file) if (file := folder / "tokenizer_config.json").exists() else {}


def _template_in(folder: Path) -> Any:
    file = folder / "chat_template.jinja"
    return file.read_text(encoding="utf-8") if file.exists() else _config_in(folder).get("chat_template")


def _end_token_in(folder: Path) -> Any:
    token = _config_in(folder).get("eos_token")
    return token["content"] if isinstance(token, dict) else token
