"""The settings link: each key, side file and output of an artifact, and what the reference's own config asks for."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.check import Evidence, FileCheck
from harness.core.finding import (
    OUTPUT,
    SETTINGS,
    WHOLE_MODEL,
    Finding,
    Link,
    Probe,
    Verdict,
    checked,
    not_examined,
    note,
    out_of_scope,
)
from harness.golden.declared import DECLARED, Declared
from harness.golden.golden import Facts, Golden, LengthLimit
from harness.inventory import generation, model_config
from harness.reference.steps import resolve_configs
from harness.support.files import read_table
from harness.support.messages import SETTING, Message
from harness.weights.schemes import known_scheme

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder
    from harness.sources.recorded import Files

_AUDIO = "audio_config"
_OF_WHISPER = ("lang_to_id", "task_to_id", "is_multilingual", "alignment_heads")
_SAME_AT_EVERY_LENGTH = {"llama3", "yarn", "linear"}  # kinds of RoPE


@dataclass(frozen=True)
class Inventory:
    items: list[Finding]


class Settings(FileCheck):
    probes = (Probe[None](SETTINGS),)
    link = Link.SETTINGS
    part, needs_its_part = DECLARED, False

    def record(self, reference: "Recorder") -> Declared:
        from harness.reference.declared import declared_by

        return declared_by(Path(reference.path))

    async def ask(self, files: "Files") -> Inventory:
        if recorded := files.on_record:
            said = note(f"The golden has {recorded.name} on record, as it passed against the reference.")
            passed = Finding(SETTINGS, Verdict.PASS, "as they were recorded")
            return Inventory([said, passed, checked(WHOLE_MODEL, OUTPUT), *(gap.finding() for gap in recorded.gaps)])
        golden = files.recorded.golden
        declared = declared_in(golden)
        originals = await files.recorded.reference.small_files() if files.has_own_files else None
        items = await asyncio.to_thread(lambda: list(files.artifact.items(declared, originals)))
        items += await _config_items(files, declared)
        if golden.is_seeded:
            wordless = "a seeded model knows no words"
            items = [out_of_scope(x.subject, wordless) if Link.TOKENIZER in x.checked_by[:1] else x for x in items]
        return Inventory([*items, *_reference_items(files, declared, items)])

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        yield from (evidence.get(Inventory) or Inventory([])).items


def declared_in(golden: Golden) -> Declared:
    """What the reference's files declare, along with its tokenizer's special tokens."""
    own_ends = sorted(set(golden.facts.end_ids) - golden.declared.end_ids)
    return replace(golden.declared, tokenizer_ends=own_ends, special_ids=golden.facts.special_ids)


async def _config_items(files: "Files", reference: Declared) -> list[Finding]:
    if not ((file := files.artifact.model_config()) and reference.written):
        return []
    configs = [read_table(file), reference.written]
    if model_config.differences(*configs) and files.with_engine.versions.get("transformers"):
        configs = await files.recorded.reference.run(resolve_configs(configs), "reading the config")
    return list(model_config.config_items(*configs))


def _reference_items(files: "Files", reference: Declared, artifact: Sequence[Finding]) -> Iterator[Finding]:
    """The items of the reference itself that bear on its behaviour."""
    facts = files.recorded.golden.facts
    yield checked(WHOLE_MODEL, OUTPUT)
    if files.runs_on_reference_code:
        yield from (out_of_scope(str(x), "it has the reference's value, and its code") for x in facts.unreached)
    else:
        yield from _length_limits(facts, reference, artifact)
    if reference.config.get(_AUDIO) or reference.written.get(_AUDIO):
        name, advice = "the reference's audio tower", "The harness cannot check it. Accept this if you send no audio."
        gap = not_examined(name, "audio into a language model is not checked", advice=advice)
        yield gap if files.artifact.may_hold(_AUDIO) else out_of_scope(name, "the artifact takes no audio")
    if scheme := known_scheme(reference.written):
        yield note(
            f"The reference is quantized as {scheme.name}. It was dequantized, and its activations were not rounded."
        )
    if facts.head_outputs:
        yield checked("the reference's head", "head")
    elif (facts.head or reference.modules) and files.runs_on_reference_code and files.has_own_files:
        advice = (
            "If the golden is an old one, record it again. Otherwise accept this if you use only the hidden states."
        )
        yield not_examined("the reference's head", "it is of a kind that the harness does not run", advice=advice)
    elif facts.head or reference.modules:
        yield out_of_scope("the reference's head", "only what the artifact itself gives is judged")
    if facts.task != "encoder" and files.has_own_files:
        yield from _decoding_defaults(reference, artifact)


def _decoding_defaults(reference: Declared, artifact: Sequence[Finding]) -> Iterator[Finding]:
    """Those of the reference's that the artifact does not hold are its caller's to set."""
    if any(item.subject.startswith(generation.FILE) for item in artifact):
        return
    for key, value in reference.generation.items():
        name = f"the reference's {key}"
        if key.endswith(("_token_id", "suppress_tokens")) or key in _OF_WHISPER:
            yield checked(name, "audit", "greedy")
        elif key not in generation.HARMLESS and value != generation.DEFAULTS.get(key):
            yield out_of_scope(name, "the caller sets such options of decoding")


def _length_limits(facts: Facts, reference: Declared, artifact: Sequence[Finding]) -> Iterator[Finding]:
    """A window's value is not enough: engines have read it, and then not applied it."""
    compared = [x.subject for x in artifact if not x.verdict.is_fault and SETTINGS in x.checked_by]
    ropes = set(reference.values("rope_type", "type"))
    for limit in facts.unreached:
        if limit.name == LengthLimit.ROPE and ropes and ropes <= _SAME_AT_EVERY_LENGTH:
            yield checked(str(limit), OUTPUT)
        elif limit.name == LengthLimit.BUCKET and any("relative_attention_max_distance" in key for key in compared):
            yield checked(str(limit), SETTINGS)
        else:
            advice = Message("Set ", SETTING["long_cap"], f" to {limit.long_cap}.")
            gap = not_examined(
                str(limit), "no probe reaches it", advice=advice, gap=limit.name.replace(" ", "-").lower()
            )
            gap = replace(gap, checked_by=(OUTPUT,))  # only a run could close it
            yield gap if limit.long_cap else out_of_scope(str(limit), "the model takes no input that crosses it")
