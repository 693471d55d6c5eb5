"""What was written for, and stored by, each release."""

import re
import shutil
import subprocess
import sys

import pytest

from harness.trace.golden import load_golden
from harness.trace.trace import load_trace
from tests.conftest import ROOT

FORMATS = ROOT / "tests/formats"
RUN = "--ranks --dtypes --variants --device --timeout --miniature --frozen --goldens --report-dir"
CHECK = "--revision --prompts --audio --source-language --target-language --long-cap --trust-remote-code"
RELEASED_FLAGS = {
    "run": f"{RUN} --strict --verbose -v",
    "check": f"{RUN} {CHECK} --strict --verbose -v",
    "explain": f"{RUN} {CHECK}",
    "init": "",
    "record": "--device --timeout --miniature --goldens",
    "plan": "--ranks --dtypes --variants --device --miniature",
    "doctor": "",
    "matrix": f"{RUN} --strict --vary --file --job --list-jobs --wheels --against",
    "bisect": f"{RUN} --strict --package --from --to --vary --wheels",
    "report": "--against --report-dir --verbose -v",
    "cache": "--prune --older-than --goldens",
}
RELEASED_PYTEST_FLAGS = (
    "--ranks --frozen --miniature --full-size --harness-device --harness-timeout --harness-strict --harness-goldens "
    "--harness-report-dir"
)


def test_the_first_releases_program_cases_goldens_and_backend_work_unchanged(tmp_path):
    project = shutil.copytree(FORMATS / "release-1", tmp_path / "project")
    done = subprocess.run([sys.executable, "program.py"], cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("name", "flags"), [*RELEASED_FLAGS.items(), ("pytest", RELEASED_PYTEST_FLAGS)])
def test_every_released_flag_is_still_there(command, name, flags):
    done = command("--help", module="pytest") if name == "pytest" else command(name, "--help")
    assert (done.returncode, set(flags.split()) - set(re.findall(r"--?[\w-]+", done.stdout))) == (0, set())


def test_a_sample_of_each_format_opens():
    (first,) = (FORMATS / "report-1/traces").iterdir()
    traces = [load_trace(path) for path in (first, FORMATS / "trace-2.safetensors")]
    assert [bool(trace.probes["greedy"].outputs[0].behind) for trace in traces] == [False, True]
    goldens = [load_golden(FORMATS / f"golden-{number}.safetensors") for number in (1, 2)]
    assert [bool(golden.provenance.named) for golden in goldens] == [False, True]
