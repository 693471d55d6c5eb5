"""A tokenizer's tables as values. No text could try every merge."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from harness.core.finding import Finding, checked, harmless, not_examined, wrong
from harness.support.spelling import common_start, quoted

_DIFFERS = "it differs from the reference's, though not on the texts that were tried"


@dataclass(frozen=True)
class Original:
    """The reference's tokenizer."""

    loaded: Any  # by transformers
    folder: Path
    end_ids: list[int]

    @cached_property
    def forms(self) -> list[dict[str, Any]]:
        """Its tokenizer.json as it was trained, and as transformers would save it."""
        file, backend = self.folder / "tokenizer.json", getattr(self.loaded, "backend_tokenizer", None)
        known = [tokenizers.Tokenizer.from_file(str(file)) if file.exists() else None, backend]
        return [json.loads(tokenizer.to_str()) for tokenizer in known if tokenizer is not None]

    @cached_property
    def added(self) -> dict[int, bool]:
        """Whether each added token is special, by its id."""
        return {int(token): bool(added.special) for token, added in self.loaded.added_tokens_decoder.items()}


def table_item(name: str, own: Sequence[Any], expected: Sequence[Any] | None) -> Finding:
    if expected is None:
        return not_examined(name, "the reference has no such table")
    if list(own) == list(expected):
        return checked(name, "tokenizer")
    at = common_start(own, expected)
    here, there = (quoted(str(table[at])) if at < len(table) else "missing" for table in (own, expected))
    return wrong(name, f"differs from the reference's: entry {at:,} is {here}, and not {there}", "tokenizer", "audit")


def merges_of(form: dict[str, Any]) -> list[str] | None:
    """In the older spelling, with a space between the two halves."""
    merges = form["model"].get("merges")
    return merges and [x if isinstance(x, str) else " ".join(y.replace(" ", "Ġ") for y in x) for x in merges]


def tokenizer_json_items(tokenizer: Any, reference: Original) -> Iterator[Finding]:
    own, forms = json.loads(tokenizer.to_str()), reference.forms
    if merges := merges_of(own):
        yield table_item("tokenizer.json: merges", merges, merges_of(forms[0]) if forms else None)
    for key, value in _sections(own).items():
        name = f"tokenizer.json: {key}"
        if key in ("truncation", "padding", "version"):
            yield harmless(name, "it is only a default of the serving side")
        elif any(value == _sections(form).get(key) for form in forms):
            yield checked(name, "tokenizer")
        else:
            yield not_examined(name, _DIFFERS)


def configured_tokens(loaded: Any, reference: Original) -> Finding:
    """The added tokens as transformers has them, once tokenizer_config.json has had its say."""
    name = "tokenizer_config.json: added_tokens_decoder"
    own, expected = (
        {
            token: (x.content, x.special, x.lstrip, x.rstrip, x.single_word, x.normalized)
            for token, x in each.added_tokens_decoder.items()
        }
        for each in (loaded, reference.loaded)
    )
    return checked(name, "tokenizer") if own == expected else not_examined(name, _DIFFERS)


def _sections(form: dict[str, Any]) -> dict[str, Any]:
    model = {f"model.{key}": value for key, value in form["model"].items() if key != "merges"}
    return {key: value for key, value in form.items() if key != "model"} | model
