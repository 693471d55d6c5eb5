"""The files of a Hugging Face folder that lie beside a model, and that its users' code reads."""

import filecmp
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.core.finding import (
    RECORD_AGAIN,
    SETTINGS,
    WITH_THE_REFERENCE,
    Finding,
    checked,
    not_examined,
    out_of_scope,
    wrong,
)
from harness.core.harmless import DESCRIBES, HarmlessKeys
from harness.golden.declared import (
    IMAGE_PROCESSORS,
    NAMED_TEMPLATES,
    PROCESSOR_FILES,
    Declared,
    longest_text_in,
    poolings_of,
)
from harness.inventory import generation, model_config, settings
from harness.support.files import read_json, read_table

TOKENIZER_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
_VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "spiece.model", "tokenizer.model")
_READ_BY_THE_PROBE = (NAMED_TEMPLATES, "tokenizer.json", "chat_template.jinja")
TOKENIZER_FILES = (*TOKENIZER_CONFIGS, *_READ_BY_THE_PROBE, *_VOCABULARIES)
_MODULES, _INPUT_CONFIG, _EMBEDDER_CONFIG = EMBEDDING_CONFIGS = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_CONFIGS = (model_config.FILE, generation.FILE)
KNOWN = (*_CONFIGS, *TOKENIZER_FILES, *EMBEDDING_CONFIGS)

