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
OUTPUT_ITEM = "the numbers that it computes"
# Advice that many gaps share.
WITH_THE_REFERENCE = "Run it where the reference and transformers are available."
RECORD_AGAIN = "Run it where the reference is available, without --frozen, or record the golden again."

_UNKNOWN = "the harness does not know it"
_AS_THE_REFERENCE = "Set it to the reference's value, or remove it if the reference does not have it."


class Verdict(StrEnum):
    """The status of a finding or a cell, gravest first."""

    OOM = "oom"
    HANG = "hang"
    CRASH = "crash"
    DEGENERATE = "degenerate"
    TP_DRIFT = "tp-drift"
    DRIFT = "drift"
    MISMATCH = "mismatch"
    OVER_LIMIT = "over-limit"  # faithful, and past a limit on quality
    INCONCLUSIVE = "inconclusive"  # no fault was found, but something that can change the output was not examined
    XFAIL = "xfail"
    SKIP = "skip"
    PASS = "pass"

    @property
    def is_fault(self) -> bool:
        return self not in (Verdict.INCONCLUSIVE, Verdict.XFAIL, Verdict.SKIP, Verdict.PASS)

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
    OUT_OF_SCOPE = "out-of-scope"  # of a probe or an item: the target does not offer it, or the user left it out


class FaultKind(StrEnum):
    """What sort of thing is wrong. The likeliest cause is first: each can bring about those after it."""

    FILES = "files"
    SERVER = "server"  # a step that a server adds to the model
    NOT_SHARDED = "not-sharded"
    EXCEPTION = "exception"
    SHARDING = "sharding"  # shown to lie in the split itself, such as in one expert or one stage
    SHAPE = "shape"
    NUMBERS = "numbers"
    TOKENS = "tokens"
    STOPPING = "stopping"
    IMAGES = "images"  # in one of the links between an image and the answer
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
    IMAGES = "images"  # from an image to the answer. The links of text do not depend on it.
    SHARDING = "sharding"
    RUNNING = "running"  # it ended before any link could be told


LINKS_IN_FILES = (Link.TOKENIZER, Link.WEIGHTS, Link.SETTINGS)


@dataclass(frozen=True)
class Probe(Generic[A]):
    """One question that a check asks, whose answer is an `A`. Reports and `xfail` know it by its name."""

    name: str
    title: str = ""  # its name in a sentence, where the name itself would not do
    required: bool = True  # false for one that an engine need not offer, such as beam search
    sees_every_token: bool = False  # it shows any fault that acts on every token
    suffices: bool = False  # it judges the output well enough for a pass, where no probe sees every token
    generates: bool = False  # the engine chooses its own tokens, where other probes force them
    is_long: bool = False
    is_a_feature: bool = False  # it tests a way to use the model, so a variant whose users never do can skip it
    is_secondary: bool = False  # it repeats what others show, so it counts only where nothing else has failed
    includes: tuple[str, ...] = ()  # the probes of a file whose faults it shows too, as the running model has them
    forces_routes: bool = True  # a mixture of experts is made to take the expected routes, where it can be


QUALITY = Probe[None]("quality")  # how far the output is from the reference's, rounding included
WORKER = Probe[None]("worker")  # names the end of a worker, beside a fault in the files


@dataclass(frozen=True)
class Control:
    """The reference with a fault planted, judged under a cell's own limit."""

    fault: str  # as it stands in a sentence
    used: float  # its share of the limit; up to 1, it would pass


@dataclass(frozen=True)
class Sharpness:
    """How small a fault the limit behind a finding can show."""

    hides_below: float  # nats RMS
    is_exact: bool = False  # the whole model was held to float32's limit
    too_wide: Phrase = ""  # why the limit is wider than this artifact deserves, so that keeping to it is no pass


@dataclass(frozen=True)
class Finding:
    """Its subject is a probe, or an item: a key, tensor, output or side file. Without one, it is about the cell.

    An item passes if a probe has checked it. One that is skipped is harmless, out of scope, or else a gap, which
    makes the cell inconclusive. A finding about the cell that passes is a note.
    """

    subject: str
    verdict: Verdict
    reason: Phrase = ""
    where: str = ""  # the worst place, for a fault
    # Error over noise, by measure: "rms", "position", "slice", "rounded". "token" is an expert's, over its output.
    ratios: dict[str, float] = field(default_factory=dict)
    used: float | None = None  # the largest share of a limit that was used; over 1 is outside
    kind: FaultKind = FaultKind.NUMBERS  # for a fault
    skip_cause: SkipCause | None = None
    link: Link | None = None  # by default its check's, or else the one that the cell tests
    advice: Phrase = ""  # what to change, or how to close a gap
    sharpness: Sharpness | None = None  # of its limit, where it has one
    probe: Probe[Any] | None = None  # `judge` sets it, from those that the check declares
    # For an item, the probes of which any one checks it. A wrong item fails the first, unless one has failed already.
    checked_by: tuple[str, ...] = ()
    in_doubt: str = ""  # for a fault or a gap that right output in float32 would clear: its name
    moves_numbers: bool = False  # a fault of the files that also shows as drift
    is_shown: bool = False  # a note that belongs beside a failure
    is_listed: bool = False  # an item that one of the lists of `HarmlessKeys` has
    gap: str = ""  # its name for --accept. `conclude` names each gap that has none.
    is_accepted: bool = False

    @property
    def is_item(self) -> bool:
        return bool(self.subject) and not self.probe

    @property
    def title(self) -> str:
        """Its subject, as it stands in a sentence."""
        return (self.probe and self.probe.title) or self.subject


def skipped(subject: str, cause: SkipCause, reason: Phrase, link: Link | None = None) -> Finding:
    return Finding(subject, Verdict.SKIP, reason, skip_cause=cause, link=link)


def note(text: Phrase, *, explains_a_failure: bool = False) -> Finding:
    return Finding("", Verdict.PASS, text, is_shown=explains_a_failure)


def checked(item: str, *probes: str) -> Finding:
    """An item that counts as checked if one of these probes runs."""
    return Finding(item, Verdict.PASS, checked_by=probes)


def out_of_scope(subject: str, reason: Phrase) -> Finding:
    """What the target does not hold or offer, or what the user left out. The result names it, and can still pass."""
    return skipped(subject, SkipCause.OUT_OF_SCOPE, reason)


def not_examined(item: str, reason: Phrase = _UNKNOWN, *, advice: Phrase = _AS_THE_REFERENCE, gap: str = "") -> Finding:
    """A gap. `advice` says how to close it. Items with the same `gap` are accepted together."""
    return Finding(item, Verdict.SKIP, reason, skip_cause=SkipCause.ENGINE, advice=advice, gap=gap)


def wrong(item: str, reason: str, *probes: str, is_sure: bool = True, moves_numbers: bool = True) -> Finding:
    """An item that differs. The reason goes on from its name: "is 256, and the reference's is 4,096".

    Without `is_sure`, it acts on every token and may only be spelled differently, which right output would show.
    """
    moves_numbers = moves_numbers and probes[0] == SETTINGS
    return Finding(
        item,
        Verdict.DRIFT if moves_numbers else Verdict.MISMATCH,
        reason,
        kind=FaultKind.FILES,
        link=next((link for link in LINKS_IN_FILES if link == probes[0]), Link.SETTINGS),
        checked_by=probes,
        in_doubt="" if is_sure else item,
        moves_numbers=moves_numbers,
    )


def gravest(findings: Iterable[Finding]) -> Finding:
    order = list(Verdict)
    return min(findings, key=lambda finding: (order.index(finding.verdict), -(finding.used or 0)))
