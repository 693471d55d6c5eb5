"""One item of a sound artifact is changed at random. That is never a plain pass.

HARNESS_TEST_CHANGES=60 tries that many on each engine, in place of one of each kind.
"""

import os
import shutil
from random import Random

import pytest

from harness.support.errors import HarnessError
from tests.helpers import artifact_of, unexamined
from tests.models import GPT2, LLAMA, T5
from tests.planted.checkpoints import edited_checkpoint, with_a_real_tokenizer
from tests.planted.one_item import CHANGES

pytestmark = pytest.mark.slow

INPUTS = {"prompts": ["▁5 ▁6 ▁7", "▁8"], "max_new_tokens": 4, "long_cap": 160}
CHAT = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 49152, "tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("engine", "architecture", "convert"),
    [
        ("ctranslate2", LLAMA, {"quantization": "int8"}),
        ("ctranslate2", T5, {}),
        ("transformers", LLAMA, None),
        pytest.param("llama.cpp", CHAT, {"quantization": "Q4_K_M"}, marks=pytest.mark.needs("llama.cpp")),
        pytest.param("onnxruntime", GPT2, {}),
    ],
    ids=["ctranslate2-int8", "ctranslate2-t5", "transformers", "llama.cpp", "onnxruntime"],
)
def test_it_fails_or_is_harmless_or_is_not_examined(run, pool, settings, tmp_path, engine, architecture, convert):
    seeded, _ = pool.wait(artifact_of({"architecture": architecture}, {"backend": "transformers"}, pool, settings))
    model = (with_a_real_tokenizer if engine == "llama.cpp" else edited_checkpoint)(seeded, tmp_path / "model")
    reference, variant = {"model": str(model)}, {"backend": engine}
    _, sound = pool.wait(artifact_of(reference, variant | ({"convert": convert} if convert else {}), pool, settings))

    def cell_of(path):
        return run(reference, {"x": variant | {"path": str(path)}}, inputs=INPUTS).cells[0]

    plain = cell_of(sound)
    assert (plain.verdict, plain.not_examined) == ("pass", [])
    changes, plain_passes = CHANGES[engine], []
    for seed in range(int(os.environ.get("HARNESS_TEST_CHANGES", len(changes)))):
        folder = shutil.copytree(sound, tmp_path / str(seed))
        item = changes[seed % len(changes)](folder, Random(seed))
        try:
            cell = cell_of(folder)
        except HarnessError:
            continue  # refused as damaged
        finally:
            shutil.rmtree(folder)
        listed = [*(x.item for x in cell.not_examined), *(x for names in cell.harmless.values() for x in names)]
        whole_file = item.partition(":")[0] in unexamined(cell)
        if cell.verdict == "pass" and not whole_file and not any(item in each for each in listed):
            plain_passes.append((seed, item))
    assert plain_passes == []
