"""`harness explain`."""

import math
import shlex
import sys
from dataclasses import replace

from harness.case.case import find_case, names_a_model
from harness.case.options import CheckOptions, Settings
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.core.finding import FaultKind, Link
from harness.explain.explain import Explanation, explain, to_explain
from harness.explain.subject import Cause
from harness.report.terminal import Display, say, show_block, show_ending
from harness.report.text import failure_text, known_fault_text
from harness.runner.check import case_for_check
from harness.runner.run import Run
from harness.support.errors import HarnessError
from harness.support.spelling import sentence


def run_explain(asked: CheckOptions, settings: Settings, world: World | None) -> int:
    is_case = not asked.target and not names_a_model(asked.reference)
    if is_case and asked != CheckOptions(reference=asked.reference):
        raise HarnessError("A case file has its own inputs and revision. Set them there, or name a model.")
    cases = [find_case(asked.reference)] if is_case else []
    with Pool(settings.ranks, world, settings.max_memory) as pool, Display() as display:
        running = Run(pool, replace(settings, saves_time=False), display)
        report = running.run_cases(cases or [case_for_check(asked, pool, settings)])
        cells = to_explain(report) if report.finished else []
        explanations = [pool.wait(explain(cell, running.case_runs[0])) for cell in cells]
    for explanation in explanations:
        _show(explanation)
        ways = [f"Workaround: {way.change}." for way in explanation.workarounds if way.works]
        explanation.cell.causes = [f"Cause: {sentence(reason)}" for reason in explanation.named]
        explanation.cell.causes += [f"{cause.line} {_effect(cause)}" for cause in explanation.causes] + ways
    if explanations:
        running.publish()
    if not explanations:
        say("\nNothing that ran has a fault, so there is nothing to explain.")
    show_ending(report)
    return report.exit_status


def _show(explanation: Explanation) -> None:
    cell = explanation.cell
    show_block(failure_text(cell) if cell.failed else known_fault_text(cell), "red" if cell.failed else "magenta")
    for cause in explanation.causes:
        say(f"\n  {cause.line}", "bold")
        say(f"  {_effect(cause)}")
        if cause.advice:
            say(f"  Next: {cause.advice}")
    for way in explanation.workarounds:
        if way.works:
            say(f"\n  Workaround: {way.change}.", "bold")
            rest = "Beam search stays wrong; every other probe passes" if way.still_wrong else "Every probe passes"
            say(f"  Largest error: {_figure(way.before)} → {_figure(way.after)} on {cell.ranks} ranks. {rest}.")
    is_named = any(x.verdict.is_fault and x.kind is FaultKind.FILES for x in cell.probes) or explanation.named
    say("" if explanation.causes or is_named else "\n  No hypothesis fits.")
    if explanation.causes and Link.TOKENIZER in cell.broken_links:
        say("  The tokenizer's fault is a separate one. No cause above is about it.")
    if explanation.ruled_out:
        say(f"  Ruled out: {'; '.join(explanation.ruled_out)}.", "dim")
    if failed := [way.change for way in explanation.workarounds if not way.works]:
        say(f"  Tried, and no workaround: {'; '.join(failed)}.", "dim")
    for why in dict.fromkeys(explanation.untested.values()):
        names = [name for name, reason in explanation.untested.items() if reason == why]
        say(f"  Not tested ({why}): {'; '.join(names)}.", "dim")
    if explanation.reproducer:
        say(f"  Reproducer: {shlex.join([sys.executable, str(explanation.reproducer)])}")


def _effect(cause: Cause) -> str:
    after = "" if cause.after is None else f" → {_figure(cause.after)} {cause.without}"
    return f"Largest error on this test's inputs: {_figure(cause.before)}{after}."


def _figure(error: float) -> str:
    return f"{error:.2g}" if math.isfinite(error) else "no finite output"
