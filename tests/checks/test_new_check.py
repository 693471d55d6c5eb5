"""A check that the harness knows nothing of, on a file and on a server."""

import shutil

import pytest

from harness.case.case import load_case
from harness.checks import CHECKS
from harness.golden.golden import load_golden, save_golden
from harness.report.model import load_report
from tests.checks.counting import CONTINUATION, PROMPT, Counting
from tests.helpers import probes, write_case
from tests.models import LLAMA
from tests.servers import running
from tests.servers.proxy import proxy

INPUTS = {"prompts": ["▁5 ▁6 ▁7"], "max_new_tokens": 4, "long_cap": 128}


@pytest.fixture
def add_check(monkeypatch):
    return lambda: monkeypatch.setattr("harness.checks.CHECKS", [*CHECKS, Counting()])


def faults(cell):
    return [name for name, verdict in probes(cell).items() if verdict not in ("pass", "skip")]


@pytest.fixture
def case(folders, tmp_path):
    reference, converted = folders(LLAMA)
    shutil.copytree(reference, tmp_path / "model")
    sound = {"backend": "ctranslate2", "path": str(converted)}
    wrong = sound | {"backend": "tests.planted.engines:CannotCount", "load": {"engine": "ctranslate2"}}
    variants = {"sound": sound, "wrong": wrong}
    return write_case(tmp_path, "x", reference={"model": "../model"}, inputs=INPUTS, variants=variants)


def test_it_is_recorded_and_then_judges_a_file_from_the_golden_alone(run, case, add_check, settings, tmp_path):
    add_check()
    run(load_case(case))
    shutil.rmtree(tmp_path / "model")
    report = run(load_case(case), frozen=True)
    sound, wrong = load_report(settings.report_dir).cells
    assert (probes(sound)["counting"], sound.verdict, faults(wrong), report.exit_status) == (
        "pass",
        "pass",
        ["counting"],
        1,
    )
    assert wrong.reason.startswith("it counts on with") and wrong.link == "conversion"

    # A release without the check keeps the part whole.
    file = tmp_path / "goldens/x.safetensors"
    save_golden(load_golden(file), copy := tmp_path / "copy.safetensors")
    assert load_golden(copy).part(CONTINUATION).prompt == PROMPT


def test_a_golden_from_before_it_gets_its_part_and_stays_as_it_is(run, case, add_check, tmp_path):
    assert run(load_case(case)).exit_status == 0
    recorded = (tmp_path / "goldens/x.safetensors").read_bytes()
    add_check()
    assert list(map(faults, run(load_case(case), frozen=True).cells)) == [[], ["counting"]]
    assert (tmp_path / "goldens/x.safetensors").read_bytes() == recorded


def test_without_its_part_and_the_reference_it_cannot_tell_and_says_why(run, case, add_check, tmp_path, monkeypatch):
    run(load_case(case))
    shutil.rmtree(tmp_path / "model")
    monkeypatch.setattr("harness.support.cache.own_version", lambda: "one that has cached nothing")
    add_check()
    report = run(load_case(case), frozen=True)
    (gap,) = [x for x in report.cells[0].not_examined if x.name == "counting"]
    assert (report.exit_status, "the reference's weights" in gap.reason) == (3, True)


@pytest.mark.needs("llama-server")
def test_it_judges_a_server(run, chat_model, ggufs, add_check):
    def miscounts(exchange):
        if exchange.body and exchange.body.get("prompt") == PROMPT:
            exchange.body["prompt"] = PROMPT[::-1]
        return exchange.forward()

    add_check()
    with running.llama_server(ggufs["F32"]) as url, proxy(url, miscounts) as other:
        sound, wrong = run({"model": str(chat_model)}, {"sound": {"url": url}, "wrong": {"url": other}}).cells
    assert (probes(sound)["counting"], sound.verdict, faults(wrong)) == ("pass", "pass", ["counting"])
