"""The smallest input that still fails, and whether the fault starts at a length."""

from dataclasses import dataclass, field

from harness.explain.subject import Cause, Subject, Untested, values_of

# A fault that merely grows with the length passes the limit gently. One that starts there jumps.
_JUMP = 20
_SHORTEST = 5  # below this, a fault that is always there may have had nothing to act on
# The largest of a position's errors against their RMS, which is what the budget is for.
_PEAK = 2


@dataclass(frozen=True, kw_only=True)
class Shrunk:
    rows: list[dict[str, list[int]]]  # a batch
    wrong_row: int = 0
    first_row: float | None = None  # its error, where the batch is one request twice and the second goes wrong
    raised: str = ""  # the kind of exception, where that is the fault
    entries: list[str]  # where the rows come from
    features: bytes  # for speech, as a .npy file
    mode: str
    limit: float
    before: list[dict[str, list[int]]] = field(default_factory=list)  # to be served first
    error: float = 0  # before it was shrunk
    onset: float = 0  # at the shortest length that fails
    shorter: float | None = None  # the error with one token less
    length: int = 0
    past: str = ""  # the model's own limit at that length


async def shrink(subject: Subject) -> Shrunk:
    raised = [name for name, run in subject.trace.probes.items() if run.raised]
    modes = subject.trace.loaded.modes
    forced = ("batched", "random", "single", "pooled", "long", "repeated", *modes)
    astray = [x.probe for x in subject.cell.probes if x.verdict.is_fault and x.probe in subject.errors]
    probe = next((x for x in (*subject.wrong, *astray, *raised) if x.partition("-")[0] in forced), None)
    if not probe:
        raise Untested("no teacher-forced request goes wrong")
    group = {"batched": "text", "long": "long", "pooled": "pooled"}.get(probe.partition("-")[0], "random")
    entries = sorted(subject.golden.group(group), key=lambda entry: len(entry.prompt) + len(entry.target))
    names, mode = [entry.name for entry in entries], probe.rpartition("-")[2]
    mode = mode if mode in modes else modes[0]
    limit = _PEAK * subject.budget.multiples.position * subject.budget.level(names).position
    path = str(await subject.run.prepared.reference.folder())
    task = subject.task("shrink", ranks=subject.cell.ranks, reference=path, entries=names, mode=mode, limit=limit)
    async with subject.pool.run(task) as outcome:
        found, file = values_of(outcome)[0], outcome.folder / "0" / "features.npy"
        features = file.read_bytes() if file.exists() else b""
    if not found:
        raise Untested("no request shows the fault in a direct comparison")
    return Shrunk(mode=mode, limit=limit, features=features, **found)


def from_the_second_row(shrunk: Shrunk) -> Cause | None:
    if shrunk.first_row is None:
        return None
    text = "The fault shows only from a batch's second row: with one request sent twice, the first answer is right."
    return Cause(text, shrunk.error, shrunk.first_row, "in the first row")


def from_a_length(shrunk: Shrunk) -> Cause | None:
    if shrunk.shorter is None or shrunk.length < _SHORTEST or shrunk.onset < _JUMP * shrunk.shorter:
        return None
    text = f"The fault starts at a length of {shrunk.length} tokens{f', just past {shrunk.past}' * bool(shrunk.past)}."
    return Cause(text, shrunk.error, shrunk.shorter, f"at {shrunk.length - 1} tokens")
