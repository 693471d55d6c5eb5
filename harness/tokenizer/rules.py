"""transformers 5 can drop rules from a tokenizer as it saves it. A fine-tune gets them back from its base."""

import operator
from pathlib import Path
from typing import Any

from harness.support.files import read_table

TOKENIZER_JSON = "tokenizer.json"
_RULES = ("normalizer", "pre_tokenizer")
_SHARED_TOKENS = 0.9  # of the base's, at the same ids. Unrelated vocabularies share little more than their bytes.


def was_resaved(folder: Path) -> bool:
    return "backend" in _config_in(folder)  # a key that only transformers 5 writes


def shares_a_vocabulary(own: Path, base: Path) -> bool:
    """Whether they have the same tokens, apart from those that were added, and reserved ones that were renamed."""
    if not all((folder / TOKENIZER_JSON).exists() for folder in (own, base)):
        return False
    first, second = _words_in(own), _words_in(base)
    return sum(map(operator.eq, first, second)) >= _SHARED_TOKENS * len(second)


def has_more_than(own: Path, base: Path) -> bool:
    """Whether it has a chat template or tokens of its own, or adds other tokens to a text."""
    template = _template_in(own)
    return bool(template and template != _template_in(base)) or _tokens_in(own) != _tokens_in(base)


def with_rules_of(base: Path, own: Path) -> dict[str, Any]:
    """The fine-tune's tokenizer.json, with the base's rules."""
    rules = read_table(base / TOKENIZER_JSON)
    return read_table(own / TOKENIZER_JSON) | {key: rules.get(key) for key in _RULES}


def _tokens_in(folder: Path) -> tuple[object, ...]:
    import tokenizers

    tokenizer, config = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_JSON)), _config_in(folder)
    tokenizer.no_padding()
    roles = [x["content"] if isinstance(x, dict) else x for x in map(config.get, ("bos_token", "eos_token"))]
    return tokenizer.get_vocab(), roles, tokenizer.encode("").ids


def _words_in(folder: Path) -> list[Any]:
    vocabulary = read_table(folder / TOKENIZER_JSON)["model"]["vocab"]
    return (
        sorted(vocabulary, key=vocabulary.__getitem__) if isinstance(vocabulary, dict) else [x[0] for x in vocabulary]
    )


def _config_in(folder: Path) -> dict[str, Any]:
    return read_table(file) if (file := folder / "tokenizer_config.json").exists() else {}


def _template_in(folder: Path) -> Any:
    file = folder / "chat_template.jinja"
    return file.read_text(encoding="utf-8") if file.exists() else _config_in(folder).get("chat_template")
