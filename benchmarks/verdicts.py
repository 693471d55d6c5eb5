"""Runs the planted faults and the cases of `benchmarks.verdict_cases`, and lists each verdict that has changed.

python -m benchmarks.verdicts [NAME ...]            exits 1 if a verdict differs from benchmarks/verdicts.json
python -m benchmarks.verdicts --store [NAME ...]    stores today's verdicts there

A NAME picks the cases whose name contains it. Store a changed verdict only with its reason, in the commit and, if users
can meet it, in CHANGELOG.md. int8 verdicts near a limit depend on the CPU, which the file names. It needs the extras.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import hardware
from benchmarks.verdict_cases import CASES, VerdictCase
from harness.case.case import Case, load_case
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.core.failures import StepFailed
from harness.report.model import CellResult
from harness.runner.run import Run
from harness.support.errors import HarnessError
from tests.helpers import write_case
from tests.planted.artifacts import faults_for, planted_artifact
from tests.planted.catalogue import FAULTS, Fault, planted_case

ROOT = Path(__file__).parents[1]
STORED = Path(__file__).with_name("verdicts.json")
GGUF = {"backend": "llama.cpp", "dtypes": ["float32", "int8"], "convert": {"quantization": "Q4_0"}}
ONNX = {"backend": "onnxruntime", "dtypes": ["float32"], "convert": {}}

Verdicts = dict[str, str]  # by cell, and the exit status
# Takes a scratch folder. Returns the case, or None where the fault cannot be planted, and the settings to run it with.
Maker = Callable[[Path, Pool, Settings], tuple[Case | None, Settings]]


def from_file(given: VerdictCase, folder: Path, pool: Pool, settings: Settings) -> tuple[Case, Settings]:
    served = {}
    if given.planted:
        name, stored = given.planted
        (fault,) = [fault for fault in FAULTS if fault.name == name]
        made = pool.wait(planted_case(fault, folder, pool, settings, dtypes=(), stored=(stored,)))
        served = {"path": next(iter(made.variants.values())).path}
    variants = {name: variant | served for name, variant in given.variants.items()}
    reference = {"architecture": given.model, "seed": given.seed}
    path = write_case(folder, "case", reference=reference, inputs=given.inputs, variants=variants)
    for backend in ROOT.glob("tests/formats/release-*/cases/*.py"):
        shutil.copy(backend, path.parent)
    # Without a file of its own, a case shares its golden with the others of its model.
    return replace(load_case(path), has_file=False), replace(settings, ranks=given.ranks, strict=given.strict)


def planted(fault: Fault, folder: Path, pool: Pool, settings: Settings) -> tuple[Case, Settings]:
    made = planted_case(fault, folder, pool, settings, dtypes=("float32", "bfloat16", "int8"), stored=("int8",))
    return pool.wait(made), replace(settings, ranks=2 if fault.kind == "sharding" else 1)


def in_artifact(
    variant: dict[str, Any], fault: Fault, folder: Path, pool: Pool, settings: Settings
) -> tuple[Case | None, Settings]:
    try:
        return pool.wait(planted_artifact(fault, variant, folder, pool, settings)), settings
    except StepFailed:
        return None, settings


def makers() -> Iterator[tuple[str, Maker]]:
    yield from ((f"case: {case.name}", partial(from_file, case)) for case in CASES)
    yield from ((f"planted: {fault.name}", partial(planted, fault)) for fault in FAULTS)
    yield from ((f"gguf: {x.name}", partial(in_artifact, GGUF, x)) for x in faults_for(("llama",)))
    yield from ((f"onnx: {x.name}", partial(in_artifact, ONNX, x)) for x in faults_for(("gpt2", "bert")))


def summary_of(cell: CellResult) -> str:
    """The verdict, with all that advice and --strict depend on."""
    parts = {
        "link": [cell.link] if cell.link else [],
        "skip": [cell.skip_cause] if cell.skip_cause else [],
        "faults": sorted(f"{x.subject} {x.verdict}" for x in cell.probes if x.verdict.is_fault),
        "not run": sorted(x.subject for x in cell.probes if cell.ran and x.skip_cause not in (None, "not-applicable")),
        "not examined": [str(len(cell.not_examined))] if cell.not_examined else [],
    }
    details = [f"{title}: {', '.join(values)}" for title, values in parts.items() if values]
    return "; ".join([f"{'FAIL ' * cell.failed}{cell.verdict}", *details])


def verdicts_of(make: Maker, pool: Pool) -> Verdicts:
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(ranks=1, device="cpu", timeout=300, report_dir=Path(folder, "report"))
        try:
            case, settings = make(Path(folder), pool, settings)
            report = Run(pool, settings).run_cases([case]) if case else None
        except HarnessError:
            return {"exit status": "2"}
    if not report:
        return {}
    cells = {f"{cell.variant}-{cell.dtype}-{cell.ranks}": summary_of(cell) for cell in report.cells}
    return cells | {"exit status": str(report.exit_status)}


def main(arguments: list[str]) -> None:
    stores, names = "--store" in arguments, [name for name in arguments if name != "--store"]
    chosen = [(name, make) for name, make in makers() if not names or any(part in name for part in names)]
    stored, changed = json.loads(STORED.read_text())["verdicts"] if STORED.exists() else {}, 0
    with Pool(2) as pool:
        for name, make in chosen:
            before, now = stored.get(name, {}), verdicts_of(make, pool)
            changed += before != now
            for key in (key for key in before | now if before.get(key) != now.get(key)):
                print(f"{name}, {key}:\n  stored {before.get(key)}\n  today  {now.get(key)}", flush=True)
            if stores:
                stored[name] = now
                STORED.write_text(json.dumps({"hardware": hardware(), "verdicts": stored}, indent=1) + "\n")
    print(f"{len(chosen)} cases, of which {changed} changed.")
    sys.exit((bool(changed) and not stores) or not chosen)


if __name__ == "__main__":
    main(sys.argv[1:])
