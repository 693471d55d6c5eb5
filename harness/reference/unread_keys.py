"""Finds keys of a case's `architecture` that nothing reads. transformers keeps any key without a word."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers

from harness.reference import architecture
from harness.support.errors import HarnessError
from harness.support.spelling import nearest

_ROOT = Path(transformers.__file__).parent
_OF_EVERY_MODEL = ("configuration_utils.py", "modeling_rope_utils.py", "generation/configuration_utils.py")
# Published configs still carry these, and some converters read them.
_LEFTOVERS = {
    *("normalize_before", "normalize_embedding", "add_bias_logits", "add_final_layer_norm", "classif_dropout"),
    *("output_past", "n_ctx", "_num_labels"),
}


def unread_keys_of(config: dict[str, Any]) -> list[str]:
    """Returns those that only other models read. One that no model reads is taken for a typing error."""
    parsed = architecture.read_config(config)
    folder = _ROOT.joinpath(*type(parsed).__module__.split(".")[1:-1])
    files = [*folder.glob("configuration_*.py"), *folder.glob("modeling_*.py"), *(_ROOT / x for x in _OF_EVERY_MODEL)]
    own = _words(files) | _LEFTOVERS
    if unread := [key for key in _keys(config) if key not in own]:
        anywhere = _words(_ROOT.glob("models/*/configuration_*.py"))
        if mistyped := [key for key in unread if key not in anywhere]:
            hint = nearest(mistyped[0], sorted(_keys(type(parsed)().to_dict())))
            raise HarnessError(f"reference.architecture: no model reads the key {mistyped[0]!r}. {hint}")
    return [key for key in unread if key in config]


def _keys(config: dict[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        yield key
        if isinstance(value, dict) and re.search("^rope_|^(text_config|encoder|decoder)$|_attention$", key):
            yield from _keys(value)


def _words(files: Iterable[Path]) -> set[str]:
    return {word for file in files for word in re.findall(r"\w+", file.read_text())}
