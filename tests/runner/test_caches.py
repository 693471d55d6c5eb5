import os
import shutil
import signal
import subprocess
import sys

from harness.runner.environments import base_environment
from harness.runner.reference import Reference
from harness.support import cache
from tests.helpers import eventually, make_case, write_case
from tests.models import LLAMA
from tests.planted.checkpoints import edited_checkpoint

CT2 = {"backend": "ctranslate2"}


def test_two_runs_at_once_share_the_cache_with_one_that_was_killed_while_converting(tmp_path):
    write_case(tmp_path, "x", reference={"architecture": LLAMA}, inputs={"max_new_tokens": 2}, variants={"x": CT2})

    def start(name):
        line = [sys.executable, "-m", "harness", "run", "--report-dir", name]
        return subprocess.Popen(
            line, cwd=tmp_path, env=os.environ | {"HARNESS_CACHE": "cache"}, stdout=subprocess.DEVNULL
        )

    def converting():
        return any(b"Convert" in path.read_bytes() for path in tmp_path.glob("cache/work/*/*/0/assignment.pickle"))

    with start("killed") as killed:
        assert eventually(converting, 180)
        killed.send_signal(signal.SIGKILL)
    with start("a") as first, start("b") as second:
        assert (first.wait(300), second.wait(300)) == (0, 0)
    assert [len(list(tmp_path.glob(pattern))) for pattern in ("cache/conversions/*", "goldens/x.*")] == [1, 1]


def test_a_conversion_is_reused_only_for_the_same_weights_and_options(pool, settings, folders, tmp_path):
    def conversion(model, **options):
        case = make_case("x", {"reference": {"model": str(model)}, "variants": {"x": CT2 | {"convert": options}}})
        reference = Reference(case, pool, settings, miniature=False)
        return pool.wait(reference.conversion(case.variants["x"], base_environment())).path

    def nudge(tensors):
        tensors["lm_head.weight"][0, 0] += 1

    model = shutil.copytree(folders(LLAMA)[0], tmp_path / "model")
    first = conversion(model)
    assert first.parent.parent == cache.root()
    assert conversion(shutil.copytree(model, tmp_path / "moved")) == first
    assert conversion(model, quantization="int8") != first
    shutil.copytree(edited_checkpoint(model, tmp_path / "tuned", weights=nudge), model, dirs_exist_ok=True)
    assert conversion(model) != first