HARMLESS_FILES = HarmlessKeys(
    "files",
    {
        DESCRIBES: (
            *(".md", ".png", ".jpg", ".pdf"),  # the ends of documents' names
            *("README", "LICENSE", "LICENSE.txt", "LICENCE", "NOTICE", "NOTICE.txt", "Notice"),
            *(".git", ".gitattributes", ".gitignore", ".cache", ".DS_Store"),
            "reports",  # of a check that was run in that folder
        ),
        "it records how the model was made": (
            *("ort_config.json", "quant_log.csv", "training_args.bin", "trainer_state.json", "runs"),
            *("all_results.json", "train_results.json", "eval_results.json"),
            *("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth"),
        ),
    },
)
HARMLESS_TOKENIZER_KEYS = HarmlessKeys(
    TOKENIZER_CONFIGS[0],
    {
        "it records where the tokenizer came from": (
            *("name_or_path", "is_local", "local_files_only", "backend", "tokenizer_file", "special_tokens_map_file"),
        ),
        "it records the tokenizer's last call, and each call sets it anew": (
            *("max_length", "stride", "truncation_strategy", "pad_to_multiple_of", "pad_token_type_id"),
        ),
    },
)
# The `tokenizer` probe has transformers load the tokenizer, and compares what these keys come to.
_RESOLVED_BY_THE_PROBE = (
    *("tokenizer_class", "added_tokens_decoder", "add_bos_token", "add_eos_token", "add_prefix_space", "legacy"),
    *("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens", "split_special_tokens"),
    *("do_lower_case", "do_basic_tokenize", "strip_accents", "tokenize_chinese_chars", "never_split", "errors"),
    *("extra_ids", "trim_offsets", "vocab_size", "sp_model_kwargs", "use_default_system_prompt"),
    *("model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces", "model_input_names"),
    *(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")),
)
# What sentence-transformers takes where its files say nothing. Its new releases write these out.
_UNSET: dict[str, Any] = {
    "similarity_fn_name": "cosine",
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_DIFFERS = "it differs from the reference's"


def side_files(files: Sequence[Path], reference: Declared, originals: Path | None) -> Iterator[Finding]:
    """`originals` is the reference's folder, where it is at hand. The model's own config.json is compared elsewhere."""
    names = [file.name for file in files]
    for file in files:
        name, item = file.name, f"file {file.name}"
        original = originals / name if originals and (originals / name).exists() else None
        if key := next(
            (key for key in (re.sub(r"_\d+\.pth$", ".pth", name), file.suffix) if key in HARMLESS_FILES), ""
        ):
            yield HARMLESS_FILES.item(item, key)
        elif name in _CONFIGS and not reference.config:
            yield not_examined(item, settings.NO_CONFIG, advice=RECORD_AGAIN)
        elif name == generation.FILE:
            yield from generation.generation_items(name, read_table(file), reference, is_whole=True)
        elif name == model_config.FILE:
            if generation.FILE not in names and (own := generation.in_config(read_table(file))):
                yield from generation.generation_items(name, own, reference, is_whole=False)
        elif _same_content(file, original) if original else reference.has_a_copy_of(file):
            yield checked(item, SETTINGS)
        elif any(map(file.match, PROCESSOR_FILES)) and reference.takes_images and "video" not in name:
            yield checked(item, "images")
        elif name.endswith("_Pooling") and (file / "config.json").exists() and reference.poolings:
            yield _pooling(file, reference)
        elif name.endswith("_Normalize") and "Normalize" in reference.modules and _normalizes_plainly(file):
            yield checked(item, SETTINGS)
        elif re.fullmatch(r"checkpoint-\d+", name) and file.is_dir():
            yield out_of_scope(item, "it is an earlier step of the training, which a check of its own covers")
        elif not originals:
            yield not_examined(item, "it needs the reference's own file", advice=WITH_THE_REFERENCE)
        elif name in TOKENIZER_CONFIGS:
            yield from _tokenizer_config(file, originals)
        elif name in _READ_BY_THE_PROBE or (name in _VOCABULARIES and not original):
            yield checked(item, "tokenizer")
        elif name in EMBEDDING_CONFIGS and original:
            yield from _embedding_config(file, original)
        elif name.endswith("_Dense") and original:
            yield checked(item, "head")
        else:
            yield not_examined(item, _DIFFERS) if original else not_examined(item)


def missing_files(folder: Path, reference: Declared, originals: Path | None) -> Iterator[Finding]:
    """What the reference has, and a whole checkpoint would behave differently without."""
    if reference.generation and not (folder / generation.FILE).exists():
        own = generation.in_config(read_table(folder / model_config.FILE))
        yield from generation.generation_items(f"with no {generation.FILE}", own, reference, is_whole=True)
    if reference.modules and not (folder / _MODULES).exists():
        modules = ", ".join(kind for kind in reference.modules if kind != "Transformer")
        yield wrong(_MODULES, f"is missing, and with it the reference's modules: {modules}", SETTINGS)
    elif reference.modules and originals:
        for name in (_INPUT_CONFIG, _EMBEDDER_CONFIG):
            if (originals / name).exists() and not (folder / name).exists():
                yield from _embedding_config(folder / name, originals / name)


def _same_content(file: Path, original: Path) -> bool:
    if file.is_dir():
        names = {x.name for folder in (file, original) if folder.is_dir() for x in folder.iterdir()}
        return all(
            (file / x).exists() and (original / x).exists() and _same_content(file / x, original / x) for x in names
        )
    if file.suffix == ".json":
        return bool(read_json(file) == read_json(original))
    if file.suffix == ".txt":
        return _lines(file) == _lines(original)
    return original.is_file() and filecmp.cmp(file, original, shallow=False)


def _lines(file: Path) -> list[bytes]:
    return [line for line in file.read_bytes().splitlines() if not line.startswith(b"#version")]


def _pooling(module: Path, reference: Declared) -> Finding:
    name, config = f"{module.name}/config.json", read_table(module / "config.json")
    if (own := poolings_of(config)) != reference.poolings:
        return wrong(name, f"pools by {own}, and the reference by {reference.poolings}", "audit")
    if (pools_prompts := config.get("include_prompt", True)) != reference.pools_prompts:
        return wrong(name, f"has include_prompt = {pools_prompts}, and the reference's has not", "audit")
    return checked(name, SETTINGS)


def _normalizes_plainly(module: Path) -> bool:
    return all(value == "sentence_embedding" for file in module.glob("*.json") for value in read_table(file).values())


def _embedding_config(file: Path, original: Path) -> Iterator[Finding]:
    """sentence-transformers' own settings, such as the length at which it cuts a text, and the prompts that it adds."""
    if file.name == _MODULES:
        own, expected = ([x["type"].rpartition(".")[2] for x in read_json(each)] for each in (file, original))
        reason = f"has the modules {own}, and the reference {expected}"
        yield checked(file.name, "head") if own == expected else wrong(file.name, reason, SETTINGS)
        return
    tables = [_UNSET | {k: v for k, v in (read_table(x) if x.exists() else {}).items() if v} for x in (file, original)]
    for table, own_file in zip(tables, (file, original), strict=True):
        if file.name == _INPUT_CONFIG:
            table["max_seq_length"] = longest_text_in(own_file.parent)
        table["prompts"] = {name: text for name, text in table.get("prompts", {}).items() if text}
    for key in tables[0].keys() | tables[1].keys():
        name, value, due = f"{file.name}: {key}", tables[0].get(key), tables[1].get(key)
        if value == due or key == "__version__":
            yield checked(name, SETTINGS)
        elif key in ("max_seq_length", "do_lower_case", "prompts", "default_prompt_name", "similarity_fn_name"):
            reason = f"is {settings.shown(value)}, and the reference's is {settings.shown(due)}"
            yield wrong(name, reason, SETTINGS, moves_numbers=False)
        else:
            yield not_examined(name, _DIFFERS)


def _tokenizer_config(file: Path, originals: Path) -> Iterator[Finding]:
    known = [read_table(originals / name) for name in TOKENIZER_CONFIGS if (originals / name).exists()]
    processors = [read_table(originals / name) for name in IMAGE_PROCESSORS if (originals / name).exists()]
    known += [{"processor_class": table.get("processor_class")} for table in processors]  # saving copies it here
    for key, value in read_table(file).items():
        name, expected = f"{file.name}: {key}", [_text(table[key]) for table in known if key in table]
        if _text(value) in expected:
            yield checked(name, SETTINGS)
        elif key in HARMLESS_TOKENIZER_KEYS:
            yield HARMLESS_TOKENIZER_KEYS.item(name, key)
        elif key == "chat_template" and not isinstance(value, str):
            yield not_examined(name, "its named templates are not the reference's, and only the default is rendered")
        elif key in ("chat_template", *_RESOLVED_BY_THE_PROBE):
            yield checked(name, "tokenizer")
        else:
            yield not_examined(name, _DIFFERS) if expected else not_examined(name)


def _text(value: Any) -> Any:
    """A special token is saved as its text, or as a table that has it."""
    return value.get("content", value) if isinstance(value, dict) else value
