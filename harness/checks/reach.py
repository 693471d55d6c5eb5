"""Sees to it that a golden has an input of the length that `long_cap` names."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from harness.core.check import Evidence, ModelCheck
from harness.core.finding import RECORD_AGAIN, Finding, not_examined
from harness.core.inputs import Inputs
from harness.golden.golden import Golden
from harness.golden.parts import Part
from harness.inventory.settings import LONGEST

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder

_RESERVED = 2  # positions that some models keep for padding


def _falls_short(golden: Golden, inputs: Inputs) -> bool:
    lengths = (
        [length - _RESERVED for length in golden.declared.values(*LONGEST)]
        if golden.facts.task != "encoder-decoder"
        else []
    )
    takes_tokens = bool(golden.positions) and not golden.facts.image_shape
    return inputs.reaches_cap and takes_tokens and golden.longest(golden.rows) < min([inputs.long_cap, *lengths])


# Every recording adds that input. This part marks a golden whose model takes no longer one than it has.
REACH = Part[int]("longest input", int, applies=_falls_short, with_entries=True)


class Reach(ModelCheck):
    part, needs_its_part = REACH, False

    def record(self, reference: "Recorder") -> int:
        return reference.golden.longest(reference.golden.rows)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        if REACH.name in evidence.missing:
            item, longest = (
                f"inputs of {evidence.inputs.long_cap:,} tokens",
                evidence.golden.longest(evidence.golden.rows),
            )
            yield not_examined(item, f"the golden's longest has {longest:,}", advice=RECORD_AGAIN, gap="long-cap")
