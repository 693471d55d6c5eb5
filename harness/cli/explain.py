"""`harness explain`."""

import shlex
import sys
from dataclasses import replace

from harness.case.case import find_case, names_a_model
from harness.case.options import CheckOptions, Settings
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.core.finding import FaultKind
from harness.explain.explain import Explanation, explain_thoroughly, is_of_images, to_explain
from harness.report.terminal import Display, say, show_block, show_ending
from harness.report.text import failure_text, known_fault_text
from harness.runner.check import case_for_check
from harness.runner.run import Run
from harness.support.errors import HarnessError

_NAME_THEIR_CAUSE = (FaultKind.FILES, FaultKind.SERVER, FaultKind.IMAGES)


def run_explain(asked: CheckOptions, settings: Settings, world: World | None) -> int:
    is_case = not asked.target and not names_a_model(asked.reference)
    if is_case and asked != CheckOptions(reference=asked.reference):
        raise HarnessError("A case file has its own inputs and revision. Set them there, or name a model.")
    cases = [find_case(asked.reference)] if is_case else []
    with Pool(settings.ranks, world, settings.max_memory) as pool, Display() as display:
        running = Run(pool, replace(settings, saves_time=False), display)
        report = running.run_cases(cases or [case_for_check(asked, pool, settings)])
        cells = to_explain(report) if report.finished else []
        explanations = [Explanation(x) if is_of_images(x) else explain_thoroughly(running, x) for x in cells]
    for explanation in explanations:
        _show(explanation)
    if explanations:
        running.publish()
    else:
        say("\nNothing that ran has a fault, so there is nothing to explain.")
    show_ending(report)
    return report.exit_status


def _show(explanation: Explanation) -> None:
    cell = explanation.cell
    show_block(failure_text(cell) if cell.failed else known_fault_text(cell), "red" if cell.failed else "magenta")
    is_named = any(x.verdict.is_fault and x.kind in _NAME_THEIR_CAUSE for x in cell.probes)
    say("" if cell.causes or is_named else "\n  No hypothesis fits.")
    if explanation.ruled_out and not cell.ruled_out:
        say(f"  Ruled out: {'; '.join(explanation.ruled_out)}.", "dim")
    if failed := [way.change for way in explanation.workarounds if not way.works]:
        say(f"  Tried, and no workaround: {'; '.join(failed)}.", "dim")
    for why in dict.fromkeys(reason for name, reason in explanation.untested.items() if name):
        names = [name for name, reason in explanation.untested.items() if name and reason == why]
        say(f"  Not tried ({why}): {'; '.join(names)}.", "dim")
    if explanation.reproducer:
        say(f"  Reproducer: {shlex.join([sys.executable, str(explanation.reproducer)])}")
