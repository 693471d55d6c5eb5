"""Corrects a CTranslate2 folder's settings, special tokens, vocabulary and side files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.engines.ctranslate2 import inventory
from harness.engines.ctranslate2.artifact import ROLES, ConvertedFolder
from harness.engines.ctranslate2.whisper_folder import FEATURES
from harness.fix.fixer import Change, Diagnosis, Fixer, setting_change
from harness.fix.folder_copy import FolderCopy
from harness.fix.side_files import restore_side_files
from harness.inventory import settings
from harness.support.spelling import counted
from harness.tokenizer.tokenizing import source_vocabulary_of, vocabulary_of

_OF_WHISPER = {
    "language ids": "lang_ids",
    "alignment heads": "alignment_heads",
    "suppressed tokens": "suppress_ids",
    "tokens suppressed at the start": "suppress_ids_begin",
}


class FolderFixer(Fixer):
    def __init__(self, artifact: ConvertedFolder, diagnosis: Diagnosis, scratch: Path) -> None:
        self._folder, self._loaded, self._diagnosis = artifact.folder, artifact.contents(), diagnosis
        self._copy, self._tokens = FolderCopy(artifact.path), vocabulary_of(diagnosis.tokenizer)
        self.changes = [*self._scalars(), *self._vocabularies()]
        config = dict(self._folder.config)
        for key, value in self._config_values():
            self.changes.append(setting_change(f"{key} in config.json", config.get(key), value))
            config[key] = value
            self._copy.put_json("config.json", config)
        beside = [file for file in inventory.other_files(self._folder) if file.name != FEATURES]
        # The audit reads the folder's own vocabulary, and only for Whisper also the tokenizer beside it.
        right = diagnosis.facts.settings.get("tokenizer")
        of_side_files = replace(diagnosis, has_failed_audit=self._loaded.settings.get("tokenizer", right) != right)
        self.changes += [*restore_side_files(self._copy, beside, of_side_files), *self._features()]

    def write(self, destination: Path, *, links: bool) -> Path:
        self._copy.write(destination, links=links)
        return destination

    def _scalars(self) -> Iterator[Change]:
        """A setting is stored once for each layer, and is told once."""
        changes = {}
        for name, tensor in self._folder.tensors.items():
            if tensor.shape or name.endswith("_token"):
                continue
            key, value = name.rpartition("/")[2], self._folder.scalar(name).item()
            if (right := self._right_scalar(name, value)) is not None:
                self._copy.patch("model.bin", tensor.offset, np.array(right, tensor.dtype).tobytes())
                old, new = map(inventory.activation_name, (value, right)) if key == "activation" else (value, right)
                changes[key, old, new] = setting_change(f"{key} in model.bin", old, new)
        yield from changes.values()

    def _right_scalar(self, name: str, value: Any) -> Any:
        """None where it is right, or where the reference does not say."""
        reference = self._diagnosis.declared
        if inventory.scalar_item(name, value, reference).verdict.is_fault:
            return inventory.right_scalar(name, reference)
        if name.endswith("/rotary_scaling_factor") and self._diagnosis.has_wrong_numbers:
            factor = settings.linear_rope_factor(reference)
            return None if factor is None or settings.is_same(value, factor) else factor
        return None

    def _config_values(self) -> Iterator[tuple[str, Any]]:
        facts, reference, loaded = self._diagnosis.facts, self._diagnosis.declared, self._loaded
        special = [*facts.end_ids, *facts.special_ids.values()]
        for role, key in ROLES.items():
            right = facts.end_ids[:1] if role == "end" else [x for x in [facts.special_ids.get(role)] if x is not None]
            allowed = {"end": facts.end_ids, "start": right}.get(role, special)
            if right and role in loaded.special_ids and self._folder.config.get(key) not in self._spelled(allowed):
                yield key, self._tokens[right[0]]
        own, epsilons = self._folder.config.get("layer_norm_epsilon"), reference.values(*settings.EPSILON)
        is_wrong = (
            self._diagnosis.has_wrong_numbers if own is None else not any(settings.is_same(own, x) for x in epsilons)
        )
        if epsilons and is_wrong and (own is not None or not inventory.has_default_epsilon(self._folder, epsilons[0])):
            yield "layer_norm_epsilon", epsilons[0]
        for name, key in _OF_WHISPER.items():
            if name in facts.settings and loaded.settings.get(name, facts.settings[name]) != facts.settings[name]:
                whole = reference.generation.get("suppress_tokens") if key == "suppress_ids" else None
                yield key, whole or facts.settings[name]

    def _spelled(self, ids: list[int]) -> list[str]:
        return [self._tokens[token] for token in ids if token < len(self._tokens)]

    def _vocabularies(self) -> Iterator[Change]:
        facts = self._diagnosis.facts
        sides = {"target": self._tokens[: facts.tokens]}
        if facts.task == "encoder-decoder" and self._folder.vocabulary_file("source") != self._folder.vocabulary_file():
            sides["source"] = (source_vocabulary_of(self._diagnosis.tokenizer) or self._tokens)[: facts.source_size]
        for side, right in sides.items():
            file, own = self._folder.vocabulary_file(side), self._folder.vocabulary(side)
            if (tokens := right + own[len(right) :]) == own:
                continue
            if file.suffix == ".json":
                self._copy.put_json(file.name, tokens)
            else:
                self._copy.put(file.name, "".join(f"{token}\n" for token in tokens).encode())
            wrong = [at for at, token in enumerate(right) if own[at : at + 1] != [token]]
            fault = f"{file.name} has {counted(len(wrong), 'wrong token')}, the first at id {wrong[0]}"
            yield Change(fault, f"write the reference's tokens into {file.name}")

    def _features(self) -> Iterator[Change]:
        mels, own = self._diagnosis.facts.settings.get("mel count"), self._loaded.settings.get("mel count")
        has_the_file = (self._folder.path / FEATURES).exists()
        if mels and (own != mels or (not has_the_file and self._loaded.defects)):
            if (original := self._diagnosis.folder / FEATURES).exists():
                self._copy.put(FEATURES, original)
            else:
                self._copy.put_json(FEATURES, {"feature_size": mels})
            yield setting_change(f"feature_size in {FEATURES}", own if has_the_file else None, mels)
