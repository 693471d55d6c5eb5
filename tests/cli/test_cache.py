"""`harness cache` shows and prunes all that the harness has put there, and nothing else."""

import pytest

from harness.sources.reference import FirstLayers, Reference
from harness.support import cache
from tests.helpers import make_case
from tests.models import LLAMA

FORMER = "checksums compared conversions cut declared heads passages rounded seeded shapes tokens weights"


@pytest.fixture
def own_cache(tmp_path, monkeypatch, pool):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def test_all_that_a_run_leaves_is_shown_and_pruned(own_cache, run, call, pool, settings):
    inputs = {"prompts": "a b", "max_new_tokens": 2, "long_cap": 128}
    variants = {"x": {"backend": "ctranslate2", "convert": {"quantization": "int8"}}}
    case = make_case("x", {"reference": {"architecture": LLAMA}, "inputs": inputs, "variants": variants})
    assert run(case).exit_status == 0
    pool.wait(FirstLayers(Reference(case, pool, settings, miniature=False), 1).folder())
    steps = {path.name for path in cache.folder(cache.Kind.STEPS).iterdir()}
    shown = {line.split()[0] for line in call("cache").stdout.splitlines() if line.strip()}
    assert {"seed", "convert", "cut_reference"} < steps < shown

    call("cache", "--prune", "--older-than", 0)
    assert {name.partition("/")[0] for name in files_in(own_cache)} == {"goldens"}
    call("cache", "--prune", "--older-than", 0, "--goldens")
    assert files_in(own_cache) == set()


def test_what_an_earlier_release_left_is_pruned_and_other_peoples_files_are_not(own_cache, call):
    for name in (*FORMER.split(), "mine"):
        (own_cache / name / "entry").mkdir(parents=True)
        (own_cache / name / "entry/model.bin").write_bytes(b"x")
    assert call("cache").stdout.count("left by an earlier release") == len(FORMER.split())
    call("cache", "--prune")
    assert len(files_in(own_cache)) == len(FORMER.split()) + 1  # they are new
    call("cache", "--prune", "--older-than", 0)
    assert files_in(own_cache) == {"mine/entry/model.bin"}
