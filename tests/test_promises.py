"""What was written for, and stored by, each release."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from harness.checks.serving.texts import texts_in
from harness.core.trace import load_trace
from harness.golden import store
from harness.golden.golden import FORMAT, load_golden, save_golden
from harness.report.model import load_report
from tests.conftest import ROOT
from tests.helpers import probes
from tests.models import GPT2

FORMATS = ROOT / "tests/formats"
GOLDENS = sorted([*FORMATS.glob("golden-*"), *FORMATS.glob("release-*/goldens/*")])
REPORTS = sorted(path.parent for path in FORMATS.rglob("report.json"))
RUN = "--ranks --dtypes --variants --device --timeout --miniature --frozen --goldens --report-dir"
CHECK = "--revision --prompts --audio --source-language --target-language --long-cap --trust-remote-code"
CHECK += " --engine --max-new-tokens --tokenizer"
RELEASED_FLAGS = {
    "run": f"{RUN} --strict --verbose -v",
    "check": f"{RUN} {CHECK} --strict --verbose -v",
    "compare": f"{RUN} {CHECK} --strict --verbose -v",
    "conform": "--dtypes --variants --device --timeout --miniature --frozen --goldens",
    "explain": f"{RUN} {CHECK}",
    "init": "",
    "record": "--device --timeout --miniature --goldens",
    "plan": "--ranks --dtypes --variants --device --miniature",
    "doctor": "",
    "matrix": f"{RUN} --strict --vary --file --job --list-jobs --wheels --against",
    "bisect": f"{RUN} --strict --package --from --to --vary --wheels --probe",
    "report": "--against --report-dir --verbose -v",
    "cache": "--prune --older-than --goldens",
}
RELEASED_PYTEST_FLAGS = (
    "--ranks --frozen --miniature --full-size --harness-device --harness-timeout --harness-strict --harness-goldens "
    "--harness-report-dir"
)


@pytest.mark.slow
def test_the_first_releases_program_cases_goldens_and_backend_work_unchanged(tmp_path):
    project = shutil.copytree(FORMATS / "release-1", tmp_path / "project")
    done = subprocess.run([sys.executable, "program.py"], cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("extras", [[], pytest.param(["gguf", "onnx"], marks=pytest.mark.needs("llama.cpp"))], ids=len)
@pytest.mark.slow
def test_the_second_releases_program_cases_goldens_report_and_backend_work_unchanged(tmp_path, extras):
    project = shutil.copytree(FORMATS / "release-2", tmp_path / "project")
    done = subprocess.run([sys.executable, "program.py", *extras], cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_third_releases_program_cases_goldens_and_reports_work_unchanged(tmp_path):
    project = shutil.copytree(FORMATS / "release-3", tmp_path / "project")
    done = subprocess.run([sys.executable, "program.py"], cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_declared_drift_with_a_prompt_of_one_token_is_still_excused(run):
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    model = sizes | {"model_type": "llama", "num_attention_heads": 4, "hidden_act": "gelu"}
    variant = {"backend": "ctranslate2", "convert": {"quantization": "float16"}, "decode": {"max_batch_size": 2}}
    variant["xfail"] = {"verdict": "drift", "reason": "The converter does not read hidden_act."}
    inputs = {"prompts": ["one two three", "four"], "max_new_tokens": 8, "long_cap": 130}
    report = run({"architecture": model, "seed": 7}, {"x": variant}, inputs=inputs)
    assert ([cell.verdict for cell in report.cells], report.exit_status) == (["xfail"], 0), report.cells[0].reason


@pytest.mark.parametrize("prompts", [["a", "b", "c", "d", "e", "f"], ["a b c", "d", "e f", "g", "h", "i"]])
def test_sound_output_from_prompts_of_one_token_is_forced_back_and_passes(run, settings, prompts):
    (cell,) = run(GPT2, {"x": {"backend": "ctranslate2", "dtypes": "int8"}}, inputs={"prompts": prompts}).cells
    assert (cell.verdict, probes(cell)["greedy"]) == ("pass", "pass"), cell.reason
    assert any(output.behind for output in load_trace(settings.report_dir / cell.trace).probes["greedy"].outputs)


@pytest.mark.parametrize(("name", "flags"), [*RELEASED_FLAGS.items(), ("pytest", RELEASED_PYTEST_FLAGS)])
def test_every_released_flag_is_still_there(command, name, flags):
    done = command("--help", module="pytest") if name == "pytest" else command(name, "--help")
    assert (done.returncode, set(flags.split()) - set(re.findall(r"--?[\w-]+", done.stdout))) == (0, set())


def test_a_sample_of_each_format_opens():
    (first,) = (FORMATS / "report-1/traces").iterdir()
    traces = [load_trace(path) for path in (first, FORMATS / "trace-2.safetensors")]
    assert [bool(trace.probes["greedy"].outputs[0].behind) for trace in traces] == [False, True]
    assert load_trace(FORMATS / "trace-3.safetensors").probes["routes"].overturned == [0, 0]
    fourth = sorted(load_trace(path).loaded.experts for path in (FORMATS / "report-1-layout-3/traces").iterdir())
    assert fourth == [[0, 1], [0, 1, 2, 3]]
    for number in (4, 6):
        assert load_golden(FORMATS / f"golden-{number}.safetensors").routes.experts.shape[1:] == (2, 2)
    assert texts_in(load_golden(FORMATS / "golden-5.safetensors")).chats[0].today.text.endswith("assistant\n")
    goldens = [load_golden(FORMATS / f"golden-{number}.safetensors") for number in (1, 2, 3)]
    assert all("model" in golden.provenance.named for golden in goldens)
    assert [golden.declared.config.get("model_type") for golden in goldens] == [None, None, "llama"]


@pytest.mark.parametrize("path", GOLDENS, ids=lambda path: str(path.relative_to(FORMATS)))
def test_a_stored_golden_loses_no_array_on_its_way_into_todays_format(path, tmp_path):
    save_golden(load_golden(path), tmp_path / "migrated")
    before, after = (store.load(each, version=FORMAT)[2] for each in (path, tmp_path / "migrated"))
    kept = {array.tobytes() for array in after.values()}
    assert [name for name, array in before.items() if array.size and array.tobytes() not in kept] == []
    assert load_golden(tmp_path / "migrated").parts.keys() == load_golden(path).parts.keys()


def lost(now, then, place=""):
    """The places at which a value of `then` is not in `now`."""
    if isinstance(then, dict):
        return [x for key in then for x in lost((now or {}).get(key), then[key], f"{place}.{key}")]
    if isinstance(then, list) and len(now or ()) == len(then):
        return [x for pair in zip(now, then, strict=True) for x in lost(*pair, place)]
    return [] if now == then else [place]


@pytest.mark.parametrize("folder", REPORTS, ids=lambda path: str(path.relative_to(FORMATS)))
def test_a_stored_report_opens_whole_and_is_drawn_again(folder, call, tmp_path):
    stored, report = json.loads((folder / "report.json").read_text()), load_report(folder)
    again = json.loads(report.model_dump_json())
    for cell, table in zip(report.cells, again["cells"], strict=True):
        table |= {"kl": cell.kl, "changed_tokens": cell.changed_tokens, "impossible": cell.is_impossible}
    # A probe of the files now has their link, and the notes on a known fault have a field of their own.
    assert set(lost(again, stored)) <= {".cells.probes.link", ".cells.notes", ".layout"}
    for cell, table in zip(report.cells, stored["cells"], strict=True):
        assert len(cell.notes) + (len(x.seen) + bool(x.link) if (x := cell.known_fault) else 0) == len(table["notes"])
    kinds = [table.get("parallel", "tensor" if table["ranks"] > 1 else None) for table in stored["cells"]]
    assert [cell.parallel for cell in report.cells] == kinds
    done = call("report", folder, "--against", folder, "--report-dir", "out")
    assert (done.returncode, report.tally() in done.stdout) == (report.exit_status, True), done.stdout + done.stderr
    assert load_report(tmp_path / "out").tally() == report.tally()
