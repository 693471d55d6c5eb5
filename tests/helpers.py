import json
import subprocess
import sys
import time
from pathlib import Path

import filelock
import psutil

from harness.case.case import build_case
from harness.cluster.task import Task
from harness.sources.environments import Libraries, base_environment, with_torch
from harness.sources.reference import Reference
from harness.sources.steps import Steps
from harness.sources.targets import target_of
from harness.support import cache
from harness.weights.source import Tensor
from harness.weights.types import FLOAT32
from tests.scripts import run_script
from tests.servers.chat_model import WRITE_CHAT_MODEL


def make_case(name, values):
    """Its golden lies in the cache, under the model's fingerprint, as that of `harness check` does."""
    return build_case(values, name=name, folder=Path.cwd(), source=name, command=("run", name), has_file=False)


def case_of(model, **variant):
    variants = {"x": {"backend": "ctranslate2"} | variant}
    return make_case("x", {"reference": {"architecture": model}, "variants": variants})


async def artifact_of(reference, variant, pool, settings, libraries=None):
    """The reference's folder, and what the engine's own converter makes of it. Raises `StepFailed`."""
    case = make_case("source", {"reference": reference, "variants": {"x": variant}})
    source = Reference(case, pool, settings, miniature=False)
    artifact = await target_of(case.variants["x"]).open(source, libraries or Libraries())
    return await source.folder(), artifact.path


def made_once(name, make):
    """A folder that all test processes share, and that the first to ask makes."""
    (folder := cache.root() / "made-by-tests" / name).parent.mkdir(exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            make(folder)
    return folder


def run_with_torch(pool, program, *arguments):
    """As `python -c`, for a program that takes torch."""
    job = run_script(program, list(map(str, arguments)))
    task = Task(job=job, label="script", timeout=300, environment=base_environment(), preload=with_torch())
    pool.wait(Steps(pool).run_uncached(task))


def made_chat_model(pool):
    return made_once("chat", lambda folder: run_with_torch(pool, WRITE_CHAT_MODEL, folder, 0))


def tensor_of(rows, kind=FLOAT32):
    return Tensor(name="w", shape=rows.shape, type=kind, read=rows.__getitem__)


def verdicts(report):
    return {cell.id: cell.verdict.value for cell in report.cells}


def probes(cell):
    return {probe.subject: probe.verdict.value for probe in cell.probes}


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
from harness import registry
from harness.core.inputs import Inputs
from harness.core.step import Context, ReferenceFiles
from harness.core.worker import memory
from harness.golden.golden import Provenance
from harness.reference import recorder
from harness.reference.steps import RecordingPlan, record_golden

inputs = Inputs(prompts=["a b"], max_new_tokens=2, long_cap=128)
provenance = Provenance(model="", revision=None, fingerprint={"architecture": ""}, versions={}, device="cpu")
checks = [x for x in registry.checks() if x.part and x.part.in_file and not x.part.with_entries]
plan = RecordingPlan(inputs=inputs, provenance=provenance, checks=checks, every_noise={every_noise})
for path in sys.argv[1:]:  # the first pays for the imports
    place = {"folder": Path.cwd(), "rank": 0, "ranks": 1, "threads": 1, "device": "cpu", "shared_gpu": False}
    with memory.anonymous_growth() as peak:
        record_golden(plan).run(Context(**place, timeout=1, reference=ReferenceFiles(path, {streamed})))
print(peak.bytes)
"""


def peak_of_recording(models, folder, *, every_noise, streamed=False):
    """The memory that recording the last model adds, in a process of its own."""
    program = _RECORD.replace("{every_noise}", str(every_noise)).replace("{streamed}", str(streamed))
    line = [sys.executable, "-c", program, *models]
    return int(subprocess.run(line, cwd=folder, capture_output=True, text=True, check=True).stdout)
