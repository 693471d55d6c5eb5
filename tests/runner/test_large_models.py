"""What a run does about a model's size: its memory limit, its files first, and a graph link on the first layers."""

import re
from dataclasses import replace

import pytest

from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.core.shape import Needs, Shape
from harness.explain.explain import explain
from harness.runner import plan
from harness.runner.run import Run
from harness.support import disk
from harness.support.errors import HarnessError
from tests.helpers import artifact_of, make_case, probes, unexamined, verdicts
from tests.models import LLAMA, T5
from tests.planted.artifacts import edited_gguf
from tests.planted.checkpoints import edited_checkpoint

DEEP = LLAMA | {"num_hidden_layers": 4}
INT8 = {"backend": "ctranslate2", "dtypes": ["float32", "int8"], "convert": {"quantization": "int8"}}
GGUF = {"backend": "llama.cpp", "dtypes": ["float32", "int8"], "convert": {"quantization": "Q8_0"}}
LATE = "model.layers.3.mlp.up_proj.weight"
SHORT = {"prompts": ["▁5 ▁6 ▁7", "▁9 ▁10", "▁11 ▁12"], "max_new_tokens": 4}


def served(variant, path):
    return {"x": {"backend": variant["backend"], "dtypes": variant["dtypes"], "path": str(path)}}


def scale_late(tensors):
    tensors[LATE] *= 1.05


@pytest.fixture
def made(pool, settings, tmp_path):
    """A checkpoint, and the artifact of a copy with these edits."""

    def make(variant, model=DEEP, **edits):
        source, _ = pool.wait(artifact_of({"architecture": model}, {"backend": "transformers"}, pool, settings))
        edited = edited_checkpoint(source, tmp_path / "edited", **edits)
        return pool.wait(artifact_of({"model": str(edited)}, variant, pool, settings))[1]

    return make


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(Shape, "is_large", True)
    monkeypatch.setattr("harness.runner.prepare._SMALL_FILES", 0)


@pytest.fixture
def no_room_for_float32(monkeypatch):
    def needs_of(cell, target, shape, device):
        return Needs(1 << 50 if cell.dtype == "float32" and shape.layers > 2 else 0)

    monkeypatch.setattr(plan, "needs_of", needs_of)
    monkeypatch.setattr("harness.runner.prepare._SMALL_FILES", 0)


@pytest.mark.parametrize(
    ("given", "count"), [("8GiB", 8 << 30), ("1.75 GiB", 7 << 28), ("500mb", 5 * 10**8), (1 << 30, 1 << 30)]
)
def test_a_limit_is_read_with_its_unit(given, count):
    assert Settings.read({"max_memory": given}).max_memory == count


@pytest.mark.parametrize("given", ["8", "lots", "-1GiB", "", "8 GiBs"])
def test_a_limit_that_is_no_size_is_refused(given):
    with pytest.raises(HarnessError, match="Give a size with its unit"):
        Settings.read({"max_memory": given})


def test_a_run_that_cannot_fit_is_refused_with_what_it_needs_and_then_fits_in_that(call, made, folders):
    line = "check", folders(DEEP)[0], made(INT8), "--dtypes", "int8", "--max-new-tokens", 2, "--max-memory"
    refused = call(*line, "300MiB")
    need = re.search(r"It needs (\d+) MiB of memory, and --max-memory is 300 MiB", refused.stderr)
    assert (refused.returncode, bool(need)) == (2, True), refused.stderr
    planned = call("plan", *line[1:], f"{int(need[1]) + 1}MiB")
    assert "refused" not in planned.stdout
    assert f"Memory: {need[1]} MiB" in planned.stdout or "kept in memory" in planned.stdout
    assert "it would be refused. It has" in call("plan", *line[1:], "300MiB").stdout


def test_a_run_is_refused_before_it_fills_the_disk(run, monkeypatch):
    case, variants = {"architecture": DEEP, "seed": 31}, {"x": INT8}
    with monkeypatch.context() as patch, pytest.raises(HarnessError, match=r"It needs \d+ MiB of disk at"):
        patch.setattr(disk, "free_disk", lambda folder: 1000)
        patch.setattr("harness.runner.prepare.may_fall_back", lambda *_: False)
        run(case, variants, inputs=SHORT)
    assert run(case, variants, inputs=SHORT, dtypes=("int8",)).exit_status == 0
    monkeypatch.setattr(disk, "free_disk", lambda folder: 1000)
    report = run(case, variants, inputs=SHORT, dtypes=("int8",))  # all is made, so it takes no more
    assert (report.exit_status, report.cells[0].miniature) == (0, False)


@pytest.mark.slow
def test_a_worker_that_outgrows_the_limit_is_stopped_and_the_run_goes_on(settings):
    variants = {"greedy": {"backend": "tests.planted.processes:TakesTwoGiB"}, "sound": {"backend": "transformers"}}
    case = make_case("x", {"reference": {"architecture": LLAMA}, "inputs": SHORT, "variants": variants})
    of_the_caller = b"x" * (1600 << 20)
    with Pool(max_memory=1500 << 20) as pool:
        report = Run(pool, replace(settings, max_memory=1500 << 20)).run_cases([case])
    del of_the_caller
    assert verdicts(report) == {"greedy-float32-1": "oom", "sound-float32-1": "pass"}
    assert report.cells[0].reason == "the run went over --max-memory of 1.5 GiB while loading"


@pytest.fixture
def steps(monkeypatch):
    """What each worker of a test was started for."""
    started, run = [], Pool.run
    monkeypatch.setattr(Pool, "run", lambda pool, task: started.append(task.doing) or run(pool, task))
    return started


