"""The files of a Hugging Face folder that lie beside a model, and that its users' code reads."""

import filecmp
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.core.finding import OUTPUT, SETTINGS, Finding, checked, harmless, not_examined, wrong
from harness.golden.declared import Declared, end_ids_in, poolings_of
from harness.inventory import settings
from harness.support.files import read_json, read_table

# What `generate` does unless its caller says otherwise.
DECODING_DEFAULT = re.compile(
    "do_sample|temperature|^top_|^min_p|typical_p|penalty|num_beam|early_stopping|^m(in|ax)_(length|new_tokens)|no_repeat|"
    "cache|forced_(eos|decoder)|bad_words|^return_|^output_|num_return|renormalize|assistant|lookbehind|cutoff|"
    "remove_invalid|low_memory|compile|^prefix|^max_initial_time"
)
INCIDENTAL = re.compile("^_|_version$|^architectures$|^transformers.js|^gradient_checkpointing$|^export_model_type$")
TOKENIZER_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
_VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "spiece.model", "tokenizer.model")
_READ_BY_THE_PROBE = ("tokenizer.json", "chat_template.jinja")
_EMBEDDING_CONFIGS = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_FIRST_TOKENS = ("decoder_start_token_id", "forced_bos_token_id")
_CONFIGS = ("config.json", "generation_config.json")
KNOWN = (*_CONFIGS, *TOKENIZER_CONFIGS, *_READ_BY_THE_PROBE, *_VOCABULARIES, *_EMBEDDING_CONFIGS)
_RECORDS = re.compile(r"(?i)^(readme|licen[sc]e|notice|\.git|\.cache)|\.(md|png|jpg)$|^(ort|quantize)_config\.json$")

_CALLERS_CHOICE = re.compile(
    "length|padding|^pad_to|truncation|stride|clean_up|^is_local|local_files|_file$|path|^backend$"
)
_CUTS_TEXT = re.compile(
    "^tokenizer_class|^chat_template$|^added_tokens_decoder$|_special_tokens$|^add_(bos_token|eos_token|prefix_space)$|"
    "^do_(lower_case|basic_tokenize)$|^(strip_accents|tokenize_chinese_chars|never_split|legacy|errors|extra_ids)$|"
    "^(trim_offsets|vocab_size|sp_model_kwargs|use_default_system_prompt)$"
)


def side_files(files: Sequence[Path], reference: Declared, originals: Path | None) -> Iterator[Finding]:
    """`originals` is the reference's folder, where it is at hand."""
    names = [file.name for file in files]
    for name, file in zip(names, files, strict=True):
        original = originals / name if originals and (originals / name).exists() else None
        if _RECORDS.search(name):
            yield harmless(f"file {name}", "it only describes the model")
        elif name in _CONFIGS and not reference.config:
            yield not_examined(f"file {name}", settings.NO_CONFIG)
        elif name == "config.json":
            yield from _config(read_table(file), reference, decides_stops="generation_config.json" not in names)
        elif name == "generation_config.json":
            yield from _generation(read_table(file), reference)
        elif original and _same_content(file, original):
            yield checked(f"file {name}", SETTINGS)
        elif name in _READ_BY_THE_PROBE:
            yield checked(f"file {name}", "tokenizer")
        elif name in TOKENIZER_CONFIGS and originals:
            yield from _tokenizer_config(file, originals)
        elif name in (*TOKENIZER_CONFIGS, *_VOCABULARIES) and not original:
            yield checked(f"file {name}", "tokenizer")
        elif name.endswith("_Pooling") and (file / "config.json").exists() and reference.poolings:
            yield _pooling(file, reference)
        else:
            yield (
                not_examined(f"file {name}", "it differs from the reference's")
                if original
                else not_examined(f"file {name}")
            )


def _same_content(file: Path, original: Path) -> bool:
    if file.is_dir():
        return all((original / x.name).exists() and _same_content(x, original / x.name) for x in file.iterdir())
    if file.suffix == ".json":
        return bool(read_json(file) == read_json(original))
    if file.suffix == ".txt":
        return _lines(file) == _lines(original)
    return original.is_file() and filecmp.cmp(file, original, shallow=False)


def _pooling(module: Path, reference: Declared) -> Finding:
    name, config = f"{module.name}/config.json", read_table(module / "config.json")
    if (own := poolings_of(config)) != reference.poolings:
        return wrong(name, f"pools by {own}, and the reference by {reference.poolings}", "audit")
    return (
        checked(name, SETTINGS) if config.get("include_prompt", True) else not_examined(name, "it leaves prompts out")
    )


def _lines(file: Path) -> list[bytes]:
    return [line for line in file.read_bytes().splitlines() if not line.startswith(b"#version")]


