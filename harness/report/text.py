"""A failure in words, the same for the terminal and for pytest."""

import re
from collections.abc import Sequence

from harness.compare.faults import distinct_faults
from harness.compare.verdict import Link, Verdict
from harness.report.model import CellResult, ProbeResult
from harness.support.spelling import one_line, quoted, some_of

# An exception's frames, each with its source lines. The stack of a hang or a signal reads "line 7 in", and stays.
_TRACEBACK = re.compile(r'^(Traceback \(most recent call last\):|  File ".*", line \d+, in .*|    .*)\n?', re.M)
_MOST_SHOWN = 64  # characters of a text, so that its line fits 80 columns
SEEN, SEE = "Seen: ", "See "  # how the notes on a known fault start
LINKS = {
    "reference": "transformers itself no longer gives the recorded output.",
    "conversion": "The converted model is not the reference, even in float32.",
    "weights": "The file holds other weights: convert it again, from the reference.",
    "graph": "The weights are right, and the model computed from them is not: a converter's or engine's fault.",
    "precision": "It is right in float32, and this precision adds more error than rounding explains.",
    "kernels": "Weights and graph are right, and this precision's kernels add more error than rounding explains.",
    "sharding": "One rank is right, so the fault lies in how the engine splits the model, and not in its weights.",
}


def link_text(cell: CellResult) -> str:
    if not cell.converted:
        return "The converter gave no model."
    if cell.link == "conversion" and cell.broken_links == {Link.TOKENIZER}:
        return "The model is right, and text would reach it as other tokens: mend its tokenizer or template."
    return LINKS.get(cell.link, "")


def probe_line(probe: ProbeResult) -> str:
    used = f"error at {probe.used:.0%} of the limit" if probe.used is not None and probe.verdict is Verdict.PASS else ""
    return one_line(f"{probe.probe:<13}{probe.verdict:<11}{'; '.join(filter(None, (used, probe.reason)))}".rstrip())


def left_out_text(cell: CellResult) -> str:
    """The probes that did not run, by reason."""
    by_reason: dict[str, list[str]] = {}
    for probe in cell.left_out:
        by_reason.setdefault(probe.reason, []).append(probe.probe)
    return " ".join(f"Not run: {', '.join(names)} ({reason})." for reason, names in by_reason.items())


def unexamined_lines(cell: CellResult) -> list[str]:
    """A line for each reason. A failed cell has none: what its fault kept from running would bury the fault."""
    by_reason: dict[str, list[str]] = {}
    for each in cell.not_examined if cell.ran and not cell.failed else ():
        by_reason.setdefault(each.reason, []).append(each.item)
    return [f"Not examined: {some_of(names, most=6)} ({reason})." for reason, names in by_reason.items()]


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


def known_fault_notes(cell: CellResult) -> list[str]:
    return [note for note in cell.notes if cell.verdict is Verdict.XFAIL and note.startswith((SEEN, SEE))]


def known_fault_text(cell: CellResult) -> str:
    return _block(f"XFAIL {cell.title}", [_sentence(cell.reason), *text_lines(cell), *known_fault_notes(cell)])


def other_faults(cell: CellResult) -> list[str]:
    """Each distinct fault beside the one that the cell's reason gives."""
    worst = [fault.worst for fault in distinct_faults(cell.findings)]
    others = [x for x in worst if f"{x.reason} [{x.probe}]" not in cell.reason]
    return [f"Also {x.verdict}: {x.reason} [{x.probe}]. {x.where} {x.advice}".rstrip() for x in others]


def failure_text(cell: CellResult) -> str:
    lines = [_sentence(cell.reason), cell.where, *text_lines(cell), *other_faults(cell)]
    faulty = dict.fromkeys(probe.probe for probe in cell.probes if probe.verdict.is_fault)
    if passed := faulty and [probe.probe for probe in cell.probes if probe.verdict is Verdict.PASS]:
        lines += [f"Checks that failed: {', '.join(faulty)}.", f"Checks that passed: {', '.join(passed)}."]
    lines += [f"| {line}" for line in _without_tracebacks(cell.details).splitlines()]
    if cell.link:
        lines.append(f"First broken link: {cell.link}. {link_text(cell)}".rstrip())
    lines += [note for note in cell.notes if "overflows" in note] + [f"Again: {cell.again}"]
    return _block(f"FAIL {cell.title}: {cell.verdict}", lines)


def _without_tracebacks(log: str) -> str:
    """The reason names the exception, and report.html has the whole log."""
    return _TRACEBACK.sub("", log)


def _sentence(text: str) -> str:
    """A key's or a tensor's name keeps its spelling."""
    starts_with_a_name = re.match(r"\S*[._/]\w", text)
    return (text if starts_with_a_name else text[0].upper() + text[1:]).rstrip(".") + "."


def _block(head: str, lines: Sequence[str]) -> str:
    return "\n".join([one_line(head), *(f"  {one_line(line)}" for line in lines if line)])
