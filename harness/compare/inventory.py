"""Every item of an artifact and of its reference ends as checked, harmless or not examined, unless it is wrong."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from harness.compare.verdict import FaultKind, Finding, Link, SkipCause, Verdict
from harness.support.spelling import counted, some_of

SETTINGS = "settings"
WHOLE_MODEL = "the reference's config"  # the item that any judged output checks
BY_OUTPUT = ("batched", "head")  # the probes that see whatever acts on every token


class Standing(StrEnum):
    CHECKED = "checked"
    HARMLESS = "harmless"
    NOTED = "noted"  # harmless to the model, and still worth a line
    NOT_EXAMINED = "not examined"
    WRONG = "wrong"
    SUSPECT = (
        "suspect"  # wrong, unless the output is right: it acts on every token, so it may only be spelled otherwise
    )


@dataclass(frozen=True)
class Item:
    """A key, token table, tensor, side file or output."""

    name: str
    standing: Standing
    reason: str = ""
    # Any one of these checks it. A wrong item fails the first, unless one of them has shown the fault already.
    probes: Sequence[str] = ()


def checked(name: str, *probes: str) -> Item:
    return Item(name, Standing.CHECKED, probes=probes)


def harmless(name: str, reason: str) -> Item:
    return Item(name, Standing.HARMLESS, reason)


def noted(name: str, reason: str) -> Item:
    return Item(name, Standing.NOTED, reason)


def not_examined(name: str, reason: str = "the harness does not know it") -> Item:
    return Item(name, Standing.NOT_EXAMINED, reason)


def wrong(name: str, reason: str, *probes: str) -> Item:
    """The reason goes on from the name: "is 256, and the reference's is 4,096"."""
    return Item(name, Standing.WRONG, reason, probes)


def with_faults_of(
    items: Sequence[Item], findings: Sequence[Finding], link: Link, *, output_is_right: bool
) -> tuple[list[Item], list[Finding]]:
    """Adds a finding for each probe that has wrong items, and one for settings that are right."""
    if output_is_right:
        items = [_overruled(item) if item.standing is Standing.SUSPECT else item for item in items]
    failed = {finding.probe for finding in findings if finding.verdict.is_fault}
    faults: dict[str, list[str]] = {}
    for item in items:
        if item.standing in (Standing.WRONG, Standing.SUSPECT) and failed.isdisjoint(item.probes):
            faults.setdefault(item.probes[0], []).append(f"{item.name} {item.reason}")
    added = [_fault(probe, some_of(reasons, "; "), link) for probe, reasons in faults.items()]
    if SETTINGS not in faults and (
        count := sum(x.standing is Standing.CHECKED and SETTINGS in x.probes for x in items)
    ):
        added.append(Finding(SETTINGS, Verdict.PASS, f"{counted(count, 'value')} as in the reference", link=link))
    return list(items), [*(finding for finding in findings if finding.probe not in faults), *added]


def settled(items: Iterable[Item], findings: Sequence[Finding]) -> list[Item]:
    """An item is checked only if one of its probes ran. Wrong items are left out, as the findings have them."""
    by_probe = {finding.probe: finding for finding in findings}
    left = [item for item in items if item.standing not in (Standing.WRONG, Standing.SUSPECT)]
    return [_by_its_probes(item, by_probe) if item.standing is Standing.CHECKED else item for item in left]


def _by_its_probes(item: Item, findings: dict[str, Finding]) -> Item:
    own = [findings[probe] for probe in item.probes if probe in findings]
    if ran := [finding.probe for finding in own if finding.verdict is not Verdict.SKIP]:
        return replace(item, probes=ran[:1])
    if own and all(finding.skip_cause is SkipCause.NOT_APPLICABLE for finding in own):
        return harmless(item.name, own[-1].reason)
    return not_examined(item.name, own[-1].reason if own else f"the {item.probes[0]} probe did not run")


def _overruled(item: Item) -> Item:
    return not_examined(item.name, f"it {item.reason}, and yet the output is right on the inputs that were tried")


def _fault(probe: str, reason: str, link: Link) -> Finding:
    if probe == SETTINGS:
        return Finding(probe, Verdict.DRIFT, reason, kind=FaultKind.FILES, link=link, moves_numbers=True)
    link = Link.TOKENIZER if probe == Link.TOKENIZER else Link.CONVERSION
    return Finding(probe, Verdict.MISMATCH, reason, kind=FaultKind.FILES, link=link)
