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
    XFAIL = "xfail"
    SKIP = "skip"
    PASS = "pass"

    @property
    def is_fault(self) -> bool:
        return self not in (Verdict.XFAIL, Verdict.SKIP, Verdict.PASS)


@dataclass(frozen=True)
class Finding:
    probe: str
    verdict: Verdict
    reason: str = ""
    where: str = ""  # the worst place, for a fault
    # Error over noise, by measure: "rms", "position", "slice", "rounded".
    ratios: dict[str, float] = field(default_factory=dict)
    used: float | None = None  # the largest share of a budget that was used; over 1 is outside


def gravest(findings: Iterable[Finding]) -> Finding:
    order = list(Verdict)
    return min(findings, key=lambda finding: (order.index(finding.verdict), -(finding.used or 0)))
