"""The quick part of the power benchmark."""

import shutil

import pytest

from tests.helpers import probes, verdicts
from tests.models import GPT2, LLAMA, T5
from tests.planted.catalogue import FAULTS, planted_case
from tests.planted.checkpoints import tensor_in

CT2 = {"backend": "ctranslate2"}


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault.quick], ids=lambda fault: fault.name)
def test_a_planted_fault_gets_its_verdict(fault, run, pool, settings, tmp_path):
    report = run(pool.wait(planted_case(fault, tmp_path, pool, settings)), ranks=2)
    *sound, faulty = report.cells
    assert faulty.verdict == fault.verdict, faulty.reason
    assert report.exit_status == 1
    if fault.probe:
        assert probes(faulty)[fault.probe] not in ("pass", "skip")
    if fault.kind == "sharding":
        assert ([cell.verdict for cell in sound], faulty.link) == (["pass"], "sharding")


@pytest.mark.parametrize("model", [LLAMA, T5, GPT2], ids=lambda model: model["model_type"])
def test_sound_cells_pass(model, run):
    report = run(
        model,
        {
            "ct2": CT2 | {"dtypes": ["float32", "int8"]},
            "half": CT2 | {"convert": {"quantization": "float16"}, "dtypes": ["float32", "int8"]},
            "quantized": CT2 | {"convert": {"quantization": "int8"}, "dtypes": ["float32", "int8"]},
            "wrapped": {"backend": "tests.planted.engines:Engine", "dtypes": ["float32", "bfloat16", "float16"]},
        },
    )
    assert set(verdicts(report).values()) == {"pass"}
    assert [cell.stored for cell in report.cells[:6:2]] == [["float32"], ["float16"], ["float32", "int8"]]
    hiding = [any("can hide a fault" in note for note in cell.notes) for cell in report.cells[:4]]
    assert hiding == [False, True, False, True]


@pytest.mark.slow
def test_a_long_output_that_repeats_itself_raises_no_alarm_when_it_runs_alone(run):
    variants = {"x": CT2 | {"convert": {"quantization": "int8"}, "dtypes": ["float32", "int8"]}}
    tied = T5 | {"tie_word_embeddings": True, "feed_forward_proj": "relu"}
    report = run(tied, variants, inputs={"max_new_tokens": 200})
    assert set(verdicts(report).values()) == {"pass"}, report.cells[0].reason


def test_int8_passes_on_a_cpu_whose_products_saturate(run):
    env = {"ONEDNN_MAX_CPU_ISA": "AVX2", "CT2_USE_MKL": "0"}
    (cell,) = run(LLAMA, {"old": CT2 | {"dtypes": "int8", "env": env}}).cells
    assert cell.verdict == "pass"
    # The limit must follow the saturation closely, not merely cover it.
    assert 0.7 < cell.probes[1].ratios["rms"] < 1.4


def test_a_float16_folder_shows_a_fault_smaller_than_its_own_rounding(run, folders, tmp_path):
    folder = shutil.copytree(folders(LLAMA, "float16")[1], tmp_path / "half")
    tensor_in(folder, "decoder/layer_1/ffn/linear_1/weight")[0, 0] += 0.002
    (cell,) = run(LLAMA, {"x": CT2 | {"path": str(folder)}}).cells
    assert cell.verdict == "drift"
    assert cell.probes[1].ratios["rms"] < 1.5 < 8 < cell.probes[1].ratios["rounded"]


def test_one_probes_exception_does_not_stop_the_others(run):
    (cell,) = run(LLAMA, {"x": {"backend": "tests.planted.engines:RaisesInOneProbe"}}).cells
    assert (cell.verdict, cell.reason) == ("crash", "RuntimeError: no beams today [beam]")
    assert [name for name, verdict in probes(cell).items() if verdict != "pass"] == ["beam"]


def test_a_silent_fallback_is_a_skip(run):
    report = run(LLAMA, {"x": {"backend": "tests.planted.engines:FallsBackSilently", "dtypes": "bfloat16"}})
    assert report.cells[0].reason == "asked for bfloat16, the backend computes in float32"
    assert (report.cells[0].verdict, report.exit_status) == ("skip", 3)


def test_only_the_declared_verdict_is_excused(run, folders):
    def declaring(verdict, backend="tests.planted.engines:StopsOneShort", **where):
        served = {"backend": backend, "path": str(folders(LLAMA)[1]), "load": {"engine": "ctranslate2"}}
        return served | {"xfail": {"verdict": verdict, "reason": "Known.", **where}}

    variants = {
        "right": declaring("mismatch", versions={"ctranslate2": ">=4"}),
        "other": declaring("drift"),
        "elsewhere": declaring("mismatch", versions={"ctranslate2": "<4"}),
        "fixed": declaring("mismatch", "tests.planted.engines:Engine"),
    }
    cells = run(LLAMA, variants).cells
    assert [(cell.verdict, cell.failed) for cell in cells] == [
        ("xfail", False),
        ("mismatch", True),
        ("mismatch", True),
        ("pass", True),
    ]
