import json
import os
from dataclasses import replace

import numpy as np
import pytest

from harness import registry
from harness.case.case import find_case
from harness.case.options import Settings
from harness.install.index import Index
from harness.install.layers import Pin
from harness.matrix.jobs import MatrixJob, load_jobs
from harness.matrix.matrix import run_matrix
from harness.matrix.versions import environment_with, parse_vary
from harness.reference.step_values import Seeding
from harness.reference.steps import seed
from harness.runner.run import Run
from harness.sources.environments import base_environment
from harness.sources.reference import Reference
from harness.support import cache
from harness.support.errors import HarnessError
from tests.conftest import ASSETS, ROOT
from tests.helpers import case_of
from tests.models import LLAMA, T5

WHEELS = ASSETS / "wheels"
SCALED_ROPE = ROOT / "history/cases/scaled-rope.toml"


@pytest.fixture
def matrix(pool, settings):
    def run(case, *vary):
        job = MatrixJob("", [case], parse_vary(vary), settings)
        return run_matrix([job], Run(pool, settings), Index(WHEELS), against=None, chosen=True)

    return run


@pytest.mark.slow
def test_a_historical_fault_in_the_matrix_and_by_bisection(call, tmp_path):
    common = ("--vary", "transformers=4.57.6", "--wheels", WHEELS, "--frozen")
    line = ("matrix", SCALED_ROPE, "--vary", "ctranslate2=4.6.3,4.7.0,4.7.99", *common)
    first = call(*line)
    rows = [" ".join(row.split()) for row in first.stdout.splitlines()]
    results = ("4.6.3 4.57.6 pass", "4.7.0 4.57.6 xfail", "4.7.99 4.57.6 cannot install")
    assert {"scaled-rope, on cpu", *(f"ct2 float32 {result}" for result in results)} < {*rows}
    assert (first.returncode, "converting" in first.stderr) == (0, True)
    cells = json.loads((tmp_path / "reports/latest/report.json").read_text())["cells"]
    assert [cell["versions"].get("ctranslate2") for cell in cells] == ["4.6.3", "4.7.0", None]

    second = call(*line)
    assert "installing" not in second.stderr and "converting" not in second.stderr
    assert second.stdout.startswith("\nSince the last run\n  Nothing changed.")

    found = call("bisect", SCALED_ROPE, "--package", "ctranslate2", "--from", "4.6.3", "--to", "4.8.5", *common)
    assert found.stdout.splitlines() == [
        "ctranslate2 4.7.0 breaks it: pass at 4.6.3, then drift.",
        "The converter carries the change.",
    ]


@pytest.mark.slow
def test_an_old_translator_is_judged_by_its_scores_and_its_gpu_fault_is_noted(matrix):
    (wheel,) = WHEELS.glob("ctranslate2-4.2.1-*")
    report = matrix(case_of(T5), f"ctranslate2={wheel}", "transformers=4.57.6")
    (cell,) = report.cells
    assert (cell.verdict, cell.probes[1].reason, cell.asked["ctranslate2"]) == (
        "pass",
        "forced token's score only",
        "4.2.1 (wheel)",
    )
    assert any("4.2.1 has a known GPU fault" in note and "<pad>" in note for note in report.notes)


@pytest.mark.slow
def test_a_pair_that_cannot_convert_is_no_verdict_and_the_rest_go_on(matrix):
    report = matrix(case_of(LLAMA), f"ctranslate2.converter=4.6.3,{base_environment().versions['ctranslate2']}")
    assert [(cell.verdict, cell.untestable) for cell in report.cells] == [("skip", "convert"), ("pass", "")]


@pytest.mark.parametrize("since", ["nothing has changed", "the harness has changed", "a user's backend may have"])
@pytest.mark.slow
def test_an_interrupted_matrix_goes_on_where_it_stopped(matrix, settings, monkeypatch, since):
    served = {"backend": "tests.planted.engines:Engine", "dtypes": ["float32", "bfloat16"]} if "user" in since else {}
    case, vary = case_of(LLAMA, **{"dtypes": ["float32", "int8"]} | served), f"numpy={np.__version__}"
    real = Run.save

    def interrupt(run):
        real(run)
        if any(cell.ran for cell in run.report.cells):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Run, "save", interrupt)
        cut = matrix(case, vary)
    (done,) = [cell for cell in cut.cells if cell.ran]
    assert (cut.finished, cut.exit_status) == (False, 3)
    if "harness" in since:
        monkeypatch.setattr(cache, "own_version", lambda: "the next")
    whole = matrix(case, vary)
    kept = sum(cell.seconds == done.seconds for cell in whole.cells)
    assert (whole.exit_status, kept) == (0, "nothing" in since)
    assert done.seconds not in [cell.seconds for cell in matrix(case, vary).cells]


