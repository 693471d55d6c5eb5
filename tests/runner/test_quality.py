"""Quality on the user's text, and the limits that stop a release."""

import json
import random

import pytest

from harness.support.errors import HarnessError
from tests.helpers import verdicts, write_case
from tests.models import BERT, LLAMA, T5
from tests.planted.checkpoints import as_embedder

CT2 = {"backend": "ctranslate2", "dtypes": ["float32", "int8"]}
WIDE = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "attention_bias": False}


@pytest.fixture
def text(folders, tmp_path):
    words = list(json.loads((folders(LLAMA)[0] / "tokenizer.json").read_text())["model"]["vocab"])[8:]
    (tmp_path / "text.txt").write_text(" ".join(random.Random(0).choices(words, k=2100)))
    return tmp_path / "text.txt"


@pytest.mark.parametrize(
    "limits", [{"mean_kl": 1e-6}, {"kl_p99": 1e-6}, {"changed_tokens": 0.001}, {"changed_outputs": 0}]
)
def test_a_limit_stops_a_faithful_cell_and_blames_no_link(run, limits):
    report = run(LLAMA, {"x": CT2 | {"limits": limits}})
    assert (verdicts(report), report.exit_status) == ({"x-float32-1": "pass", "x-int8-1": "over-limit"}, 1)
    assert f"`{next(iter(limits))}` allows" in report.cells[1].reason
    assert (report.cells[1].link, report.cells[1].explain) == ("", "")


@pytest.mark.parametrize("declared", ["drift", "over-limit"])
def test_a_case_may_declare_it_by_either_name(run, declared):
    known = {"verdict": declared, "reason": "Known.", "dtypes": "int8"}
    report = run(LLAMA, {"x": CT2 | {"limits": {"mean_kl": 1e-6}, "xfail": known}})
    assert (report.cells[1].verdict, report.exit_status) == ("xfail", 0)


def test_a_broken_conversion_is_never_only_over_a_limit(run, folders):
    served = {"path": str(folders(LLAMA)[1]), "load": {"engine": "ctranslate2"}, "limits": {"mean_kl": 0}}
    (cell,) = run(LLAMA, {"x": served | {"backend": "tests.planted.engines:StopsOneShort"}}).cells
    assert (cell.verdict, cell.link) == ("mismatch", "conversion")


@pytest.mark.parametrize(("model", "limits"), [(BERT, {"mean_kl": 1}), (LLAMA, {"min_cosine": 0.5})])
def test_a_limit_that_cannot_be_measured_is_no_pass(run, model, limits):
    report = run(model, {"x": {"backend": "ctranslate2", "limits": limits}})
    assert (report.cells[0].verdict, report.exit_status) == ("inconclusive", 3)


def test_a_limit_on_the_cosine(call, folders, tmp_path):
    model = as_embedder(folders(BERT)[0], tmp_path / "embedder")
    statuses = [call("check", model, "--dtypes", "int8", "--min-cosine", x).returncode for x in (0.9, 0.9999999)]
    assert statuses == [0, 1]


@pytest.mark.slow
def test_compare_measures_on_the_text_and_exits_1_only_past_a_limit(call, folders, text, tmp_path):
    line = ("compare", folders(LLAMA)[0], "--text", text, "--max-new-tokens", 4)
    done = call(*line)
    assert done.returncode == 0 and "mean KL" in done.stdout and "tokens of the text" in done.stdout
    cells = json.loads((tmp_path / "reports/latest/report.json").read_text())["cells"]
    exact, rounded = (cell["quality"] for cell in cells)
    assert exact["kl"] < 1e-8 and exact["changed_tokens"] == 0 and exact["tokens"] > 500
    assert exact["perplexity"] == pytest.approx(exact["reference_perplexity"], rel=1e-5)
    assert 1e-6 < rounded["kl_interval"][0] < rounded["kl"] < rounded["kl_interval"][1] < rounded["kl_p99"]

    done = call(*line, "--max-kl", rounded["kl"] / 2, "--max-changed-outputs", 1)
    assert done.returncode == 1 and "FAIL over-limit" in done.stdout and "harness explain" not in done.stdout


def test_logits_that_are_not_finite_on_the_text_fail_with_no_limit(run, text):
    variants = {"x": {"backend": "tests.planted.engines:NanPastTheProbes"}}
    assert run(LLAMA, variants).cells[0].verdict == "pass"
    (cell,) = run(LLAMA, variants, inputs={"text": str(text)}).cells
    assert (cell.verdict, cell.reason) == ("degenerate", "logits are not finite on the text [quality]")


def test_a_text_that_cannot_serve_is_a_usage_error(run, text):
    with pytest.raises(HarnessError, match="only a decoder continues a text"):
        run(T5, {"x": CT2}, inputs={"text": str(text)})
    text.write_text("a b")
    with pytest.raises(HarnessError, match="too few to measure on"):
        run(LLAMA, {"x": CT2}, inputs={"text": str(text)})


@pytest.mark.needs("llama.cpp")
def test_under_pytest_a_limit_on_kl_passes_q8_0_and_stops_q2_k(command, text, tmp_path):
    variants = {x: {"backend": "llama.cpp", "dtypes": "int8", "convert": {"quantization": x}} for x in ("Q8_0", "Q2_K")}
    tables = {"inputs": {"text": str(text)}, "limits": {"mean_kl": 0.05}, "variants": variants}
    write_case(tmp_path, "gate", reference={"architecture": WIDE}, **tables)
    done = command("cases", module="pytest")
    assert done.returncode == 1 and "1 failed, 1 passed" in done.stdout
    assert "FAILED cases/gate.toml::gate[Q2_K" in done.stdout and "over-limit" in done.stdout


def test_a_limit_is_told_of_the_file_as_it_is_run(call, chat_model, ggufs):
    done = call("check", chat_model, ggufs["Q4_0"], "--max-kl", 1e-6, "--long-cap", 128)
    assert done.returncode == 1 and done.stdout.split("\n")[1].endswith("(Q4_0)"), done.stdout
    assert "It fails when run as Q4_0, and as Q4_0 in float32 too" in done.stdout
