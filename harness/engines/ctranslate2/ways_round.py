"""Settings that avoid a fault of CTranslate2's tensor parallel. Each is tried on the cell's own ranks."""

import math
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from harness.compare.judge import judge
from harness.engines.ctranslate2.folder import read_folder, with_config
from harness.explain.explainer import WayRound
from harness.explain.subject import Subject, Untested
from harness.support import cache


async def ways_round(subject: Subject) -> AsyncIterator[WayRound]:
    folder = read_folder(subject.path)
    grouped = not folder.config.get("multi_query_attention")
    with cache.work_folder() as scratch:
        changed = with_config(folder, {"multi_query_attention": grouped}, scratch)
        change = f'set "multi_query_attention": {str(grouped).lower()} in the converted folder\'s config.json'
        yield (flipped := await _tried(subject, change, path=str(changed)))
    if not flipped.works and folder.task == "encoder-decoder":
        decode = subject.loading.decode | {"max_batch_size": 1}
        yield await _tried(subject, "send one request at a time, or decode with max_batch_size=1", decode=decode)


async def _tried(subject: Subject, change: str, **loading: Any) -> WayRound:
    try:
        traces = await subject.rerun(ranks=subject.cell.ranks, **loading)
    except Untested:
        return WayRound(change, subject.largest_error, math.inf, ["loading"])
    wrong = [finding.probe for finding in judge(subject.judged_by, traces).findings if finding.verdict.is_fault]
    return WayRound(change, subject.largest_error, replace(subject, trace=traces[0]).largest_error, wrong)
