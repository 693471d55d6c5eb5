"""The verdicts, and the finding of one probe."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum


class Verdict(StrEnum):
    """Gravest first."""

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

    def is_declared_by(self, declared: "Verdict") -> bool:
        """Case files that are older than `over-limit` call it `drift`."""
        return self is declared or (self, declared) == (Verdict.OVER_LIMIT, Verdict.DRIFT)


class SkipCause(StrEnum):
    NOT_APPLICABLE = "not-applicable"  # to this model, on any machine
    ENGINE = "engine"  # the engine cannot serve it
    MACHINE = "machine"  # this machine cannot
    EARLIER_STEP = "earlier-step"  # installing, converting or another cell failed
    UNFINISHED = "unfinished"  # the run ended first


class FaultKind(StrEnum):
    """The likeliest cause first: each can bring about those after it."""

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
    """The steps from the reference to what is served. Two have finer names where rounded weights were checked."""

    REQUEST = "request"  # of a server: whether the model gets the right tokens, and its choice is taken as it is
    TOKENIZER = "tokenizer"
    WEIGHTS = "weights"
    CONVERSION = "conversion"
    GRAPH = "graph"
    PRECISION = "precision"
    KERNELS = "kernels"
    MODEL = "model"  # all of the above at once, as a server shows it
    SERVING = "serving"  # its cache, batches and streams
    SHARDING = "sharding"


@dataclass(frozen=True)
class Finding:
    probe: str
    verdict: Verdict
    reason: str = ""
    where: str = ""  # the worst place, for a fault
    # Error over noise, by measure: "rms", "position", "slice", "rounded".
    ratios: dict[str, float] = field(default_factory=dict)
    used: float | None = None  # the largest share of a limit that was used; over 1 is outside
    kind: FaultKind = FaultKind.NUMBERS  # for a fault
    skip_cause: SkipCause | None = None
    link: Link = Link.CONVERSION  # the one that it is about
    may_be_a_layout: bool = False  # a fault of the weights that falls away if the graph gives the reference's output
    moves_numbers: bool = False  # a fault of the files that also shows as drift
    advice: str = ""  # what to change


def skipped(probe: str, cause: SkipCause, reason: str, link: Link = Link.CONVERSION) -> Finding:
    return Finding(probe, Verdict.SKIP, reason, skip_cause=cause, link=link)


def gravest(findings: Iterable[Finding]) -> Finding:
    order = list(Verdict)
    return min(findings, key=lambda finding: (order.index(finding.verdict), -(finding.used or 0)))
