"""The smallest input that still fails, and whether the fault starts at a length."""

from harness.explain.observations import Shrunk
from harness.explain.steps import find_smallest_input
from harness.explain.subject import Cause, Subject, Untested

# A fault that merely grows with the length passes the limit gently. One that starts there jumps.
_JUMP = 20
_SHORTEST = 5  # below this, a fault that is always there may have had nothing to act on
# The largest of a position's errors against their RMS, which is what a limit is for.
_PEAK = 2


async def shrink(subject: Subject) -> Shrunk:
    raised = [name for name, run in subject.trace.probes.items() if run.raised]
    modes = subject.trace.loaded.modes
    forced = ("batched", "random", "single", "pooled", "long", "repeated", *modes)
    astray = [x.subject for x in subject.cell.probes if x.verdict.is_fault and x.subject in subject.errors]
    probe = next((x for x in (*subject.wrong, *astray, *raised) if x.partition("-")[0] in forced), None)
    if not probe:
        raise Untested("no teacher-forced request goes wrong")
    group = {"batched": "text", "long": "long", "pooled": "pooled"}.get(probe.partition("-")[0], "random")
    entries = sorted(subject.golden.group(group), key=lambda entry: len(entry.prompt) + len(entry.target))
    names, mode = [entry.name for entry in entries], subject.mode_of(probe)
    limit = _PEAK * subject.baseline.limit.multiples.position * subject.baseline.limit.level(names).position
    job = find_smallest_input(subject.loading, subject.run.recorded.files, subject.rounding, names, mode, limit)
    if not (found := await subject.beside_the_reference(job, ranks=subject.cell.ranks)):
        raise Untested("no request shows the fault in a direct comparison")
    return found


def from_the_second_row(shrunk: Shrunk) -> Cause | None:
    if shrunk.first_row is None:
        return None
    text = "The fault shows only from a batch's second row: with one request sent twice, the first answer is right."
    return Cause(text, shrunk.error, shrunk.first_row, "in the first row")


def from_a_length(shrunk: Shrunk) -> Cause | None:
    if shrunk.shorter is None or shrunk.length < _SHORTEST or shrunk.onset < _JUMP * shrunk.shorter:
        return None
    past = f", just past {shrunk.past}" if shrunk.past else ""
    text = f"The fault starts at a length of {shrunk.length} tokens{past}."
    return Cause(text, shrunk.error, shrunk.shorter, f"at {shrunk.length - 1} tokens", is_a_clue=True)
