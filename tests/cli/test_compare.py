"""`harness compare`, and outputs.csv."""

import csv
import json

import sacrebleu

from harness.report.exhibits import Effect, OutputRow
from harness.report.model import CellResult
from harness.report.scores import scores_of, share_interval
from tests.models import GPT2, LLAMA


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_changed_outputs_are_counted_scored_and_shown_and_do_not_fail(call, folders, tmp_path):
    prompts = [" ".join(f"▁{10 + 7 * row + x}" for x in range(3 + row % 4)) for row in range(12)]
    lines = [{"prompt": prompt, "expected": "=1+1 <b>"} for prompt in prompts]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    done = call("compare", folders(LLAMA)[0], "--prompts", "p.jsonl", "--max-new-tokens", 40)
    assert done.returncode == 0, done.stdout
    rows = table(tmp_path / "reports/latest/outputs.csv")
    exact, int8 = json.loads((tmp_path / "reports/latest/report.json").read_text())["cells"]
    own = [row for row in rows if row["dtype"] == "int8"]
    changed = sum(row["output"] != row["reference_output"] for row in own)
    assert changed and f"{changed} of 12" in done.stdout and "0 of 12" in done.stdout
    assert f"{changed} of 12" in (tmp_path / "reports/latest/summary.md").read_text()
    assert [row["input"] for row in own] == prompts
    assert {row["expected"] for row in rows} == {"'=1+1 <b>"}
    assert max(len(row["reference_output"].split()) for row in own) > 24
    direct = sacrebleu.corpus_chrf([x["output"] for x in own], [[x["reference_output"] for x in own]]).score
    score, against_expected = int8["cost"]["scores"]
    assert score["interval"][0] < score["value"] == direct < score["interval"][1]
    assert against_expected["against"] == "expected"
    assert 0 < 2 * int8["cost"]["disk_bytes"] < exact["cost"]["disk_bytes"] * 1.5
    assert "<del>" in (tmp_path / "reports/latest/report.html").read_text().partition("<tr>\n      <td>")[2]


def test_a_row_fails_where_only_its_float32_cell_sees_the_fault(call, folders, tmp_path):
    (tmp_path / "p.txt").write_text("▁5 ▁6 ▁7\n▁8 ▁9\n")
    source, sound = folders(GPT2, "int8")
    (wrong := tmp_path / "gelu").symlink_to(folders(GPT2 | {"activation_function": "gelu"}, "int8")[1])
    done = call("compare", source, sound, wrong, "--prompts", "p.txt")
    rows = [line for line in done.stdout.splitlines() if " of 2 [" in line]
    assert (done.returncode, ["FAIL drift" in row for row in rows]) == (1, [False, True]), done.stdout


def test_few_prompts_do_not_read_as_proof():
    assert 0.15 < share_interval(Effect(what="outputs", changed=0, of=16))[1] < 0.25
    assert share_interval(Effect(what="outputs", changed=0, of=2000))[1] < 0.002

    def width(count):
        rows = [OutputRow(input="", reference_output="a b c d", output="a b c" + " d" * (n % 2)) for n in range(count)]
        cell = CellResult.model_construct(outputs=rows, effect=Effect(what="outputs", changed=count // 2, of=count))
        (score,) = scores_of(cell, "speech")
        assert (score.measure, score.value) == ("WER", 12.5)
        return score.interval[1] - score.interval[0]

    assert width(16) > 4 * width(400)
