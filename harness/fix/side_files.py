"""Restores the Hugging Face files beside a model from the reference's."""

import contextlib
import filecmp
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.core.finding import OUTPUT
from harness.fix.fixer import Change, Diagnosis, problems_in
from harness.fix.folder_copy import FolderCopy
from harness.golden.declared import QUANTIZATION_KEYS, modules_in
from harness.inventory import generation, model_config
from harness.inventory.side_files import EMBEDDING_CONFIGS, KNOWN, TOKENIZER_FILES, missing_files, side_files
from harness.reference.declared import resolved_config
from harness.support.errors import HarnessError
from harness.support.files import read_table
from harness.support.spelling import counted, some_of
from harness.tokenizer.rules import TOKENIZER_JSON
from harness.tokenizer.tokenizing import load_tokenizer, vocabulary_of


def restore_side_files(
    copy: FolderCopy, files: Sequence[Path], diagnosis: Diagnosis, *, is_whole: bool = False
) -> Iterator[Change]:
    """`files` lie beside the model. `is_whole`: its users also need those of the reference's that it lacks."""
    of_tokenizer = [file for file in files if file.name in TOKENIZER_FILES]
    if of_tokenizer or is_whole:
        yield from _restore_tokenizer(copy, of_tokenizer, diagnosis)
    for file in (file for file in files if file not in of_tokenizer and file.name != model_config.FILE):
        name, original = file.relative_to(copy.root), diagnosis.folder / file.name
        if not (problems := problems_in(side_files([file], diagnosis.declared, diagnosis.folder))):
            continue
        if original.exists():
            copy.put(name, original)
            yield Change(some_of(problems, "; "), f"replace {name} by the reference's")
        elif file.name in KNOWN:
            copy.remove(name)
            yield Change(some_of(problems, "; "), f"remove {name}, which the reference does not have")
    if is_whole and (problems := problems_in(missing_files(copy.root, diagnosis.declared, diagnosis.folder))):
        names = [generation.FILE, *EMBEDDING_CONFIGS, *filter(None, modules_in(diagnosis.folder))]
        lacking = [x for x in names if (diagnosis.folder / x).exists() and not (copy.root / x).exists()]
        for lacked in lacking:
            copy.put(lacked, diagnosis.folder / lacked)
        yield Change(some_of(problems, "; "), f"add the reference's {', '.join(lacking)}")


def _restore_tokenizer(copy: FolderCopy, own: Sequence[Path], diagnosis: Diagnosis) -> Iterator[Change]:
    """Its files overrule each other, so they are restored together."""
    differs = diagnosis.has_failed_audit and not all(_is_same(file, diagnosis.folder / file.name) for file in own)
    problems = problems_in(side_files(own, diagnosis.declared, diagnosis.folder))
    if not (diagnosis.has_wrong_tokens or differs or problems):
        return
    folder = own[0].parent if own else copy.root
    changed = []
    for name in TOKENIZER_FILES:
        file, original = folder / name, diagnosis.folder / name
        if original.exists() and not _is_same(file, original):
            copy.put(file.relative_to(copy.root), original)
        elif original.exists() or not file.exists():
            continue
        elif name == TOKENIZER_JSON and hasattr(diagnosis.tokenizer, "backend_tokenizer"):
            copy.put(file.relative_to(copy.root), diagnosis.tokenizer.backend_tokenizer.to_str().encode())
        else:
            copy.remove(file.relative_to(copy.root))
        changed.append(name)
    if changed:
        fault = f"its tokenizer's files are not the reference's ({', '.join(changed)})"
        details = some_of([*_wrong_tokens(folder, diagnosis), *problems], "; ")
        yield Change(f"{fault}: {details}" if details else fault, "replace its tokenizer's files by the reference's")


def _is_same(file: Path, original: Path) -> bool:
    if file.is_dir() and original.is_dir():
        return all(_is_same(file / x.name, original / x.name) for x in (*file.iterdir(), *original.iterdir()))
    return file.exists() and original.exists() and filecmp.cmp(file, original, shallow=False)


def _wrong_tokens(folder: Path, diagnosis: Diagnosis) -> Iterator[str]:
    if not (diagnosis.has_failed_audit and (folder / TOKENIZER_JSON).exists()):
        return
    with contextlib.suppress(HarnessError):
        pairs = zip(vocabulary_of(load_tokenizer(str(folder))), vocabulary_of(diagnosis.tokenizer), strict=False)
        if wrong := [token for token, (own, right) in enumerate(pairs) if own != right]:
            yield f"they have {counted(len(wrong), 'wrong token')}, the first at id {wrong[0]}"


def restore_config(copy: FolderCopy, file: Path, diagnosis: Diagnosis) -> Iterator[Change]:
    """Gives config.json the reference's values for as few keys as it takes. It follows `restore_side_files`."""
    own, original = read_table(file), read_table(diagnosis.folder / model_config.FILE)
    reads_defaults = not copy.has(file.with_name(generation.FILE))

    def problems(config: dict[str, Any], *, with_suspects: bool = True) -> list[str]:
        try:
            items = list(model_config.config_items(resolved_config(config), resolved_config(original)))
        except HarnessError:
            items = list(model_config.config_items(config, original))
        if reads_defaults and (defaults := generation.in_config(config)):
            items += generation.generation_items(file.name, defaults, diagnosis.declared, is_whole=False)
        if not (diagnosis.has_wrong_numbers or diagnosis.has_wrong_settings):  # the output has cleared each doubt
            items = [x for x in items if not (x.in_doubt and x.verdict.is_fault)]
        suspected = [x for x in items if with_suspects and diagnosis.has_wrong_numbers and x.checked_by == (OUTPUT,)]
        return problems_in(items) + [f"{item.subject} is not the reference's" for item in suspected]

    if not (found := problems(own)):
        return
    config = original | {key: own[key] for key in (*QUANTIZATION_KEYS, "vocab_size") if key in own}
    for key in {**own, **original}:
        kept = config | {key: own[key]} if key in own else {name: x for name, x in config.items() if name != key}
        if kept != config and len(problems(kept)) <= len(problems(config)):
            config = kept
    if keys := [key for key in {**own, **config} if own.get(key) != config.get(key)]:
        copy.put_json(file.relative_to(copy.root), {key: config[key] for key in {**own, **config} if key in config})
        found = problems(own, with_suspects=False) or found
        fault = found[0] if len(found) == 1 else f"one or more of these: {some_of(found, '; ')}"
        yield Change(fault, f"set {', '.join(keys)} in {file.name} as the reference has it")
