import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

from harness.case.case import build_case
from harness.runner.environments import Libraries
from harness.runner.reference import Reference
from harness.runner.targets import target_of
from harness.weights.source import Tensor
from harness.weights.types import FLOAT32


def make_case(name, values):
    """Its golden lies in the cache, under the model's fingerprint, as that of `harness check` does."""
    return build_case(values, name=name, folder=Path.cwd(), source=name, command=("run", name), has_file=False)


def case_of(model, **variant):
    variants = {"x": {"backend": "ctranslate2"} | variant}
    return make_case("x", {"reference": {"architecture": model}, "variants": variants})


async def artifact_of(reference, variant, pool, settings, libraries=None):
    """The reference's folder, and what the engine's own converter makes of it. Raises `ConversionFailed`."""
    case = make_case("source", {"reference": reference, "variants": {"x": variant}})
    source = Reference(case, pool, settings, miniature=False)
    artifact = await target_of(case.variants["x"]).open(source, libraries or Libraries())
    return await source.folder(), artifact.path


def tensor_of(rows, kind=FLOAT32):
    return Tensor(name="w", shape=rows.shape, type=kind, read=rows.__getitem__)


def verdicts(report):
    return {f"{cell.variant}-{cell.dtype}-{cell.ranks}": cell.verdict.value for cell in report.cells}


def probes(cell):
    return {probe.probe: probe.verdict.value for probe in cell.probes}


def unexamined(cell):
    return {each.item: each.reason for each in cell.not_examined}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def write_case(folder, name, **tables):
    path = folder / "cases" / f"{name}.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{key} = {toml(value)}\n" for key, value in tables.items()))
    return path


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def alive(pids):
    found = []
    for pid in pids:
        try:
            if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
        except psutil.NoSuchProcess:
            pass
    return found


_RECORD = """
import sys
from pathlib import Path
from harness.wire.jobs import RecordGolden, RecordingInputs
from harness.trace.golden import Provenance
from harness.worker import memory
from harness.wire.messages import Context
from harness.worker.jobs import record

context = Context(folder=Path.cwd(), rank=0, ranks=1, threads=1, device="cpu", shared_gpu=False, timeout=1)
inputs = RecordingInputs(prompts=["a b"], max_new_tokens=2, long_cap=128, seeded=True, own_prompts=True)
provenance = Provenance(model="", revision=None, fingerprint={}, versions={}, device="cpu")
for path in sys.argv[1:]:  # the first pays for the imports
    with memory.anonymous_growth() as peak:
        job = RecordGolden(path=path, inputs=inputs, provenance=provenance, **{options})
        record.run(context, job)
print(peak.bytes)
"""


def peak_of_recording(models, folder, **options):
    """The memory that recording the last model adds, in a process of its own."""
    line = [sys.executable, "-c", _RECORD.replace("{options}", repr(options)), *models]
    return int(subprocess.run(line, cwd=folder, capture_output=True, text=True, check=True).stdout)
