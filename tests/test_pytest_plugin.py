import json
import shutil

import pytest

from tests.conftest import ROOT
from tests.helpers import write_case
from tests.models import LLAMA

CT2 = {"backend": "ctranslate2"}


def shipped(tmp_path, *names):
    for folder, pattern in (("cases", "{}.toml"), ("goldens", "{}.*")):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name in names:
            for path in (ROOT / folder).glob(pattern.format(name)):
                shutil.copy(path, tmp_path / folder)


def test_one_test_a_cell(command, tmp_path):
    shipped(tmp_path, "flan-t5-small")
    listed = command("cases", "--ranks", 2, "--collect-only", "-q", module="pytest").stdout
    assert "cases/flan-t5-small.toml::flan-t5-small[sharded-float32-2]" in listed
    assert "10 tests collected" in listed


@pytest.mark.slow
def test_k_selects_what_really_runs_and_a_large_case_runs_its_miniature(command, tmp_path):
    shipped(tmp_path, "flan-t5-xxl")
    done = command("cases", "--ranks", 2, "--frozen", "-k", "ct2-float32", "-rs", module="pytest")
    assert (done.returncode, "1 passed, 12 deselected, 1 xfailed" in done.stdout) == (0, True)
    assert "Checked as miniatures, not at full size: flan-t5-xxl" in done.stdout
    assert len(json.loads((tmp_path / "reports/latest/report.json").read_text())["cells"]) == 2
    # All skipped, and a miniature in place of the full size, are both incomplete.
    assert command("cases", "--ranks", 2, "-k", "ct2-float16-2", module="pytest").returncode == 3
    assert command("cases", "--full-size", "-k", "ct2-float32-1", module="pytest").returncode == 3


def test_faults_known_faults_and_wrong_cases(command, tmp_path):
    shipped(tmp_path, "fault-llama-activation")
    write_case(tmp_path, "gelu", reference={"architecture": LLAMA | {"hidden_act": "gelu"}}, variants={"x": CT2})
    write_case(tmp_path, "gone", reference={"architecture": LLAMA}, variants={"x": CT2 | {"path": "gone"}})
    done = command("cases", module="pytest")
    assert (done.returncode, "2 failed, 1 xfailed" in done.stdout) == (1, True)
    assert "FAIL gelu · x (float32) · " in done.stdout
    assert "There is no folder" in done.stdout


def test_other_toml_files_are_left_alone_but_a_mistyped_case_is_not(command, tmp_path):
    (tmp_path / "cases").mkdir()
    (tmp_path / "pyproject.toml").write_text('[build-system]\nbuild-backend = "x"\n')
    (tmp_path / "cases/parser-input.toml").write_text("[broken\n")
    (tmp_path / "shop.toml").write_text('[variants.red]\nmodel = "bicycle"\n')
    (tmp_path / "test_own.py").write_text(
        "import sys\ndef test_light():\n    assert 'harness.runner.run' not in sys.modules\n"
    )
    assert "1 passed" in command(module="pytest").stdout
    typo = write_case(tmp_path, "typo", reference={"architecture": LLAMA}, variant={"x": CT2})
    typo.rename(tmp_path / typo.name)
    done = command(module="pytest")
    assert (done.returncode, "Did you mean 'variants'?" in done.stdout) == (2, True)


@pytest.mark.slow
def test_a_kind_that_does_not_run_is_no_pass_under_xdist_either(command, tmp_path):
    variants, inputs = {"x": {"backend": "transformers", "tensor_parallel": True}}, {"max_new_tokens": 2}
    write_case(tmp_path, "dense", reference={"architecture": LLAMA}, inputs=inputs, variants=variants)
    done = command("cases", "--ranks", 2, "--harness-parallel", "tensor,expert", "-n", 1, module="pytest")
    assert (done.returncode, "2 passed, 1 skipped" in done.stdout) == (3, True), done.stdout
    assert "did not run in expert parallel: the model has no experts" in done.stdout