@pytest.mark.parametrize(("static", "recordings"), [(False, 1), (True, 0)])
def test_a_large_reference_is_run_on_the_inputs_once_and_only_for_a_running_cell(
    run, made, large, steps, static, recordings
):
    variants = served(INT8, made(INT8))
    steps.clear()
    report = run(DEEP, variants, inputs=SHORT | {"max_new_tokens": 6 + static}, dtypes=("float32",), static=static)
    assert (report.exit_status, steps.count("recording")) == (0, recordings), steps


def test_a_large_model_with_a_wrong_weight_fails_before_anything_is_recorded(run, made, large, steps):
    variants = served(INT8, made(INT8, weights=scale_late))
    steps.clear()
    report = run(DEEP, variants, inputs={"max_new_tokens": 5})
    assert "recording" not in steps
    assert [(cell.verdict, cell.link, cell.golden, cell.trace) for cell in report.cells] == [
        ("drift", "weights", "", "")
    ] * 2
    assert f"{LATE} is scaled by 1.05" in report.cells[0].reason
    assert "the check stopped at the fault in its files" in report.cells[0].notes[0]


@pytest.mark.needs("llama.cpp")
def test_a_large_models_doubtful_setting_is_settled_by_a_short_run(run, made, large, tmp_path):
    sound = made(GGUF) / "model.gguf"
    wrong = edited_gguf(sound, tmp_path / "wrong.gguf", metadata={"llama.rope.freq_base": 10100.0})
    for cell in run(DEEP, served(GGUF, wrong), inputs=SHORT).cells:
        assert (cell.verdict, cell.trace, "rope.freq_base is 10100" in cell.reason.replace(",", "")) == (
            "drift",
            "",
            True,
        )
    # llama.cpp takes this from the tensors' shapes.
    unread = edited_gguf(sound, tmp_path / "unread.gguf", metadata={"llama.vocab_size": 500})
    cells = run(DEEP, served(GGUF, unread), inputs=SHORT).cells
    assert [(cell.verdict, unexamined(cell)) for cell in cells] == [("pass", {})] * 2
    assert any(note.startswith("Only the start of the first prompt's answer") for note in cells[0].notes)


@pytest.mark.parametrize(
    "model", [DEEP, pytest.param(T5 | {"num_layers": 3}, marks=pytest.mark.slow)], ids=["llama", "t5"]
)
def test_the_graph_link_runs_on_the_first_layers_where_float32_does_not_fit(run, made, no_room_for_float32, model):
    exact, production = run(model, served(INT8, made(INT8, model)), inputs=SHORT).cells
    assert (exact.verdict, production.verdict, probes(exact)["weights"]) == ("inconclusive", "pass", "pass")
    assert (exact.hides_below < 1e-3, exact.kl, unexamined(production)) == (True, None, {})
    assert any(note.startswith("The graph link saw layers 0 to 1 of") for note in exact.notes)
    assert [item.startswith("layers 2 to") for item in unexamined(exact)] == [True]


def test_a_cut_down_cell_still_fails_on_a_weight_of_a_layer_that_it_did_not_run(run, made, no_room_for_float32):
    (cell,) = run(DEEP, served(INT8, made(INT8, weights=scale_late)), inputs=SHORT, dtypes=("float32",)).cells
    assert (cell.verdict, f"{LATE} is scaled by 1.05" in cell.reason) == ("drift", True)


def test_a_cut_down_cell_catches_a_fault_of_the_graph_and_is_explained(pool, settings, no_room_for_float32):
    values = {"reference": {"architecture": DEEP | {"hidden_act": "gelu"}}, "inputs": SHORT, "variants": {"x": INT8}}
    running = Run(pool, replace(settings, dtypes=("float32",)))
    (cell,) = running.run_cases([make_case("x", values)]).cells
    assert (cell.verdict, probes(cell)["batched"], probes(cell)["weights"]) == ("drift", "drift", "pass")
    assert "hidden_act" in pool.wait(explain(cell, running.case_runs[0])).causes[0].text


def test_plan_takes_a_config_and_no_weights(call, folders, tmp_path):
    source, folder = folders(DEEP, "int8")
    (tmp_path / "config.json").write_text((source / "config.json").read_text())
    done = call("plan", tmp_path, folder)
    assert done.returncode == 0
    assert re.search(r"Memory: \d+ MiB.*\nDisk: \d+ MiB.\nTime: about \d+ s", done.stdout), done.stdout


@pytest.mark.needs("llama.cpp")
def test_a_large_golden_gets_its_beams_and_checksums_when_an_engine_needs_them(run, large):
    model = {"architecture": DEEP, "seed": 32}
    (first,) = run(model, {"x": GGUF}, inputs=SHORT, dtypes=("float32",)).cells
    (second,) = run(model, {"x": INT8}, inputs=SHORT, dtypes=("float32",)).cells
    assert [(x.verdict, probes(x)["beam"], probes(x)["weights"]) for x in (first, second)] == [
        ("pass", "skip", "pass"),
        ("pass", "pass", "pass"),
    ]


@pytest.mark.parametrize("backend", ["tests.planted.engines:LongPrefillIsOff", "ctranslate2"])
def test_a_large_models_long_input_is_still_decoded_at_its_end(run, large, folders, backend):
    (cell,) = run(LLAMA, {"x": {"backend": backend, "path": str(folders(LLAMA)[1])}}, inputs=SHORT).cells
    assert [name for name, verdict in probes(cell).items() if verdict != "pass"] == ["long-prefill"] * (":" in backend)


def test_a_large_encoder_decoder_keeps_its_source_apart_from_its_output(run, large):
    assert verdicts(run(T5, {"x": {"backend": "transformers"}}, inputs=SHORT)) == {"x-float32-1": "pass"}
