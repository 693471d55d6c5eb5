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
    checked,
    harmless,
    not_examined,
    noted,
)
from harness.golden.declared import DECLARED, OTHER_MODALITIES, Declared
from harness.golden.golden import Facts, LengthLimit
from harness.inventory.side_files import DECODING_DEFAULT, INCIDENTAL
from harness.support.messages import SETTING, Message
from harness.weights.schemes import known_scheme

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder
    from harness.sources.recorded import Files

_OF_WHISPER = ("lang_to_id", "task_to_id", "is_multilingual", "alignment_heads")
_SAME_AT_EVERY_LENGTH = {"llama3", "yarn", "linear"}  # kinds of RoPE


@dataclass(frozen=True)
class Inventory:
    of_artifact: list[Finding]
    facts: Facts
    declared: Declared
    same_code: bool  # the variant runs on the library that the reference does


class Settings(FileCheck):
    probes = (Probe[None](SETTINGS),)
    link = Link.SETTINGS
    part, needs_its_part = DECLARED, False

    def record(self, reference: "Recorder") -> Declared:
        from harness.reference.declared import declared_by

        return declared_by(Path(reference.path))

    async def ask(self, files: "Files") -> Inventory:
        golden = files.recorded.golden
        declared = replace(golden.declared, tokenizer_ends=sorted(set(golden.facts.end_ids) - golden.declared.end_ids))
        originals = await files.recorded.reference.small_files() if files.has_own_files else None
        items = await asyncio.to_thread(lambda: list(files.artifact.items(declared, originals)))
        if golden.is_seeded:
            wordless = "a seeded model knows no words"
            items = [harmless(x.subject, wordless) if Link.TOKENIZER in x.checked_by[:1] else x for x in items]
        return Inventory(items, golden.facts, declared, files.runs_on_reference_code)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        if found := evidence.get(Inventory):
            yield from found.of_artifact
            yield from reference_items(found.facts, found.declared, found.of_artifact, same_code=found.same_code)


def reference_items(
    facts: Facts, reference: Declared, artifact: Sequence[Finding], *, same_code: bool
) -> Iterator[Finding]:
    """The items of the reference itself that bear on its behaviour."""
    yield checked(WHOLE_MODEL, OUTPUT)
    if same_code:
        yield from (noted(str(x), Message(f"No probe reaches {x}", _how_to_reach(x))) for x in facts.unreached)
    else:
        yield from _length_limits(facts, reference, artifact)
    for key, part in OTHER_MODALITIES.items():
        if reference.config.get(key) or reference.written.get(key):
            yield not_examined(f"the reference's {part}", "only its text model is checked")
    if scheme := known_scheme(reference.written):
        said = f"The reference is quantized as {scheme.name}. It was dequantized, and its activations were not rounded"
        yield noted("the reference's quantization", said)
    if facts.head_outputs:
        yield checked("the reference's head", "head")
    elif facts.head or reference.modules:
        yield harmless("the reference's head", "only what the artifact itself gives is judged")
    for key in reference.generation if facts.task != "encoder" else ():
        name = f"the reference's generation_config.json: {key}"
        if key.endswith(("_token_id", "suppress_tokens")) or key in _OF_WHISPER:
            yield checked(name, "audit", "greedy")
        elif DECODING_DEFAULT.search(key) or INCIDENTAL.search(key):
            yield harmless(name, "it is only a default of the serving side")
        else:
            yield not_examined(name)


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
            yield not_examined(str(limit), Message("no probe reaches it", _how_to_reach(limit)))


def _how_to_reach(limit: LengthLimit) -> Message:
    return Message("; set ", SETTING["long_cap"], f" to {limit.long_cap}") if limit.long_cap else Message()
