"""`harness check` on the real flan-t5-small."""

import json
import shutil

import pytest

from harness.install.index import Index
from harness.install.layers import Pin
from harness.matrix.versions import environment_with
from harness.sources.environments import Libraries
from tests.conftest import ASSETS, ROOT
from tests.helpers import artifact_of
from tests.models import LLAMA
from tests.planted.checkpoints import plant_nan

MODEL = "google/flan-t5-small"


@pytest.fixture
def check(call, tmp_path):
    (tmp_path / "two prompts.txt").write_text(
        "Who is president of united states?\nTranslate to German: Good morning.\n"
    )

    def run_check(*arguments, by=call):
        done = by("check", MODEL, *arguments, "--prompts", "two prompts.txt")
        return done, json.loads((tmp_path / "reports/latest/report.json").read_text())

    return run_check


@pytest.mark.slow
def test_a_sound_conversion_passes(check, command, folders):
    done, report = check(folders({"model": MODEL})[1], by=command)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "1 passed, 0 failed, 0 skipped")
    assert report["format"] == 1
    wanted = {
        "case": "flan-t5-small",
        "variant": "ct2",
        "dtype": "float32",
        "ranks": 1,
        "device": "cpu",
        "miniature": False,
    }
    assert wanted.items() <= report["cells"][0].items()
    # With a golden, neither torch nor transformers was imported.
    assert set(report["cells"][0]["versions"]) == {"ctranslate2", "numpy"}


@pytest.mark.slow
def test_a_nan_weight_is_degenerate(check, folders, tmp_path):
    plant_nan(shutil.copytree(folders({"model": MODEL})[1], tmp_path / "nan"))
    done, report = check("nan")
    assert (done.returncode, report["cells"][0]["verdict"]) == (1, "degenerate")
    (greedy,) = [probe for probe in report["cells"][0]["probes"] if probe["probe"] == "greedy"]
    assert "<pad><pad><pad>" in greedy["where"]
    assert "Again: harness check google/flan-t5-small nan --prompts 'two prompts.txt' --dtypes float32" in done.stdout


@pytest.mark.slow
def test_the_scaled_logits_of_4_8_5_are_drift_though_every_token_is_right(check, call, pool, settings):
    old = Libraries(converter=environment_with([Pin("ctranslate2", "4.8.5")], Index(ASSETS / "wheels")))
    done, report = check(pool.wait(artifact_of({"model": MODEL}, {"backend": "ctranslate2"}, pool, settings, old))[1])
    (cell,) = report["cells"]
    assert (done.returncode, cell["verdict"], cell["link"], cell["quality"]["changed_tokens"]) == (
        1,
        "drift",
        "conversion",
        0,
    )
    assert {"probe": "greedy", "verdict": "pass", "reason": ""}.items() <= next(
        x for x in cell["probes"] if x["probe"] == "greedy"
    ).items()
    assert "Cause: All logits are multiplied by 0.0441942, which is 1/√512" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", MODEL, "nowhere"], "There is no folder nowhere"),
        (["check", "nobody/nothing"], "the hub does not give it"),
        (["check", ".", "--prompts", "gone.txt"], "gone.txt: No such file"),
        (["check", ".", "--prompts", "Hello there"], "Prompts come in a file"),
        (["run", "tiny-lama"], "Did you mean 'tiny-llama'?"),
        (["run", "tiny-llama", "--variants", "shard"], "Did you mean 'sharded'?"),
        (["run", "tiny-llama", "--dtypes", "int7"], "'int7' is not a dtype"),
        (["run", "tiny-llama", "--report-dir", f"{__file__}/x"], "is a file"),
        (["run", "tiny-llama", "--ranks", "0"], "Give 1 or more"),
        (["run", "tiny-llama", "--device", "tpu"], "Choose from: auto, cpu, cuda"),
    ],
)
def test_a_wrong_call_is_one_line_and_exit_2(command, arguments, message):
    done = command(*arguments)
    assert (done.returncode, len(done.stderr.splitlines()), message in done.stderr) == (2, 1, True)


def test_swapped_arguments_and_a_lost_config_are_named(command, run, folders, tmp_path):
    model, converted = folders(LLAMA)
    done = command("check", converted, model)
    assert (done.returncode, "Name the original model first" in done.stderr) == (2, True)
    bare = shutil.copytree(converted, tmp_path / "bare", ignore=shutil.ignore_patterns("config.json"))
    (cell,) = run(LLAMA, {"x": {"backend": "ctranslate2", "path": str(bare)}}).cells
    assert (cell.failed, "lacks the config.json" in cell.reason) == (True, True)


def test_a_terminal_that_knows_only_ascii_gets_the_verdict(command):
    done = command(
        "report", ROOT / "tests/formats/report-1", "-v", "--report-dir", "out", env={"PYTHONIOENCODING": "ascii"}
    )
    assert (done.returncode, "tiny-llama \\xb7 ct2" in done.stdout) == (0, True)


def test_an_error_leaves_no_earlier_pass_standing_and_loses_nothing(command, tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/report-1", tmp_path / "reports/latest")
    for name in ("first-typo", "second-typo"):
        assert command("run", name).returncode == 2
    assert (command("report").returncode, command("report", folder / "superseded").returncode) == (2, 0)
    assert "There is no case 'second-typo'" in (folder / "junit.xml").read_text()
