"""Settings that avoid a fault of CTranslate2's tensor parallel. Each is tried on the cell's own ranks."""

import math
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from harness import cache
from harness.compare.judge import judge
from harness.explain.subject import Subject, Untested
from harness.folder import read_folder, with_config
from harness.runner.task import Task


@dataclass(frozen=True)
class WayRound:
    change: str
    before: float  # the largest error, in nats
    after: float
    still_wrong: list[str]  # probes

    @property
    def works(self) -> bool:
        """The beams of one request are a batch, so a way round a fault of batches cannot help them."""
        return set(self.still_wrong) <= {"beam"}


async def ways_round(subject: Subject) -> AsyncIterator[WayRound]:
    folder, ranks = read_folder(subject.path), subject.cell.ranks
    grouped = not folder.config.get("multi_query_attention")
    with cache.work_folder() as scratch:
        changed = with_config(folder, {"multi_query_attention": grouped}, scratch)
        change = f'set "multi_query_attention": {str(grouped).lower()} in the folder\'s config.json'
        yield (flipped := await _tried(subject, change, subject.task("cell", ranks=ranks, path=changed)))
    if not flipped.works and folder.task == "encoder-decoder":
        task = subject.task("cell", ranks=ranks, decode={"max_batch_size": 1})
        yield await _tried(subject, "send one request at a time, or decode with max_batch_size=1", task)


async def _tried(subject: Subject, change: str, task: Task) -> WayRound:
    try:
        traces = await subject.rerun(task)
    except Untested:
        return WayRound(change, subject.largest_error, math.inf, ["loading"])
    wrong = [finding.probe for finding in judge(subject.golden, traces).findings if finding.verdict.is_fault]
    return WayRound(change, subject.largest_error, replace(subject, trace=traces[0]).largest_error, wrong)
