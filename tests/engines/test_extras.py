"""Without an extra, and beside a user's own backend of the same name."""

import re

import pytest

from tests.conftest import ROOT
from tests.helpers import write_case
from tests.models import LLAMA


@pytest.mark.parametrize(("file", "extra"), [("m.gguf", "llama-cpp"), ("m.onnx", "onnx")])
def test_without_its_extra_an_engine_gives_the_pip_command(command, tmp_path, file, extra):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(gguf=None, llama_cpp=None, cmake=None, onnx=None)"
    )
    (tmp_path / file).write_bytes(b"GGUF" if extra == "llama-cpp" else b"x")
    done = command("check", "some/model", file, env={"PYTHONPATH": f"{tmp_path}:{ROOT}", "HARNESS_LLAMA_CPP": ""})
    assert (done.returncode, bool(re.search(rf"Run: pip install .*\[{extra}\]", done.stderr))) == (2, True), done.stderr


def test_a_backend_may_not_be_registered_under_an_engines_name(command, tmp_path):
    (installed := tmp_path / "mine-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[harness.backends]\nonnxruntime = tests.planted.engines:Engine")
    write_case(tmp_path, "x", reference={"architecture": LLAMA}, variants={"x": {"backend": "onnxruntime"}})
    done = command("run", "x", env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    assert (done.returncode, "registers a backend as 'onnxruntime'" in done.stderr) == (2, True), done.stderr
