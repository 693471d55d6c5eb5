"""Runs each released commit and today's code on the same cases, and lists each verdict and exit status that differs.

python -m benchmarks.releases [CASE ...]

It exits 1 on a difference that has no reason in benchmarks/release_cases.py. A release's answers are kept in
build/releases, so a second run takes only the time of today's code. It needs the git history, and the extras.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from benchmarks.common import hardware
from benchmarks.release_cases import CASES, CORRECTED, RELEASES, ReleaseCase
from harness.cluster.pool import Pool
from harness.runner.options import Settings
from harness.support.files import digest
from tests.helpers import write_case
from tests.planted.catalogue import FAULTS, planted_case

ROOT = Path(__file__).parents[1]
KEPT = ROOT / "build/releases"
TODAY = "today"

Answer = dict[str, str]  # each cell's verdict, and the exit status


def installed(commit: str) -> Path:
    """The release alone. It runs on this environment's libraries, so that only the harness differs."""
    if not (package := KEPT / commit / "package").exists():
        source = f"git+file://localhost{ROOT}@{commit}"
        line = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", package, source]
        subprocess.run([sys.executable, "-m", "pip", *line], check=True)
    return package


def planted_folder(case: ReleaseCase) -> Path:
    return KEPT / "planted" / case.name


def plant_faults(cases: list[ReleaseCase]) -> None:
    with Pool() as pool, tempfile.TemporaryDirectory() as scratch:
        for case in (case for case in cases if case.planted and not planted_folder(case).exists()):
            (name, stored), folder = case.planted, Path(scratch, case.name)
            (fault,) = [fault for fault in FAULTS if fault.name == name]
            made = pool.wait(planted_case(fault, folder, pool, Settings(), dtypes=(), stored=(stored,)))
            shutil.copytree(next(iter(made.variants.values())).path, planted_folder(case))


def run(case: ReleaseCase, version: str, cache: Path) -> Answer:
    """As a user would: one command, in a project of its own."""
    served = {"path": str(planted_folder(case))} if case.planted else {}
    variables = {"PYTHONPATH": str(ROOT if version == TODAY else installed(version)), "HARNESS_CACHE": str(cache)}
    with tempfile.TemporaryDirectory() as project:
        variants = {name: variant | served for name, variant in case.variants.items()}
        reference = {"architecture": case.model, "seed": case.seed}
        path = write_case(Path(project), "case", reference=reference, inputs=case.inputs, variants=variants)
        for backend in ROOT.glob("tests/formats/release-*/cases/*.py"):
            shutil.copy(backend, path.parent)
        goldens = cache / "recorded" / digest([reference, case.inputs])
        line = [sys.executable, "-m", "harness", "run", "--device", "cpu", "--goldens", goldens, *case.flags]
        done = subprocess.run(line, cwd=project, env=os.environ | variables, capture_output=True, text=True)
        report = Path(project, "reports/latest/report.json")
        cells = json.loads(report.read_text())["cells"] if report.exists() else []
    assert "Traceback" not in done.stderr, done.stderr
    answer = {f"{x['variant']}-{x['dtype']}-{x['ranks']}": f"{'FAIL ' * x['failed']}{x['verdict']}" for x in cells}
    return ({} if done.returncode == 2 else answer) | {"exit status": str(done.returncode)}


def released_answer(case: ReleaseCase, commit: str, caches: Path) -> Answer:
    if not (kept := KEPT / commit / f"{case.name}-{digest([asdict(case), hardware()])[:12]}.json").exists():
        kept.write_text(json.dumps(run(case, commit, caches / commit)))
    return json.loads(kept.read_text())


def compare(case: ReleaseCase, caches: Path) -> int:
    """Prints the case's differences, and returns how many releases differ for no stated reason."""
    today, unexplained = run(case, TODAY, caches / TODAY), 0
    for commit in RELEASES[RELEASES.index(case.since) :]:
        then, reason = released_answer(case, commit, caches), CORRECTED.get((case.name, commit))
        if changed := [key for key in then | today if then.get(key) != today.get(key)]:
            lines = [f"  {key}: {then.get(key, 'none')} → {today.get(key, 'none')}" for key in changed]
            heading = f"{case.name}, since {commit}: {f'corrected: {reason}' if reason else 'UNEXPLAINED'}"
            print("\n".join([heading, *lines]), flush=True)
            unexplained += not reason
    return unexplained


def main(names: list[str]) -> None:
    if unknown := set(names) - {case.name for case in CASES}:
        sys.exit(f"There is no case {min(unknown)!r} in benchmarks/release_cases.py.")
    cases = [case for case in CASES if case.name in names or not names]
    for commit in RELEASES:
        installed(commit)
    plant_faults(cases)
    with tempfile.TemporaryDirectory() as caches, ThreadPoolExecutor(os.cpu_count()) as threads:
        unexplained = sum(threads.map(lambda case: compare(case, Path(caches)), cases))
    print(f"{len(cases)} cases, {unexplained} unexplained differences.")
    sys.exit(bool(unexplained))


if __name__ == "__main__":
    main(sys.argv[1:])
