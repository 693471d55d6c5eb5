"""Turns what the supervisors saw into one cause."""

import signal
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from harness.cluster.task import Ending, Task
from harness.core.failures import Failure, FailureKind
from harness.core.step import PROBE
from harness.support.spelling import size

_CURVE_POINTS = 8


def succeeded(ending: Ending) -> bool:
    return ending.result is not None and not ending.result.failure


def diagnose(task: Task[Any], endings: Sequence[Ending], *, hung: bool, outgrown: int = 0) -> Failure | None:
    if all(map(succeeded, endings)):
        return None

    def who(rank: int) -> str:
        return f"rank {rank}" if task.ranks > 1 else "the worker"

    failed = [(rank, end) for rank, end in enumerate(endings) if not succeeded(end) and not end.stopped]
    if outgrown and not failed:
        reason = f"the run went over --max-memory of {size(outgrown)} {_during(endings[0])}"
        return Failure(FailureKind.OOM, reason, _curve(endings[0]))
    if hung and not failed:
        waiting = [(rank, end) for rank, end in enumerate(endings) if end.stopped]
        states = "; ".join(f"{who(rank)} was {end.state} {_during(end)}" for rank, end in waiting)
        stacks = [f"{who(rank)}:\n{end.stack or 'no stack could be had'}" for rank, end in waiting]
        return Failure(FailureKind.HANG, f"no progress for {task.timeout:g} s: {states}", "\n".join(stacks))

    # A rank that dies makes the others raise, sometimes before its own end has been noted.
    rank, first = min(failed, key=lambda pair: (_is_consequence(pair[1]), pair[1].result is not None, pair[1].time))
    if first.over_limit:
        assert task.memory_limit
        reason = f"{who(rank)} went over the case's limit of {size(task.memory_limit)} {_during(first)}"
        return Failure(FailureKind.OOM, reason, _curve(first))
    if first.result and (raised := first.result.failure):
        if raised.kind not in (FailureKind.CRASH, FailureKind.OOM):
            return replace(raised, details=first.log if raised.kind is FailureKind.IMPORT else "")
        details = f"{_curve(first)}\n{first.log}" if raised.kind is FailureKind.OOM else first.log
        return replace(raised, reason=f"{who(rank)} raised {_during(first)}: {raised.reason}", details=details)
    if first.kernel_killed:
        return Failure(FailureKind.OOM, f"the kernel killed {who(rank)} for memory {_during(first)}", _curve(first))
    if first.code is None:
        return Failure(FailureKind.CRASH, f"{who(rank)} was lost with the process that started it", first.log)
    how = f"exited with status {first.code}" if first.code >= 0 else f"got {signal.Signals(-first.code).name}"
    return Failure(FailureKind.CRASH, f"{who(rank)} {how} {_during(first)}, before it had finished", first.log)


def _is_consequence(ending: Ending) -> bool:
    """A rank that vanished along with its launcher did not fail first, if any other failed at all."""
    return ending.result is None and ending.code is None and not ending.over_limit


def _during(ending: Ending) -> str:
    stage = ending.stage or "importing"
    return f"in the {stage.removeprefix(PROBE)} probe" if stage.startswith(PROBE) else f"while {stage}"


def _curve(ending: Ending) -> str:
    points = ending.curve[:: -max(1, len(ending.curve) // _CURVE_POINTS)][::-1]
    return "Memory: " + ", ".join(f"{size(used)} at {seconds:.1f} s" for seconds, used in points)
