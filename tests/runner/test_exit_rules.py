"""What is not exit 0, and two runs in one report folder."""

from dataclasses import replace

import pytest

from harness.registry import probe_names
from harness.report.model import load_report
from harness.runner.run import Run
from tests.helpers import case_of, write_case
from tests.models import GPT2, LLAMA, T5
from tests.planted.checkpoints import edit_json, edited_checkpoint, swap

CT2, MLP = {"backend": "ctranslate2"}, "model.layers.1.mlp."
GELU = LLAMA | {"hidden_act": "gelu"}
WINDOWED = {key: x for key, x in LLAMA.items() if "bias" not in key} | {"model_type": "mistral", "sliding_window": 8}


def known(verdict, **more):
    return {"xfail": {"verdict": verdict, "reason": "Known.", **more}}


def test_a_declared_drift_excuses_shuffled_weights_only_where_they_are_the_fault(run, folders, tmp_path):
    def shuffled(model, name):
        edited = edited_checkpoint(
            folders(model)[0],
            tmp_path / name,
            weights=lambda x: swap(x, f"{MLP}gate_proj.weight", f"{MLP}up_proj.weight"),
        )
        return CT2 | {"path": str(folders({"model": str(edited)})[1])} | known("drift")

    as_converted = CT2 | {"path": str(folders(GELU)[1])} | known("drift")
    declared, second = run(GELU, {"declared": as_converted, "second": shuffled(GELU, "gelu")}).cells
    assert (declared.verdict, second.failed, "not among the faults" in second.reason) == ("xfail", True, True)
    assert run(LLAMA, {"x": shuffled(LLAMA, "silu")}).cells[0].verdict == "xfail"


def test_a_fault_that_no_setting_shows_does_not_excuse_the_files_own(run, folders, tmp_path):
    model = T5 | {"layer_norm_epsilon": 1e-5}
    variants = {}
    for name, architecture in {"both": model, "start": T5}.items():
        folder = edited_checkpoint(folders(architecture)[1], tmp_path / name)
        edit_json(folder / "config.json", lambda values: values.update(decoder_start_token="</s>"))
        variants[name] = CT2 | {"path": str(folder)} | known("drift")
    (both,), (start,) = run(model, {"x": variants["both"]}).cells, run(T5, {"x": variants["start"]}).cells
    assert (both.failed, "start token" in both.reason, start.verdict) == (True, True, "xfail")


def test_a_declared_crash_does_not_excuse_drift(run):
    (alone,), (both,) = (
        run(x, {"x": CT2 | known("crash")}).cells for x in (WINDOWED, WINDOWED | {"hidden_act": "gelu"})
    )
    assert (alone.verdict, both.failed, "not among the faults" in both.reason) == ("xfail", True, True)


def test_drift_that_is_declared_by_its_probes_covers_the_setting_behind_it(run):
    listed = "cached forward prefill batched random single concurrent repeated greedy stopping beam"
    listed += " long long-prefill long-forward"
    assert run(GELU, {"x": CT2 | known("drift", probes=listed.split())}).cells[0].verdict == "xfail"


@pytest.mark.parametrize("narrowed", [{"dtypes": "float32"}, {"probes": [x for x in probe_names() if x != "settings"]}])
def test_a_declared_setting_keeps_its_xfail_where_only_its_value_shows_it(run, folders, narrowed):
    variant = CT2 | {"path": str(folders(GPT2 | {"activation_function": "gelu"})[1]), "dtypes": ["float32", "int8"]}
    assert [cell.verdict for cell in run(GPT2, {"x": variant | known("drift", **narrowed)}).cells] == ["xfail"] * 2


@pytest.mark.parametrize("variant", [CT2, {"backend": "transformers", "tensor_parallel": True}])
def test_ranks_that_shard_nothing_are_incomplete(run, variant):
    report = run(GPT2, {"x": CT2, "y": variant}, ranks=2)
    assert (report.exit_status, report.incomplete[0][:47]) == (3, "2 ranks were asked for, and no cell was sharded")
    assert run(GPT2, {"x": CT2, "y": variant}).exit_status == 0


def test_compare_with_a_row_that_could_not_be_judged_is_incomplete(call, tmp_path):
    inputs = {"prompts": ["a b c"], "max_new_tokens": 2}
    variants = {"x": CT2 | {"dtypes": ["float32", "float16"]}}
    write_case(tmp_path, "half", reference={"architecture": GPT2}, inputs=inputs, variants=variants)
    done = call("compare", "half")
    assert (done.returncode, "Incomplete: x float16 could not be judged." in done.stdout) == (3, True)
    assert call("compare", "half", "--dtypes", "float32").returncode == 0


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_two_runs_in_one_folder_lose_nothing(pool, settings, first_to_end):
    cases = [replace(case_of(GELU), name="fails"), replace(case_of(LLAMA), name="passes")]
    runs = [Run(pool, settings) for _ in cases]
    order = [first_to_end, 1 - first_to_end]
    statuses = {cases[n].name: runs[n].run_cases([cases[n]]).exit_status for n in order}
    shared = load_report(settings.report_dir)
    assert (statuses, shared.exit_status) == ({"fails": 1, "passes": 0}, 1)
    assert {cell.case: (settings.report_dir / cell.trace).is_file() for cell in shared.cells} == dict.fromkeys(
        statuses, True
    )
    assert "FAIL drift" in (settings.report_dir / "summary.md").read_text()

    Run(pool, settings).run_cases(cases[1:])
    assert [cell.case for cell in load_report(settings.report_dir).cells] == ["passes"]
    assert load_report(settings.report_dir / "superseded").exit_status == 1