def _config(own: Mapping[str, Any], reference: Declared, *, decides_stops: bool) -> Iterator[Finding]:
    for key, value in _flat({key: value for key, value in own.items() if key != "quantization_config"}):
        name, expected = f"config.json: {key}", reference.values(key)
        if key == "eos_token_id" and decides_stops:
            yield stops(name, end_ids_in(dict(own)), reference)
        elif key in _FIRST_TOKENS and decides_stops:
            yield _first_token(name, key, value, reference)
        elif (
            key in settings.WINDOW
            and own.get("use_sliding_window") is False
            and False in reference.values("use_sliding_window")
        ):
            yield harmless(name, "use_sliding_window is off")
        elif key == "id2label" and reference.written.get(key, value) != value:
            yield wrong(name, "has other labels than the reference's", "audit")
        elif key in settings.LONGEST:
            yield settings.context_length(name, value, reference)
        elif key in settings.WINDOW and (value or expected) and False not in reference.values("use_sliding_window"):
            yield settings.held_to(name, value, settings.WINDOW, reference)
        elif any(settings.is_same(value, each) for each in expected) or (value is None and not expected):
            yield checked(name, SETTINGS)
        elif key == "position_embedding_type":  # which transformers 4 writes, and 5 has dropped
            yield checked(name, OUTPUT)
        elif DECODING_DEFAULT.search(key):
            yield settings.serving_default(name, value, reference.generation.get(key))
        elif INCIDENTAL.search(key) or settings.NOT_OF_THE_MODEL.search(key):
            yield harmless(name, "the model's output does not depend on it")
        else:
            yield settings.compared(name, value, expected, (key,)) if expected else not_examined(name)
    for key in (key for key in settings.WINDOW if key in reference.written and key not in own):
        yield not_examined(f"config.json: {key}", "the reference sets it, and this file leaves it to a default")


def _flat(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Releases of transformers nest RoPE's keys in different ways."""
    for key, value in config.items():
        if isinstance(value, dict) and not settings.NOT_OF_THE_MODEL.search(key) and not INCIDENTAL.search(key):
            yield from _flat(value)
        else:
            yield key, value


def _generation(own: dict[str, Any], reference: Declared) -> Iterator[Finding]:
    yield stops("generation_config.json: eos_token_id", end_ids_in(own), reference)
    for key in (key for key in own | reference.generation if key != "eos_token_id"):
        name, value = f"generation_config.json: {key}", own.get(key)
        expected = _generation_value(key, reference)
        if value == expected:
            yield checked(name, SETTINGS)
        elif INCIDENTAL.search(key) or key == "pad_token_id":
            yield harmless(name, "the model's output does not depend on it")
        elif DECODING_DEFAULT.search(key):
            yield settings.serving_default(name, value, expected)
        elif key in _FIRST_TOKENS:
            yield _first_token(name, key, value, reference)
        else:
            yield not_examined(name) if expected is None else not_examined(name, "it differs from the reference's")


def _generation_value(key: str, reference: Declared) -> Any:
    return (reference.config | reference.written | reference.generation).get(key)


def _first_token(name: str, key: str, value: Any, reference: Declared) -> Finding:
    if value == (expected := _generation_value(key, reference)):
        return checked(name, SETTINGS)
    return wrong(name, f"is {settings.shown(value)}, and the reference's is {settings.shown(expected)}", "audit")


def stops(name: str, ends: set[int], reference: Declared) -> Finding:
    if ends - set(reference.tokenizer_ends) == reference.end_ids:
        return checked(name, SETTINGS)
    return wrong(name, f"stops at {sorted(ends)}, and the reference at {sorted(reference.end_ids)}", "audit")


def _tokenizer_config(file: Path, originals: Path) -> Iterator[Finding]:
    known = [read_table(originals / name) for name in TOKENIZER_CONFIGS if (originals / name).exists()]
    for key, value in read_table(file).items():
        name, expected = f"{file.name}: {key}", [_text(table[key]) for table in known if key in table]
        if _text(value) in expected:
            yield checked(name, SETTINGS)
        elif _CALLERS_CHOICE.search(key):
            yield settings.serving_default(name, value, next(iter(expected), None))
        elif key == "chat_template" and not isinstance(value, str):
            yield not_examined(name, "its named templates are not the reference's, and only the default is rendered")
        elif (
            key == "tokenizer_class"
            and expected
            and str(value).removesuffix("Fast") != str(expected[0]).removesuffix("Fast")
        ):
            yield not_examined(name, "it differs from the reference's")
        elif _CUTS_TEXT.search(key) or (key.endswith("_token") and not any(expected)):
            yield checked(name, "tokenizer")
        elif key.endswith("_token") and key != "pad_token":
            yield wrong(name, f"is {_text(value)}, and the reference's is {expected[0]}", "tokenizer", "audit")
        else:
            yield not_examined(name, "it differs from the reference's") if expected else not_examined(name)


def _text(value: Any) -> Any:
    """A special token is saved as its text, or as a table that has it."""
    return value.get("content", value) if isinstance(value, dict) else value
