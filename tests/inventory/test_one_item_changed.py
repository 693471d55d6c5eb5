"""One item of a sound target is changed, added or removed at random. If the real library's output moves, no exit is 0.

HARNESS_TEST_CHANGES=34 tries that many seeds on each of the six targets, in place of one for each kind of change.
"""

import os
import shutil
from random import Random

import pytest

from harness.support.errors import HarnessError
from tests.helpers import artifact_of
from tests.libraries import behaviour, moved, of_llama_server, of_server
from tests.models import T5
from tests.planted.checkpoints import edited_checkpoint
from tests.planted.one_item import CHANGES, server_flag
from tests.servers import running

pytestmark = pytest.mark.slow

INPUTS = {"prompts": ["The bridge crosses the river, and", "One two"], "max_new_tokens": 8}


def seeds(default):
    return range(int(os.environ.get("HARNESS_TEST_CHANGES", default)))


def status_of(run, reference, variant):
    try:
        return run(reference, {"x": variant}, inputs=INPUTS).exit_status
    except HarnessError:
        return 2


def assert_no_false_pass(target, rows):
    """Takes each seed's change, what it moved, and the exit status."""
    for seed, row in enumerate(rows):
        print("seed", target, seed, *row, sep=" | ")
    assert [row for row in rows if row[1] and row[2] == 0] == []
    assert any(row[1] for row in rows), "no change moved the library's output, so nothing was tested"


@pytest.mark.parametrize(
    ("engine", "architecture", "convert"),
    [
        ("ctranslate2", None, {"quantization": "int8"}),
        ("ctranslate2", T5, {}),
        ("transformers", None, None),
        pytest.param("llama.cpp", None, {"quantization": "Q8_0"}, marks=pytest.mark.needs("llama.cpp", "llama-server")),
        ("onnxruntime", None, {}),
    ],
    ids=["ctranslate2-int8", "ctranslate2-t5", "transformers", "llama.cpp", "onnxruntime"],
)
def test_files(run, pool, settings, script, chat_model, folders, tmp_path, engine, architecture, convert):
    model = edited_checkpoint(folders(architecture)[0], tmp_path / "model") if architecture else chat_model
    reference, variant = {"model": str(model)}, {"backend": engine}
    _, sound = pool.wait(artifact_of(reference, variant | ({"convert": convert} if convert else {}), pool, settings))
    before, changes, rows = behaviour(script, engine, sound, tmp_path), CHANGES[engine], []
    assert (status_of(run, reference, variant | {"path": str(sound)}), before.get("refused")) == (0, None)

    for seed in seeds(len(changes)):
        folder = shutil.copytree(sound, tmp_path / str(seed))
        item = changes[seed % len(changes)](folder, Random(seed))
        after = behaviour(script, engine, folder, tmp_path)
        rows.append((item, moved(before, after)[:1], status_of(run, reference, variant | {"path": str(folder)})))
        shutil.rmtree(folder)
    assert_no_false_pass(engine, rows)


def test_a_servers_flags(run, chat_model, ggufs, tmp_path):
    reference, before, rows = {"model": str(chat_model)}, of_llama_server(ggufs["F32"]), []
    with running.llama_server(ggufs["F32"]) as url:
        sound = run(reference, {"x": {"url": url}}, inputs=INPUTS)
    assert (sound.exit_status, before.get("refused")) == (0, None)

    for seed in seeds(4):
        with running.llama_server(ggufs["F32"], *(flags := server_flag(seed, chat_model, tmp_path))) as url:
            # Its kernels round differently under many flags. The result states the size below which that hides.
            changed = moved(before, of_server(url), by=4 * sound.cells[0].hides_below)
            rows.append((" ".join(map(str, flags)), changed[:1], status_of(run, reference, {"url": url})))
    assert_no_false_pass("llama-server", rows)
