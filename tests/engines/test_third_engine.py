"""An engine that a package of the user's registers, through each command."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.report.model import load_report
from tests.conftest import ASSETS, ROOT
from tests.engines import numpy_engine
from tests.helpers import write_case
from tests.models import GPT2
from tests.planted.catalogue import add
from tests.planted.checkpoints import edited_checkpoint

INT5 = {"int5": True}
INPUTS = {"prompts": ["a b c", "d e"], "max_new_tokens": 4}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (package := tmp_path / "site/numpy_gpt-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: numpy-gpt\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[harness.engines]\nnumpy-gpt = {numpy_engine.__name__}:NumpyEngine\n")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{package.parent}")
    assert len(Path(numpy_engine.__file__).read_text().splitlines()) <= 150


@pytest.mark.slow
def test_check_knows_its_artifact_and_plan_its_limits(installed, command, folders, tmp_path):
    numpy_engine.convert(model := folders(GPT2)[0], tmp_path / "exported", {})
    (tmp_path / "p.txt").write_text("▁5 ▁6 ▁7\n▁8 ▁9\n")
    assert command("check", model, "exported", "--prompts", "p.txt").returncode == 0
    (cell,) = harness.load_results(tmp_path / "reports/latest").cells
    assert (cell.variant, cell.verdict, set(cell.versions)) == ("numpy-gpt", "pass", {"numpy"})
    planned = command("plan", model, "--ranks", 2).stdout
    assert "numpy-gpt (numpy-gpt, cpu)" in planned and "Numpy GPT runs in one process." in planned


@pytest.mark.slow
def test_its_own_quantized_type_gets_the_weights_link_and_a_sharp_graph(installed, command, folders, tmp_path):
    model = folders(GPT2)[0]
    wrong_row = edited_checkpoint(
        model, tmp_path / "edited", weights=add("transformer.h.1.mlp.c_fc.weight", (3, 7), 0.2)
    )
    numpy_engine.convert(model, tmp_path / "sound", INT5)
    numpy_engine.convert(wrong_row, tmp_path / "weights", INT5)
    # The exact GELU is 0.001 away from the engine's, and 5-bit rounding moves the output a hundred times as far.
    for name, architecture in {"right": GPT2, "other": GPT2 | {"activation_function": "gelu"}}.items():
        variants = {x: {"backend": "numpy-gpt", "path": f"../{x}"} for x in ("sound", "weights")}
        write_case(tmp_path, name, reference={"architecture": architecture}, inputs=INPUTS, variants=variants)
    assert command("run", "right", "other").returncode == 1
    sound, weights, graph, _ = load_report(tmp_path / "reports/latest").cells
    assert (sound.verdict, sound.stored, sound.hides_below < 1e-3) == ("pass", ["float32", "int5"], True)
    assert (weights.link, "h.1.mlp.c_fc.weight has one wrong row, number 7" in weights.reason) == ("weights", True)
    assert (graph.verdict, graph.link) == ("drift", "graph")


@pytest.mark.slow
def test_it_converts_in_a_matrix_conforms_and_is_explained(installed, command, tmp_path):
    model, variants = GPT2 | {"activation_function": "relu"}, {"x": {"backend": "numpy-gpt", "convert": INT5}}
    write_case(tmp_path, "relu", reference={"architecture": model}, inputs=INPUTS, variants=variants)
    done = command("matrix", "relu", "--vary", f"numpy.runtime={np.__version__}", "--wheels", ASSETS / "wheels")
    assert (done.returncode, "FAIL drift" in done.stdout, "ignores the activation." in done.stdout) == (1, True, True)
    assert command("conform", "relu").returncode == 0
    explained = command("explain", "relu").stdout
    assert 'Numpy GPT ignores `activation_function`: the config says "relu"' in explained
    (script,) = tmp_path.glob("reports/latest/explain/*/reproduce.py")
    shown = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (shown.returncode, shown.stdout[:5]) == (1, "FAULT"), shown.stderr
