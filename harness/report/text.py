"""A failure in words, the same for the terminal and for pytest."""

import json
import re
from collections.abc import Sequence

from harness.core.conclude.faults import distinct_faults
from harness.core.finding import LINKS_IN_FILES, OUTPUT, OUTPUT_ITEM, WHOLE_MODEL, FaultKind, Finding, Link, Verdict
from harness.report.model import CellResult, link_text
from harness.report.words import advice_lines, leading_fault, to_do, verdict_on_failure, verdict_on_pass
from harness.support.spelling import one_line, quoted, sentence, some_of

# An exception's frames, each with its source lines. The stack of a hang or a signal reads "line 7 in", and stays.
_TRACEBACK = re.compile(r'^(Traceback \(most recent call last\):|  File ".*", line \d+, in .*|    .*)\n?', re.M)
_MOST_SHOWN = 64  # characters of a text, so that its line fits 80 columns


def probe_line(probe: Finding) -> str:
    used = f"error at {probe.used:.0%} of the limit" if probe.used is not None and probe.verdict is Verdict.PASS else ""
    return one_line(
        f"{probe.subject:<12} {probe.verdict:<10} {'; '.join(filter(None, (used, str(probe.reason))))}".rstrip()
    )


def unexamined_lines(cell: CellResult) -> list[str]:
    """A line for each reason. All that a fault kept from running is one item, or it would bury the fault."""
    has_numbers = any(x.used is not None and x.link is not Link.SERVING for x in cell.probes)
    by_reason: dict[tuple[str, bool], dict[str, None]] = {}
    for gap in cell.not_examined:
        if not (cell.failed and (gap.never_asked or (gap.waits and has_numbers))):
            item = OUTPUT_ITEM if gap.item == WHOLE_MODEL or (gap.waits and not has_numbers) else gap.item
            by_reason.setdefault((gap.reason, gap.accepted), {})[item] = None
    return [
        f"Not examined{', and accepted' if accepted else ''}: {some_of(list(items), most=6)} ({reason})."
        for (reason, accepted), items in by_reason.items()
    ]


def gap_lines(cells: Sequence[CellResult], accept_flag: str = "--accept") -> list[str]:
    """What these cells lack, how to supply it, and how to go on without it."""
    gaps = [gap for cell in cells if cell.is_inconclusive for gap in cell.not_examined if not gap.accepted]
    lines = [line for cell in cells for line in unexamined_lines(cell)]
    lines += [f"To get a verdict: {gap.advice}" for gap in gaps]
    # To go on without the output would pass any model, so that is never suggested.
    if (names := list(dict.fromkeys(gap.name for gap in gaps))) and OUTPUT not in names:
        in_a_case = "" if cells[0].shown_as else f", or accept = {json.dumps(names, ensure_ascii=False)} in the variant"
        lines.append(f"To go on without: {' '.join(f'{accept_flag} {name}' for name in names)}{in_a_case}")
    return list(dict.fromkeys(lines))


def scope_line(cells: Sequence[CellResult]) -> str:
    """How long their longest input was, and what the target does not offer or the user left out."""
    by_reason: dict[str, dict[str, None]] = {}
    for reason, items in (each for cell in cells for each in cell.out_of_scope.items()):
        by_reason.setdefault(reason, {}).update(dict.fromkeys(OUTPUT_ITEM if x == WHOLE_MODEL else x for x in items))
    left_out = [
        f"{some_of(sorted(items, key=lambda item: item != OUTPUT_ITEM))} ({reason})"  # the largest omission first
        for reason, items in by_reason.items()
    ]
    longest = max(cell.longest_input for cell in cells)
    parts = [f"the longest input had {longest:,} tokens."] if longest else []
    parts += [f"{'Not' if parts else 'not'} covered: {'; '.join(left_out)}."] if left_out else []
    return f"Scope: {' '.join(parts)}" if parts else ""


def by_variant(cells: Sequence[CellResult]) -> list[list[CellResult]]:
    groups: dict[tuple[str, str], list[CellResult]] = {}
    for cell in cells:
        groups.setdefault((cell.subject, cell.variant), []).append(cell)
    return list(groups.values())


def is_sound(cells: Sequence[CellResult]) -> bool:
    return not any(cell.failed or cell.verdict is Verdict.XFAIL for cell in cells)


def first_failures(cells: Sequence[CellResult]) -> list[tuple[CellResult, list[CellResult]]]:
    """For each broken link, the cell nearest to it, and the others that fail behind it."""
    groups: dict[tuple[object, ...], list[CellResult]] = {}
    for cell in (cell for cell in cells if cell.failed):
        variant = "" if cell.suspects == [Link.REFERENCE] else cell.variant
        kind = cell.parallel if Link.SHARDING in cell.suspects else None
        groups.setdefault((cell.subject, cell.link, variant, kind), []).append(cell)
    return [(first, others) for first, *others in (sorted(group, key=_distance) for group in groups.values())]


def _distance(cell: CellResult) -> tuple[bool, int, bool, bool]:
    """A fault is clearest in float32, but a limit on quality is about the file as it is run."""
    is_exact = cell.dtype == "float32"
    is_over_limit = cell.verdict is Verdict.OVER_LIMIT
    return is_over_limit, cell.ranks, is_exact if is_over_limit else not is_exact, not cell.is_reference


