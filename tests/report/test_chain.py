"""The chain marks the link that the verdict's heading names, and the lines below that heading agree with it."""

import pytest

from harness.report.chain import chain_of
from harness.report.terminal import show_report
from tests.models import LLAMA, T5
from tests.planted.artifacts import edited_gguf
from tests.planted.checkpoints import edit_json, plant_nan


def states(cell, report):
    return {link.name: link.state for link in chain_of(cell, report.cells)}


def test_a_wrong_end_token_breaks_the_settings_alone(run, copy_of, capsys):
    edit_json((folder := copy_of(LLAMA)) / "config.json", lambda config: config.update(eos_token="<s>"))
    report = run(LLAMA, {"x": {"backend": "ctranslate2", "path": str(folder), "dtypes": ["float32", "int8"]}})
    for cell in report.cells:
        broken = [name for name, state in states(cell, report).items() if state == "broken"]
        assert broken == cell.suspects == ["settings"]
    show_report(report)
    assert "This will not answer as the reference does: its settings differ" in capsys.readouterr().out


def test_nan_in_a_file_breaks_the_weights(run, copy_of):
    plant_nan(folder := copy_of(T5))
    report = run(T5, {"x": {"backend": "ctranslate2", "path": str(folder)}})
    chain = states(report.cells[0], report)
    assert (chain["weights"], chain["conversion"]) == ("broken", "behind a fault")


@pytest.mark.needs("llama-server")
def test_numbers_behind_a_wrong_setting_say_which_run_they_are_of(run, chat_model, ggufs, tmp_path, capsys):
    edited_gguf(ggufs["Q4_0"], file := tmp_path / "m.gguf", metadata={"llama.rope.freq_base": 10.0})
    variant = {"backend": "llama.cpp", "path": str(file), "dtypes": ["float32", "int8"]}
    report = run({"model": str(chat_model)}, {"x": variant})
    chain = states(report.cells[0], report)
    assert (chain["settings"], chain["graph"]) == ("broken", "behind a fault")
    show_report(report)
    shown = capsys.readouterr().out
    assert "(Q4_0) · settings" in shown and "Also, run as Q4_0 in float32: " in shown, shown
