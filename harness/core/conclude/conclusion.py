"""What `conclude` takes, and what it gives."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from harness.core.cell import Cell
from harness.core.finding import Control, FaultKind, Finding, Link, SkipCause, Verdict
from harness.support.messages import Phrase


@dataclass(frozen=True, kw_only=True)
class Judged:
    """A cell, with the findings of all its checks."""

    cell: Cell
    findings: Sequence[Finding]
    tests: Link = Link.CONVERSION  # the link that its output tests
    not_run: Phrase = ""  # why its scope is only the files
    is_rounded: bool = False  # its weights are stored in another type than float32
    converted: bool = True  # false where the converter itself failed
    is_reference: bool = False  # plain transformers, on the reference's own files
    as_recorded: bool = True  # its transformers is the one that recorded the golden
    sizes: Mapping[str, float] = field(default_factory=dict)  # its distance from the reference, by the limits' keys
    own_limits: Mapping[str, float] = field(default_factory=dict)  # the user's, on quality
    unverified: Finding | None = None  # where nothing has checked its weights: the gap that this may be
    controls: Sequence[Control] = ()
    accepted: Collection[str] = ()  # the gaps that the user goes on without


@dataclass(frozen=True)
class SeenFault:
    """A declared fault that showed as it was declared."""

    reason: str
    seen: Sequence[Phrase]
    link: str = ""  # to its report


@dataclass(frozen=True, kw_only=True)
class Conclusion:
    verdict: Verdict
    findings: Sequence[Finding]
    reason: Phrase = ""
    where: str = ""
    failed: bool = False  # also true for a pass where a known fault was declared
    skip_cause: SkipCause | None = None
    cause: Finding | None = None  # the one that the reason tells
    links: Sequence[Link] = ()  # the first broken link of the chain, or several that no cell tells apart
    suspects: Sequence[Link] = ()  # those, or the part of the files in which the fault was found
    known_fault: SeenFault | None = None

    @property
    def probes(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.probe]

    @property
    def hides_below(self) -> float | None:
        return max((x.sharpness.hides_below for x in self.findings if x.sharpness and judges_output(x)), default=None)

    @property
    def has_right_output(self) -> bool:
        """Whether it ran, and has no fault but in its weights, tokenizer or quality, which ranks do not change."""
        faults = [x for x in self.findings if x.verdict.is_fault and x.kind is not FaultKind.QUALITY]
        return any(map(judges_output, self.findings)) and all(x.link in (Link.WEIGHTS, Link.TOKENIZER) for x in faults)


@dataclass(frozen=True, kw_only=True)
class EarlierCells:
    """The cells that test the links before a cell's own, as far as the run has them. None is the cell itself."""

    reference: Sequence[Verdict] = ()  # of the case's plain transformers variants, in float32 on one rank
    float32: Conclusion | None = None  # the variant in float32, on one rank
    one_rank: Conclusion | None = None  # the variant in the same precision, on one rank


def judges_output(finding: Finding) -> bool:
    probe = finding.probe
    return bool(probe and (probe.sees_every_token or probe.suffices)) and finding.verdict is not Verdict.SKIP