def test_another_version_than_was_asked_for_is_an_error(run):
    (layer,) = [
        x for x in environment_with([Pin("ctranslate2", "4.8.5")], Index(WHEELS)).overlays if "ctranslate2" in x
    ]
    with pytest.raises(HarnessError, match="was asked for, but the worker imported 4.8.5"):
        run(LLAMA, {"x": {"backend": "ctranslate2", "env": {"PYTHONPATH": layer}}})


@pytest.mark.parametrize("model", [LLAMA, T5], ids=["llama", "t5"])
@pytest.mark.slow
def test_transformers_4_seeds_the_same_weights_and_matches_the_golden(pool, folders, matrix, model):
    older = environment_with([Pin("transformers", "4.57.6")], Index(WHEELS))
    reference = Reference(case_of(model), pool, Settings(), miniature=False)

    async def seeded():
        task = reference.task(seed(Seeding(config=model, miniature=False, seed=0, recipe=1, start=None)), "seeding")
        async with pool.run(replace(task, environment=older)) as outcome:
            assert outcome.versions["transformers"] == "4.57.6"
            return (outcome.output() / "model/model.safetensors").read_bytes()

    assert pool.wait(seeded()) == (folders(model)[0] / "model.safetensors").read_bytes()
    (cell,) = matrix(case_of(model, backend="transformers"), "transformers=4.57.6").cells
    assert (cell.verdict, cell.versions["transformers"]) == ("pass", "4.57.6")
    assert cell.recorded_with["transformers"] == base_environment().versions["transformers"]


def test_releases_are_listed_from_the_index_that_uv_or_pip_is_set_to(tmp_path, monkeypatch):
    wheels = {
        "uv": ["1.0-py3-none-any.whl", "2.0rc1-py3-none-any.whl", "3.0.tar.gz"],
        "pip": ["1.5-py3-none-any.whl", "4.0-cp27-cp27m-win32.whl"],
    }
    for index, names in wheels.items():
        (tmp_path / index / "thing").mkdir(parents=True)
        (tmp_path / index / "thing/index.html").write_text("".join(f'<a href="thing-{x}">x</a>' for x in names))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "uv.toml").write_text(f'[[index]]\nurl = "{(tmp_path / "uv").as_uri()}"\ndefault = true\n')
    for name in ("HARNESS_WHEELS", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_INDEX_URL", "")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", (tmp_path / "pip").as_uri())
    assert Index().releases("thing") == ["1.5", "1.0"]


def test_releases_come_from_the_index_newest_first():
    assert list(Index(WHEELS).releases("ctranslate2")) == [
        "4.8.5",
        "4.7.0",
        "4.6.3",
        "4.3.1",
        "4.2.1",
        "4.1.0",
    ]


@pytest.mark.parametrize(
    "vary",
    [
        "--index-url=1",
        "x; touch y=1",
        "numpy=1;touch y",
        "numpy=--pre",
        "numpy=1\n--no-deps",
        "numpy=$(id)",
        "numpy=",
        "a=b.whl",
    ],
)
def test_only_names_and_versions_reach_the_installer(vary):
    with pytest.raises(HarnessError):
        parse_vary([vary])


def test_each_release_gets_its_own_cuda_libraries():
    def cuda_libraries(version):
        return registry.find("ctranslate2").installation.cuda_requirements(version)

    assert cuda_libraries("3.24.0") == ["nvidia-cublas-cu11", "nvidia-cudnn-cu11==8.*"]
    assert cuda_libraries("4.2.1") == ["nvidia-cublas-cu12", "nvidia-cudnn-cu12==8.*", "nvidia-nccl-cu12"]


def test_the_nightlys_file():
    jobs = {job.name: job for job in load_jobs(ROOT / "matrix.toml", [], Settings())}
    gpus = jobs["two-gpus"].settings
    assert (gpus.device, gpus.strict, gpus.ranks, "self-hosted" in jobs["two-gpus"].runner) == ("cuda", True, 2, True)
    assert len(load_jobs(ROOT / "history/matrix.toml", [], Settings())) == 7
    assert find_case(str(SCALED_ROPE)).variants["ct2"].xfail


def test_pruning_keeps_what_is_in_use_and_the_goldens(command, tmp_path):
    for name in ("conversions/old", "conversions/new", "goldens/old"):
        (path := tmp_path / "cache" / name).mkdir(parents=True)
        (path / "file").write_bytes(bytes(3 << 20))
        if "old" in name:
            os.utime(path, (0, 0))
    said = command("cache", "--prune", env={"HARNESS_CACHE": str(tmp_path / "cache")}).stdout
    assert sorted(str(x.relative_to(tmp_path / "cache")) for x in tmp_path.glob("cache/*/*")) == [
        "conversions/new",
        "goldens/old",
    ]
    assert "Freed 3 MiB." in said
