"""The wheel, in an environment of its own, outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.models import LLAMA


@pytest.mark.slow
def test_the_wheel_as_a_newcomer_meets_it(tmp_path, folders):
    venv, project = tmp_path / "venv", tmp_path / "my project"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables["PATH"]])
    variables |= {"PYTHONDONTWRITEBYTECODE": "1", "MPI4PY_LIBMPI": os.environ.get("MPI4PY_LIBMPI", f"{sys.prefix}/lib")}
    if not list(Path(sys.prefix).glob("lib/libmpi*")):
        del variables["MPI4PY_LIBMPI"]

    def call(*line):
        done = subprocess.run(line, cwd=project, env=variables, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for source, name in zip(folders(LLAMA), ("my model", "converted"), strict=True):
        shutil.copytree(source, project / name)
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    call(*pip, "wheel", "--no-index", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT)
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    call(*pip, "--python", venv / "bin/python", "install", "--no-index", "--no-deps", *tmp_path.glob("*.whl"))
    # The dependencies are borrowed. A folder added so has its own .pth files, and so the checkout, left out.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert call(venv / "bin/python", "-c", "import harness; print(harness.__file__)").startswith(str(packages))
    installed = set(packages.rglob("*"))

    harness, two_ranks = venv / "bin/harness", ("--ranks", "2", "--dtypes", "float32", "--frozen")
    assert "4 passed, 0 failed" in call(harness, "run", "tiny-llama", *two_ranks)
    assert "Wrote cases/my model.toml" in call(harness, "init", "my model")
    assert "1 passed" in call(venv / "bin/python", "-m", "pytest", "cases", "-k", "ct2-float32")
    assert (project / "goldens/my model.safetensors").exists()
    checking = "import harness; harness.check('my model', 'converted').assert_passed()"
    call(venv / "bin/python", "-c", checking)
    assert "1 passed" in call(harness, "check", "my model", "converted", "--frozen")
    assert set(packages.rglob("*")) == installed
