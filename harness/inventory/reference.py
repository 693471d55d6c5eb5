"""The items of the reference itself that bear on its behaviour."""

from collections.abc import Iterator, Sequence

from harness.compare.inventory import (
    BY_OUTPUT,
    SETTINGS,
    WHOLE_MODEL,
    Item,
    Standing,
    checked,
    harmless,
    not_examined,
    noted,
)
from harness.inventory.side_files import DECODING_DEFAULT, INCIDENTAL
from harness.trace.declared import OTHER_MODALITIES, Declared
from harness.trace.golden import Facts
from harness.weights.schemes import known_scheme

_OF_WHISPER = ("lang_to_id", "task_to_id", "is_multilingual", "alignment_heads")
_SAME_AT_EVERY_LENGTH = {"llama3", "yarn", "linear"}  # kinds of RoPE


def reference_items(facts: Facts, reference: Declared, artifact: Sequence[Item], *, same_code: bool) -> Iterator[Item]:
    """`same_code`: the variant runs on the library that the reference does."""
    yield checked(WHOLE_MODEL, *BY_OUTPUT)
    if same_code:
        yield from (noted(limit, f"No probe reaches {limit}") for limit in facts.unreached)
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


def _length_limits(facts: Facts, reference: Declared, artifact: Sequence[Item]) -> Iterator[Item]:
    """A window's value is not enough: engines have read it, and then not applied it."""
    compared = " ".join(x.name for x in artifact if x.standing is Standing.CHECKED and SETTINGS in x.probes)
    ropes = set(reference.values("rope_type", "type"))
    for limit in facts.unreached:
        name, _, mend = limit.partition("; ")
        if "RoPE" in name and ropes and ropes <= _SAME_AT_EVERY_LENGTH:
            yield checked(name, *BY_OUTPUT)
        elif "bucket" in name and "relative_attention_max_distance" in compared:
            yield checked(name, SETTINGS)
        else:
            yield not_examined(name, f"no probe reaches it{'; ' if mend else ''}{mend}")
