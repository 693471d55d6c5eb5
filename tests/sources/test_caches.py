import os
import shutil
import signal
import subprocess
import sys

import pytest

from harness.install.environment import environment_of
from harness.support import cache
from tests.helpers import artifact_of, eventually, write_case
from tests.models import LLAMA
from tests.planted.checkpoints import edited_checkpoint

CT2 = {"backend": "ctranslate2"}


@pytest.mark.slow
def test_two_runs_at_once_share_the_cache_with_one_that_was_killed_while_converting(tmp_path):
    write_case(tmp_path, "x", reference={"architecture": LLAMA}, inputs={"max_new_tokens": 2}, variants={"x": CT2})

    def start(name):
        line = [sys.executable, "-m", "harness", "run", "--report-dir", name]
        return subprocess.Popen(
            line, cwd=tmp_path, env=os.environ | {"HARNESS_CACHE": "cache"}, stdout=subprocess.DEVNULL
        )

    def converting():
        return any(
            b"backends.converting" in path.read_bytes() for path in tmp_path.glob("cache/work/*/*/0/assignment.pickle")
        )

    with start("killed") as killed:
        assert eventually(converting, 180)
        killed.send_signal(signal.SIGKILL)
    with start("a") as first, start("b") as second:
        assert (first.wait(300), second.wait(300)) == (0, 0)
    assert [len(list(tmp_path.glob(pattern))) for pattern in ("cache/steps/convert/*", "goldens/x.*")] == [1, 1]


def test_a_conversion_is_reused_only_for_the_same_weights_and_options(pool, settings, folders, tmp_path):
    def conversion(model, **options):
        return pool.wait(artifact_of({"model": str(model)}, CT2 | {"convert": options}, pool, settings))[1]

    def nudge(tensors):
        tensors["lm_head.weight"][0, 0] += 1

    model = shutil.copytree(folders(LLAMA)[0], tmp_path / "model")
    first = conversion(model)
    assert first.is_relative_to(cache.root())
    assert conversion(shutil.copytree(model, tmp_path / "moved")) == first
    assert conversion(model, quantization="int8") != first
    shutil.copytree(edited_checkpoint(model, tmp_path / "tuned", weights=nudge), model, dirs_exist_ok=True)
    assert conversion(model) != first


def test_no_result_is_taken_from_another_version_of_the_harness(run, monkeypatch):
    kinds = {"seed", "describe", "convert", "match_checksums"}
    variants = {"x": CT2 | {"convert": {"quantization": "int8"}}}
    run(LLAMA, variants)
    asked, has = [], cache.has
    monkeypatch.setattr(cache, "has", lambda path: asked.append((path.parent.name, path.exists())) or has(path))
    run(LLAMA, variants)
    assert {found for kind, found in asked if kind in kinds} == {True}
    asked.clear()
    monkeypatch.setattr(cache, "own_version", lambda: "the next")
    run(LLAMA, variants)
    assert {kind for kind, found in asked if not found} >= kinds


def test_a_library_that_was_built_again_under_its_version_is_another_environment(tmp_path, monkeypatch):
    (package := tmp_path / "engine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: engine\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    environments = []
    for content in ("engine.so,sha256=a,1", "engine.so,sha256=a,1", "engine.so,sha256=b,1"):
        (package / "RECORD").write_text(content)
        environments.append(environment_of(None, ["engine"], []))
    first, same, rebuilt = environments
    assert (first.versions, first.identity) == (same.versions, same.identity)
    assert (first.versions == rebuilt.versions, first.identity == rebuilt.identity) == (True, False)
