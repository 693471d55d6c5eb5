"""Corrects a GGUF file's metadata."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.artifact import Artifact
from harness.engines.llama_cpp import inventory
from harness.engines.llama_cpp.file import Gguf, read_gguf
from harness.engines.llama_cpp.rewriting import Header
from harness.engines.llama_cpp.tokenizer_fixer import TokenizerFixer
from harness.fix.fixer import Diagnosis, Fixer, setting_change
from harness.golden.declared import Declared
from harness.inventory import generation, settings

# Keys that only the output checks, with the config's key that converters copy into each.
_MULTIPLIERS = {
    "logit_scale": ("logits_scaling", "logit_scale"),
    "residual_scale": ("residual_multiplier",),
    "embedding_scale": ("embedding_multiplier",),
    "attention.scale": ("attention_multiplier",),
}


class GgufFixer(Fixer):
    """The copy is one file, or a folder with the parts of a split one."""

    def __init__(self, artifact: Artifact, diagnosis: Diagnosis, scratch: Path) -> None:
        self._file = file = read_gguf(artifact.path)
        self._header, self._values = Header(file.parts[0]), dict(_right_settings(file, diagnosis.declared))
        if diagnosis.has_wrong_numbers:
            self._values |= _suspected_settings(file, diagnosis.declared)
        tokenizer = TokenizerFixer(file, self._header, diagnosis, scratch)
        self.changes = [setting_change(key, file.metadata.get(key), value) for key, value in self._values.items()]
        self.changes += tokenizer.changes
        self._values |= tokenizer.values

    def write(self, destination: Path, *, links: bool) -> Path:
        first, *others = self._file.parts
        if others:
            destination.mkdir()
        self._header.write(destination / first.name if others else destination, self._values)
        for part in others:
            (destination / part.name).symlink_to(part.resolve()) if links else shutil.copy(
                part, destination / part.name
            )
        return destination


def _right_settings(file: Gguf, reference: Declared) -> Iterator[tuple[str, Any]]:
    """The reference's value for each key that the check finds wrong. None drops the key."""
    own, defaults = f"{file.architecture}.", generation.DEFAULTS | generation.of_reference(reference)
    for key, value in file.metadata.items():
        rest, sampled = key.removeprefix(own), inventory.SAMPLING.get(key.removeprefix("general.sampling."))
        if rest in inventory.BY_KEY and inventory.model_item(key, rest, value, reference).verdict.is_fault:
            values = settings.values_of(inventory.BY_KEY[rest], reference)
            choose = {"rope.freq_base": max, "rope.freq_base_swa": min}.get(rest)  # layers that slide have the lower
            yield key, choose(values) if choose else next(iter(values), None)
        elif sampled and inventory.file_item(file, key, value, reference).verdict.is_fault:
            yield key, defaults[sampled]
    bases = reference.values(*settings.ROPE_BASE)
    if f"{own}rope.freq_base" not in file.metadata and bases and inventory.DEFAULT_BASE not in bases:
        yield f"{own}rope.freq_base", float(max(bases))
    for number, pooling in inventory.POOLINGS.items():
        if reference.poolings == [pooling] and number != file.pooling:
            yield f"{own}pooling_type", number


def _suspected_settings(file: Gguf, reference: Declared) -> dict[str, Any]:
    own = f"{file.architecture}."
    values = {own + rest: found[0] for rest, keys in _MULTIPLIERS.items() if (found := reference.values(*keys))}
    values = {key: float(value) for key, value in values.items() if key in file.metadata}
    factor = settings.linear_rope_factor(reference)
    if factor is not None and not settings.is_same(file.metadata.get(f"{own}rope.scaling.factor") or 1, factor):
        values[f"{own}rope.scaling.type"] = None if factor == 1 else "linear"
        values[f"{own}rope.scaling.factor"] = None if factor == 1 else float(factor)
    if factor is not None and f"{own}rope.scaling.attn_factor" in file.metadata:
        values[f"{own}rope.scaling.attn_factor"] = None
    turns_whole_heads = file.architecture == "llama" and set(reference.values("partial_rotary_factor")) <= {1}
    if turns_whole_heads and f"{own}rope.dimension_count" in file.metadata and (width := reference.values("head_dim")):
        values[f"{own}rope.dimension_count"] = width[0]
    return {key: value for key, value in values.items() if not settings.is_same(file.metadata.get(key), value)}
