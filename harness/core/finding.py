"""A finding: what one probe, or one item of a model's files, has shown."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Generic, TypeVar

from harness.support.messages import Phrase

A = TypeVar("A")

# The subtlest real faults known to us (a wrong GELU, an ignored epsilon) move log-probabilities
# by about this much, in nats RMS.
SUBTLE_FAULT = 1e-3

SETTINGS = "settings"  # the probe that compares an artifact's settings with the reference's
OUTPUT = "output"  # among an item's `checked_by`: any probe that sees every token
WHOLE_MODEL = "the reference's config"  # the item that any judged output checks


class Verdict(StrEnum):
    """The status of a finding or a cell, gravest first."""

    OOM = "oom"
    HANG = "hang"
    CRASH = "crash"
    DEGENERATE = "degenerate"
    TP_DRIFT = "tp-drift"
    DRIFT = "drift"
    MISMATCH = "mismatch"
    OVER_LIMIT = "over-limit"  # faithful, and not as good as the user demands
    XFAIL = "xfail"
    SKIP = "skip"
    PASS = "pass"

    @property
    def is_fault(self) -> bool:
        return self not in (Verdict.XFAIL, Verdict.SKIP, Verdict.PASS)

    @property
    def breaks_a_link(self) -> bool:
        return self.is_fault and self is not Verdict.OVER_LIMIT

    def is_declared_by(self, declared: "Verdict") -> bool:
        """Whether an `xfail` of that verdict covers this one. Wrong numbers also cost quality."""
        return self is declared or (self, declared) == (Verdict.OVER_LIMIT, Verdict.DRIFT)


class SkipCause(StrEnum):
    NOT_APPLICABLE = "not-applicable"  # to this model, on any machine
    ENGINE = "engine"  # the engine cannot serve it
    MACHINE = "machine"  # this machine cannot
    EARLIER_STEP = "earlier-step"  # installing, converting or another cell failed
    UNFINISHED = "unfinished"  # the run ended first, or never came to it


class FaultKind(StrEnum):
    """What sort of thing is wrong. The likeliest cause is first: each can bring about those after it."""

    FILES = "files"
    SERVER = "server"  # a step that a server adds to the model
    NOT_SHARDED = "not-sharded"
    EXCEPTION = "exception"
    SHAPE = "shape"
    NUMBERS = "numbers"
    TOKENS = "tokens"
    STOPPING = "stopping"
    QUALITY = "quality"


class Link(StrEnum):
    """A step on the way from the reference to what is served."""

    REFERENCE = "reference"
    REQUEST = "request"  # whether the model gets the right tokens, and its choice is taken as it is
    TOKENIZER = "tokenizer"
    WEIGHTS = "weights"
    SETTINGS = "settings"
    CONVERSION = "conversion"  # float32 output, against the reference's
    GRAPH = "graph"  # float32 output, against the reference's with the same rounded weights
    PRECISION = "precision"  # output in a lower precision, after `conversion`
    KERNELS = "kernels"  # output in a lower precision, after `graph`
    MODEL = "model"  # all from the weights to the kernels, where they can only be run together
    SERVING = "serving"  # caches, batches and streams
    SHARDING = "sharding"
    RUNNING = "running"  # it ended before any link could be told


LINKS_IN_FILES = (Link.TOKENIZER, Link.WEIGHTS, Link.SETTINGS)


@dataclass(frozen=True)
class Probe(Generic[A]):
    """One question that a check asks, whose answer is an `A`. Reports and `xfail` know it by its name."""

    name: str
    title: str = ""  # its name in a sentence, where the name itself would not do
    required: bool = False  # a pass without it is only a pass in part
    sees_every_token: bool = False  # it shows any fault that acts on every token
    suffices: bool = False  # it judges the output well enough for a pass, where no probe sees every token
    generates: bool = False  # the engine chooses its own tokens, where other probes force them
    is_long: bool = False
    is_secondary: bool = False  # it repeats what others show, so it counts only where nothing else has failed
    forces_routes: bool = True  # a mixture of experts is made to take the expected routes, where it can be


@dataclass(frozen=True)
class Sharpness:
    """How small a fault the limit behind a finding can show."""

    hides_below: float  # nats RMS
    is_exact: bool = False  # the whole model was held to float32's limit
    too_wide: Phrase = ""  # why the limit is wider than this artifact deserves, so that keeping to it is no pass


@dataclass(frozen=True)
class Finding:
    """Its subject is a probe, or an item: a key, tensor, output or side file. Without one, it is about the cell.

    An item passes if a probe has checked it. One that is skipped was not examined, or is harmless if that was
    `NOT_APPLICABLE`. A finding about the cell that passes is a note.
    """

    subject: str
    verdict: Verdict
    reason: Phrase = ""
    where: str = ""  # the worst place, for a fault
    # Error over noise, by measure: "rms", "position", "slice", "rounded".
    ratios: dict[str, float] = field(default_factory=dict)
    used: float | None = None  # the largest share of a limit that was used; over 1 is outside
    kind: FaultKind = FaultKind.NUMBERS  # for a fault
    skip_cause: SkipCause | None = None
    link: Link | None = None  # by default its check's, or else the one that the cell tests
    advice: Phrase = ""  # what to change
    sharpness: Sharpness | None = None  # of its limit, where it has one
    probe: Probe[Any] | None = None  # `judge` sets it, from those that the check declares
    # For an item, the probes of which any one checks it. A wrong item fails the first, unless one has failed already.
    checked_by: tuple[str, ...] = ()
    in_doubt: str = ""  # for a fault that right output in float32 would overrule: the name of what differs
    moves_numbers: bool = False  # a fault of the files that also shows as drift
    is_shown: bool = False  # a harmless item that is still worth a note, or a note that belongs beside a failure

    @property
    def is_item(self) -> bool:
        return bool(self.subject) and not self.probe

    @property
    def is_harmless(self) -> bool:
        return self.skip_cause is SkipCause.NOT_APPLICABLE


def skipped(subject: str, cause: SkipCause, reason: Phrase, link: Link | None = None) -> Finding:
    return Finding(subject, Verdict.SKIP, reason, skip_cause=cause, link=link)


def note(text: Phrase, *, explains_a_failure: bool = False) -> Finding:
    return Finding("", Verdict.PASS, text, is_shown=explains_a_failure)


def checked(item: str, *probes: str) -> Finding:
    """An item that counts as checked if one of these probes runs."""
    return Finding(item, Verdict.PASS, checked_by=probes)


def harmless(item: str, reason: Phrase) -> Finding:
    return skipped(item, SkipCause.NOT_APPLICABLE, reason)


def noted(item: str, reason: Phrase) -> Finding:
    """An item that is harmless to the model, and still worth a line."""
    return Finding(item, Verdict.SKIP, reason, skip_cause=SkipCause.NOT_APPLICABLE, is_shown=True)


def not_examined(item: str, reason: Phrase = "the harness does not know it") -> Finding:
    return skipped(item, SkipCause.ENGINE, reason)


def wrong(item: str, reason: str, *probes: str, is_sure: bool = True) -> Finding:
    """An item that differs. The reason goes on from its name: "is 256, and the reference's is 4,096".

    Without `is_sure`, it acts on every token and may only be spelled differently, which right output would show.
    """
    is_a_setting = probes[0] == SETTINGS
    return Finding(
        item,
        Verdict.DRIFT if is_a_setting else Verdict.MISMATCH,
        reason,
        kind=FaultKind.FILES,
        link=next((link for link in LINKS_IN_FILES if link == probes[0]), Link.SETTINGS),
        checked_by=probes,
        in_doubt="" if is_sure else item,
        moves_numbers=is_a_setting,
    )


def gravest(findings: Iterable[Finding]) -> Finding:
    order = list(Verdict)
    return min(findings, key=lambda finding: (order.index(finding.verdict), -(finding.used or 0)))
