"""A tokenizer's tables as values. No text could try every merge."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from harness.core.finding import Finding, checked, not_examined, wrong
from harness.golden.declared import longest_text_in, modules_in
from harness.support.spelling import common_start, quoted

_DIFFERS = "it differs from the reference's, though not on the texts that were tried"
_SET_BY_A_CALL = ("truncation", "padding")
_TO_DECODE = "It isn 't x , is it ? One  two.\n\tGrüße, 你好 🙂"


@dataclass(frozen=True)
class Original:
    """The reference's tokenizer."""

    loaded: Any  # by transformers
    folder: Path
    end_ids: list[int]
    longest: float = math.inf  # the most tokens that the model takes
    generates: bool = True  # its output is decoded to text
    has_token_types: bool = False  # its model reads them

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


def tokenizer_json_items(own: dict[str, Any], reference: Original) -> Iterator[Finding]:
    forms = reference.forms
    if merges := merges_of(own):
        yield table_item("tokenizer.json: merges", merges, merges_of(forms[0]) if forms else None)
    for key, value in _sections(own).items():
        name = f"tokenizer.json: {key}"
        if any(value == _sections(form).get(key) for form in forms) or (key in _SET_BY_A_CALL and value is None):
            yield checked(name, "tokenizer")
        elif key == "truncation" and value["max_length"] < reference.longest:
            reason = f"cuts each text at {value['max_length']:,} tokens, and the reference's does not"
            yield wrong(name, reason, "tokenizer")
        else:
            yield not_examined(name, _DIFFERS)


def form_of(tokenizer: Any, *, as_called: bool = False) -> dict[str, Any]:
    """Its tokenizer.json. `as_called`: as transformers uses it, which sets truncation and padding for each call."""
    form: dict[str, Any] = json.loads(tokenizer.to_str())
    return form | dict.fromkeys(_SET_BY_A_CALL if as_called else ())


def configured_items(loaded: Any, reference: Original) -> Iterator[Finding]:
    """What tokenizer_config.json comes to, once transformers has loaded it."""
    yield _configured_tokens(loaded, reference)
    ids = reference.loaded(_TO_DECODE).input_ids
    embedded = (modules_in(reference.folder) and longest_text_in(reference.folder)) or math.inf

    def settings(tokenizer: Any) -> dict[str, Any]:
        names = ("truncation_side", "split_special_tokens", "bos_token", "eos_token", "sep_token", "cls_token")
        found = {name: getattr(tokenizer, name, None) for name in (*names, "unk_token", "mask_token")}
        found["model_max_length"] = min(tokenizer.model_max_length, reference.longest, embedded)
        unread = set() if reference.has_token_types else {"token_type_ids"}
        found["what it gives a model"] = sorted({*tokenizer.model_input_names} - unread)
        return found | ({"the text that it decodes": tokenizer.decode(ids)} if reference.generates else {})

    for (key, value), due in zip(settings(loaded).items(), settings(reference.loaded).values(), strict=True):
        name, reason = f"its tokenizer: {key}", f"is {quoted(str(value))}, and the reference's is {quoted(str(due))}"
        yield checked(name, "tokenizer") if value == due else wrong(name, reason, "tokenizer", "audit")
    # A tool may have had to choose these for a batch. Callers of a decoder then rely on them, or set their own.
    for key in ("padding_side", "pad_token"):
        name, value, due = f"its tokenizer: {key}", getattr(loaded, key), getattr(reference.loaded, key)
        is_special = key == "pad_token" and value in reference.loaded.all_special_tokens and reference.generates
        reason = f"it is {value}, and the reference's is {due}"
        yield checked(name, "tokenizer") if value == due or is_special else not_examined(name, reason)


def _configured_tokens(loaded: Any, reference: Original) -> Finding:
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
