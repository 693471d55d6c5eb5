"""`harness bisect`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from packaging.version import Version

from harness import registry
from harness.case.case import find_case
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.core.finding import Verdict
from harness.install.index import Index
from harness.install.layers import Pin
from harness.matrix import matrix
from harness.matrix.bisection import Boundary, carrier, first_change
from harness.matrix.versions import axis_name, package_of, parse_vary, releases_of, roles_of
from harness.report.model import CellResult
from harness.report.terminal import Display, say_lines
from harness.runner.prepare import Prepared
from harness.runner.run import Run, all_of, prepare_all
from harness.runner.selection import check_selection
from harness.support.errors import INCOMPLETE, PASSED, HarnessError
from harness.support.spelling import nearest

Verdicts = tuple[tuple[str, str], ...]


def bisect(
    name: str,
    package: str,
    ends: tuple[str, str],
    held: list[str],
    probe: str | None,
    wheels: Path | None,
    settings: Settings,
    world: World | None,
) -> int:
    case, axis = find_case(name), axis_name(package)
    check_selection([case], settings)
    if probe is not None and probe not in registry.probe_names():
        raise HarnessError(f"--probe: {probe!r} is not a probe. {nearest(probe, registry.probe_names())}")
    # What changed is the question, whether or not the case knows of it.
    case = replace(case, variants={key: v.model_copy(update={"xfail": []}) for key, v in case.variants.items()})
    with Pool(settings.ranks, world, settings.max_memory) as pool, Display() as display:
        index, run = Index(wheels, display.note), Run(pool, settings)
        releases = _releases(axis, ends, index)
        fixed, *more = matrix.combinations(parse_vary(held), index)
        parse_vary([*held, f"{axis}=0"])
        if more or axis in fixed:
            raise HarnessError("With bisect, --vary holds each other package at one version.")
        (prepared,) = prepare_all([case], pool, settings)
        pool.on_change = display.running

        @cache
        def verdicts(*versions: tuple[str, str]) -> Verdicts | None:
            pins = {each: Pin(package_of(each), version) for each, version in versions}
            tasks = matrix.start(run, _using(prepared, axis), [fixed | pins], index, settings)
            cells = pool.wait(all_of(tasks))
            state = _state(cells, probe)
            unrun = f"the {probe} probe did not run" if probe else "nothing ran"
            reason = next((cell.reason for cell in cells if cell.untestable), unrun)
            said = _in_words(state) if state else f"cannot be tested ({reason[:120]})"
            display.note(f"{', '.join(' '.join(pair) for pair in versions)}: {said}")
            return state

        lines, status = ["The bisection was interrupted."], INCOMPLETE
        with run.guarded():
            change = first_change(releases, lambda version: verdicts((axis, version)))
            if change:
                lines, status = _account(axis, change, verdicts), PASSED
            else:
                tested = [version for version in releases if verdicts((axis, version))]
                lines = [f"No verdict changes over the {len(tested)} of {len(releases)} releases that could be tested."]
                status = PASSED if len(tested) > 1 else INCOMPLETE
        run.finish()
    say_lines(lines, "bold")
    return status


def _releases(axis: str, ends: tuple[str, str], index: Index) -> list[str]:
    first, last = (matrix.combinations(parse_vary([f"{axis}={end}"]), index)[-1][axis] for end in ends)
    if first.wheel or last.wheel or Version(first.version) >= Version(last.version):
        raise HarnessError(f"--from and --to are releases, the older first; these are {ends[0]} and {ends[1]}.")
    between = releases_of(first.package, index, f">{first.version},<{last.version}")
    return [first.version, *reversed(between), last.version]


def _using(prepared: Prepared, axis: str) -> Prepared:
    """Drops the cells that the package has no part in."""
    variants = prepared.reference.case.variants
    prepared.plan = [x for x in prepared.plan if matrix.used_by(variants[x.cell.variant], {axis: Pin(axis, "0")})]
    if not prepared.plan:
        raise HarnessError(f"No variant of {prepared.reference.case.name} uses {axis}.")
    return prepared


def _state(cells: list[CellResult], probe: str | None) -> Verdicts | None:
    if any(cell.untestable for cell in cells):
        return None
    state = []
    for cell in cells:
        verdict = next((x.verdict for x in cell.probes if x.subject == probe), Verdict.SKIP) if probe else cell.verdict
        if verdict is Verdict.INCONCLUSIVE:  # a gap is not a change between releases
            verdict = Verdict.PASS if cell.conclusion().has_right_output else Verdict.SKIP
        if verdict is not Verdict.SKIP:
            state.append((cell.id, verdict.value))
        elif cell.failed and not cell.probes:
            return None  # the worker died, so nothing is known of the probe
    return tuple(state) or None


def _in_words(state: Verdicts) -> str:
    alike = {verdict for _, verdict in state}
    return alike.pop() if len(alike) == 1 else ", ".join(f"{cell} {verdict}" for cell, verdict in state)


def _account(axis: str, change: Boundary, verdicts: Callable[..., Verdicts | None]) -> list[str]:
    before, after = verdicts((axis, change.before)), verdicts((axis, change.after))
    assert before and after
    moved = {dict(after).get(cell) for cell, verdict in before if dict(after).get(cell) != verdict}
    broke = any(verdict == "pass" and dict(after).get(cell) not in ("pass", None) for cell, verdict in before)
    verb = "breaks it" if broke else "fixes it" if moved == {"pass"} else "changes the verdict"
    lines = [f"{axis} {change.after} {verb}: {_in_words(before)} at {change.before}, then {_in_words(after)}."]
    if change.untested:
        lines.append(f"The change may lie in {', '.join(change.untested)}, which could not be tested.")
    if roles := roles_of(axis):
        converter, runtime = roles
        new_runtime = verdicts((converter, change.before), (runtime, change.after))
        new_converter = verdicts((converter, change.after), (runtime, change.before))
        lines.append(carrier(before, after, new_runtime, new_converter))
    return lines
