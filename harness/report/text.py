"""A failure in words, the same for the terminal and for pytest."""

import re
import textwrap
from collections.abc import Sequence

from harness.compare.logits import quoted
from harness.compare.verdict import Verdict
from harness.report.model import CellResult, ProbeResult

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MOST_SHOWN = 64  # characters of a text, so that its line fits 80 columns


def printable(text: str) -> str:
    """Prompts, tokens and logs are data: none of their characters may steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def probe_line(probe: ProbeResult) -> str:
    used = f"{probe.used:.0%} of the budget" if probe.used is not None and probe.verdict is Verdict.PASS else ""
    return f"{probe.probe:<13}{probe.verdict:<11}{'; '.join(filter(None, (used, probe.reason)))}".rstrip()


def hidden_faults(cell: CellResult) -> list[ProbeResult]:
    """Wrong numbers that a graver verdict would otherwise hide."""
    wrong = [probe for probe in cell.probes if probe.verdict in (Verdict.DRIFT, Verdict.TP_DRIFT)]
    return wrong[:1] if any(probe.verdict is Verdict.CRASH for probe in cell.probes) else []


def first_failures(cells: Sequence[CellResult]) -> list[tuple[CellResult, int]]:
    """For each broken link, the cell nearest to it, and how many more fail behind it."""
    groups: dict[tuple[str, ...], list[CellResult]] = {}
    for cell in (cell for cell in cells if cell.failed):
        groups.setdefault((cell.subject, cell.link, "" if cell.link == "reference" else cell.variant), []).append(cell)
    return [
        (min(group, key=lambda cell: (cell.ranks, cell.dtype != "float32", not cell.is_reference)), len(group) - 1)
        for group in groups.values()
    ]


def text_lines(cell: CellResult) -> list[str]:
    """The output that leaves the reference's soonest, where greedy decoding went wrong."""
    greedy_failed = any(probe.probe == "greedy" and probe.verdict.is_fault for probe in cell.probes)
    if not greedy_failed or not (parted := [text for text in cell.texts if text.parts_at is not None]):
        return []
    text = min(parted, key=lambda text: (text.parts_at, len(set(text.actual))))
    rows = {"prompt": text.prompt, "expected": "".join(text.expected), "got": "".join(text.actual)}
    return [f"{label:<10}{quoted(_shortened(value.strip()))}" for label, value in rows.items()]


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_SHOWN else text[: _MOST_SHOWN - 1] + "…"


def known_fault_text(cell: CellResult) -> str:
    body = textwrap.indent("\n".join([cell.reason[0].upper() + cell.reason[1:], *text_lines(cell)]), "  ")
    return printable(f"XFAIL {cell.title}\n{body}")


def failure_text(cell: CellResult) -> str:
    lines = [cell.reason[0].upper() + cell.reason[1:] + ".", cell.where, *text_lines(cell)]
    lines += [f"Also {probe.verdict}: {probe.reason} [{probe.probe}]." for probe in hidden_faults(cell)]
    faulty = [probe.probe for probe in cell.probes if probe.verdict.is_fault]
    if passed := faulty and [probe.probe for probe in cell.probes if probe.verdict is Verdict.PASS]:
        lines += [f"Failed: {', '.join(faulty)}.", f"Passed: {', '.join(passed)}."]
    lines += [textwrap.indent(cell.details, "| "), f"First broken link: {cell.link}." * bool(cell.link)]
    lines += [note for note in cell.notes if "overflows" in note] + [f"Again: {cell.again}"]
    body = textwrap.indent("\n".join(filter(None, lines)), "  ")
    return printable(f"FAIL {cell.title}: {cell.verdict}\n{body}")
