"""Runs a cell's probes: in turn on one loaded model, or shared between two copies of it."""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from harness.probes.client import Misshapen
from harness.probes.common import Named
from harness.protocol import Unsupported
from harness.support.errors import HarnessError
from harness.support.files import read_json, write_json
from harness.trace.trace import ProbeRun
from harness.wire.failures import describe_error, is_out_of_memory
from harness.wire.messages import Context

T = TypeVar("T")

_IN_STEP_SECONDS = 2
# About half of the work, with few prompts or many. `repeated` has to follow the long inputs on the same copy.
_ON_THE_LAST_COPY = ("greedy", "stopping", "beam", "production", "long", "repeated")


def side_by_side(work: Callable[[int], T], count: int) -> list[T]:
    """The first stays on this thread, which is where a backend that is loaded once expects its requests."""
    with ThreadPoolExecutor(count) as pool:
        others = pool.map(work, range(1, count))
        return [work(0), *others]


class Schedule:
    """Each copy gets one probe's requests at a time, so a fault still shows in the probe that causes it."""

    def __init__(self, context: Context, copies: Sequence[Named], after_each: Callable[[], object]) -> None:
        self._context, self._copies, self._after_each = context, [dict(probes) for probes in copies], after_each
        self._results: dict[str, ProbeRun] = {}
        self._running, self._lock = [""] * len(copies), threading.Lock()

    def run(self) -> dict[str, ProbeRun]:
        side_by_side(self._serve, len(self._copies))
        return {name: self._results[name] for name in self._copies[0]}

    def _serve(self, copy: int) -> None:
        for name, probe in self._copies[copy].items():
            if copy == (len(self._copies) - 1 if name.startswith(_ON_THE_LAST_COPY) else 0):
                self._announce(copy, name)
                self._results[name] = _attempt(probe, name, self._context)
                self._context.share_done(len(self._results) / len(self._copies[0]))
                self._after_each()
        self._announce(copy, "")

    def _announce(self, copy: int, name: str) -> None:
        """A crash is then put down to either of the probes that were running."""
        with self._lock:
            self._running[copy] = name
            self._context.progress(" or ".join(filter(None, self._running)))


def _attempt(probe: Callable[[], ProbeRun], name: str, context: Context) -> ProbeRun:
    try:
        return probe()
    except Unsupported as error:
        return ProbeRun(skipped=str(error))
    except Misshapen as error:
        return ProbeRun(misshapen=str(error))
    except Exception as error:
        if isinstance(error, HarnessError) or is_out_of_memory(error) or not _all_raised(error, name, context):
            raise
        traceback.print_exc()
        return ProbeRun(raised=describe_error(error))


def _all_raised(error: Exception, probe: str, context: Context) -> bool:
    """Ranks that raised alike are still in step and can go on. One that left a collective alone cannot."""
    marks = [context.folder.parent / str(rank) / f"raised-{probe}" for rank in range(context.ranks)]
    write_json(marks[context.rank], describe_error(error))
    deadline = time.monotonic() + _IN_STEP_SECONDS
    while not all(mark.exists() for mark in marks):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return len({read_json(mark) for mark in marks}) == 1
