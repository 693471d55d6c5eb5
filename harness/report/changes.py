"""What differs between two runs."""

from collections import Counter
from pathlib import Path

import numpy as np
from packaging.version import Version

from harness.compare.quality import divergences
from harness.core.finding import Verdict
from harness.core.trace import ProbeRun, Trace, load_trace
from harness.golden.store import Damaged
from harness.report.model import CellResult, Change, Report
from harness.support.errors import HarnessError

# Sound cells of one model differ by less than this between machines and versions.
_GROWTH = 1.5
_GROWTH_SHARE = 0.15  # of the limit


def what_changed(old: Report, new: Report) -> list[Change]:
    changes = []
    for cell in new.cells:
        before = counterpart(cell, old)
        libraries = f" with {before.libraries}" if before and before.asked != cell.asked else ""
        was = f"was {before.verdict}{libraries}" if before else ""
        if cell.failed and not (before and before.failed and before.verdict is cell.verdict):
            changes.append(Change(kind="newly failing", cell=cell.title, text=f"{cell.verdict}; {was or 'a new cell'}"))
        elif cell.is_inconclusive and not (before and before.is_inconclusive):
            changes.append(
                Change(kind="newly inconclusive", cell=cell.title, text=f"{cell.summary}; {was or 'a new cell'}")
            )
        elif not before:
            continue
        elif cell.verdict is Verdict.PASS and before.verdict not in (Verdict.PASS, Verdict.SKIP):
            changes.append(Change(kind="fixed", cell=cell.title, text=was))
        elif before.ran and not cell.ran:
            changes.append(Change(kind="no longer runs", cell=cell.title, text=f"{cell.reason}; {was}"))
        elif cell.verdict is before.verdict is Verdict.PASS:
            then, now = before.used or 0, cell.used or 0
            if now > max(then * _GROWTH, then + _GROWTH_SHARE):
                text = f"from {then:.0%} to {now:.0%} of the limit"
                changes.append(Change(kind="error grew", cell=cell.title, text=text))
    places = {cell.place for cell in new.cells}
    for subject, count in Counter(cell.subject for cell in old.cells if cell.ran and cell.place not in places).items():
        changes.append(Change(kind="no longer runs", cell=subject, text=f"this run lacks {count} of its cells"))
    order = ("newly failing", "newly inconclusive", "no longer runs", "fixed", "error grew")
    return sorted(changes, key=lambda change: order.index(change.kind))


def what_moved(old: Report, old_folder: Path, new: Report, new_folder: Path) -> list[Change]:
    """The two runs' traces against each other, also where both pass."""
    changes = []
    for cell in new.cells:
        if (before := counterpart(cell, old)) and before.trace and cell.trace:
            parts = _numbers(before, _trace(old_folder / before.trace), cell, _trace(new_folder / cell.trace))
            changes.append(Change(kind="compared", cell=cell.title, text="; ".join([*parts, *_costs(before, cell)])))
    return changes


def counterpart(cell: CellResult, old: Report) -> CellResult | None:
    """The same cell, or else the one with the nearest versions: a new release follows the last."""
    same = [x for x in old.cells if x.place == cell.place]

    def nearness(other: CellResult) -> tuple[int, list[Version]]:
        versions = [Version(label.split()[0]) for _, label in sorted(other.asked.items())]
        return len(cell.asked.items() & other.asked.items()) - len(cell.asked.keys() ^ other.asked.keys()), versions

    return max(same, key=nearness, default=None)


def _trace(path: Path) -> Trace:
    try:
        return load_trace(path)
    except Damaged as error:
        raise HarnessError(f"The trace {path} is missing or damaged. Copy the report's whole folder.") from error


def _numbers(before: CellResult, old: Trace, cell: CellResult, new: Trace) -> list[str]:
    if before.golden != cell.golden:
        return ["the goldens differ, so the outputs cannot be compared"]
    old_greedy, new_greedy = (trace.probes.get("greedy", ProbeRun()) for trace in (old, new))
    old_forced, new_forced = (trace.probes.get("batched", ProbeRun()) for trace in (old, new))
    pairs = list(zip(old_greedy.outputs, new_greedy.outputs, strict=False))
    changed = [now.entry for then, now in pairs if then.tokens != now.tokens]
    shown = changed if len(changed) <= 5 else [*changed[:5], "…"]
    named = f" ({', '.join(shown)})" if changed else ""
    parts = [f"{len(changed)} of {len(pairs)} outputs changed{named}"]
    sketches = [list(run.sketches.values()) for run in (old_forced, new_forced)]
    if all(side and side[0].top[0] >= 0 for side in sketches):
        then, now = (np.concatenate([sketch.values for sketch in side]) for side in sketches)
        is_finite = np.isfinite([then, now]).all()
        parts.append(f"KL {divergences(then, now).mean():.1e}" if is_finite else "logits are not finite")
    return parts


def _costs(before: CellResult, cell: CellResult) -> list[str]:
    then, now = before.by_rank[0], cell.by_rank[0]
    return [
        f"probes {then.probe_seconds:.1f} s → {now.probe_seconds:.1f} s",
        f"memory {then.resident_bytes >> 20:,} → {now.resident_bytes >> 20:,} MiB",
    ]