def other_failures_text(first: CellResult, others: Sequence[CellResult]) -> str:
    names = [x.precision_and_ranks + ("" if x.variant == first.variant else f" in {x.name}") for x in others]
    more = some_of(list(dict.fromkeys(names)), most=4)
    return f"It fails when run as {first.precision_and_ranks}, and as {more} too, most likely for the same reason."


def text_lines(cell: CellResult) -> list[str]:
    """The output that leaves the reference's soonest, where greedy decoding went wrong."""
    greedy_failed = any(probe.subject == "greedy" and probe.verdict.is_fault for probe in cell.probes)
    if not greedy_failed or not (parted := [text for text in cell.texts if text.parts_at is not None]):
        return []
    # A reference that ends at once would look broken itself.
    text = min(parted, key=lambda text: (len(text.expected) < 2, text.parts_at, len(set(text.actual))))
    rows = {"prompt": text.prompt, "expected": "".join(text.expected), "got": "".join(text.actual)}
    return [f"{label:<10}{quoted(_shortened(value.strip()))}" for label, value in rows.items()]


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_SHOWN else text[: _MOST_SHOWN - 1] + "…"


def known_fault_lines(cell: CellResult) -> list[str]:
    if not (known := cell.known_fault):
        return []
    seen = [sentence(f"Seen: {each}") for each in known.seen]
    return [sentence(known.reason), *text_lines(cell), *seen, *([f"See {known.link}"] if known.link else [])]


def known_fault_text(cell: CellResult) -> str:
    said = "This is not the same model. The case file declares the fault as known, so the run does not fail."
    explained = [*cause_lines(cell), *advice_lines(cell, cell.suggestion)]
    return _block(f"XFAIL {cell.title}", [said, *known_fault_lines(cell), *explained, *unexamined_lines(cell)])


def pass_text(cells: Sequence[CellResult], accept_flag: str = "--accept") -> tuple[str, bool]:
    """The block for one variant's cells, none of which has failed, and whether they are the same model."""
    first, ran = cells[0], [cell for cell in cells if cell.ran]
    name = f"{first.name} ({first.file_type})" if first.file_type else first.name
    lines = [line for cell in ran for line in known_fault_lines(cell)] + gap_lines(cells, accept_flag)
    lines += [
        f"Not run{f' as {x.precision_and_ranks}' if ran else ''}: {x.summary.rstrip('.')}."
        for x in cells
        if not x.ran and not (ran and x.is_impossible)
    ]
    word = "SKIP" if not ran else "CANNOT TELL" if any(cell.is_inconclusive for cell in ran) else "PASS"
    lines = [verdict_on_pass(cells), *dict.fromkeys(lines), scope_line(cells)]
    return _block(f"{word} {first.subject} · {name}", lines), word == "PASS"


def fault_lines(cell: CellResult) -> list[str]:
    """What is wrong, and what to do. A server's faults each have a fix of their own."""
    leading, (_, advice) = leading_fault(cell), verdict_on_failure(cell)
    lines = [sentence(cell.summary), cell.where, *text_lines(cell)]
    ending = [*cause_lines(cell), *cell.clues, *advice_lines(cell, advice)]
    if leading and leading.advice and not cell.cure:
        lines, ending = [*lines, *ending], []
    for fault in (each.worst for each in distinct_faults(cell.probes)):
        if cell.cause is None or fault is not cell.probes[cell.cause]:
            # The heading then names the file's type, and these numbers may be of its run in float32.
            is_of_one_run = _is_of_the_file(cell) and fault.kind is not FaultKind.FILES
            also = f"Also, run as {cell.precision}" if is_of_one_run and cell.precision != cell.file_type else "Also"
            lines += [
                f"{also}: {sentence(str(fault.reason))} {fault.where}".rstrip(),
                to_do(fault.advice) if fault.advice and not cell.cure else "",
            ]
    faulty = [x for x in cell.probes if x.verdict.is_fault and x.kind not in (FaultKind.FILES, FaultKind.IMAGES)]
    if 0 < len(faulty) <= 3 and cell.trace and not cell.causes and cell.is_broken:
        lines.append(f"It shows only in: {', '.join(x.title for x in faulty)}.")
    return list(filter(None, [*lines, *ending]))


def cause_lines(cell: CellResult) -> list[str]:
    return [*cell.causes, *([f"No cause was found. Ruled out: {'; '.join(cell.ruled_out)}."] if cell.ruled_out else [])]


def failure_text(cell: CellResult, *, with_verdict: bool = True) -> str:
    """`with_verdict`: no table beside it has the verdict's name."""
    log = [f"| {line}" for line in _without_tracebacks(cell.details).splitlines()]
    lines = [verdict_on_failure(cell)[0], *fault_lines(cell), *log, *unexamined_lines(cell), f"Again: {cell.again}"]
    title = cell.title_in(cell.file_type) if _is_of_the_file(cell) else cell.title
    head = " · ".join(filter(None, (f"FAIL {title}", link_text([x for x in cell.suspects if x is not Link.RUNNING]))))
    return _block(f"{head}: {cell.verdict}" if with_verdict else head, lines)


def _is_of_the_file(cell: CellResult) -> bool:
    """Whether the leading fault is there in whichever precision the file is run."""
    return bool(cell.file_type) and any(link in LINKS_IN_FILES for link in cell.suspects)


def _without_tracebacks(log: str) -> str:
    """The reason names the exception, and report.html has the whole log."""
    return _TRACEBACK.sub("", log)


def _block(head: str, lines: Sequence[str]) -> str:
    return "\n".join([one_line(head), *(f"  {one_line(line)}" for line in lines if line)])
