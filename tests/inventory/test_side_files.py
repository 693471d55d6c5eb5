import json

import pytest

from harness.golden.declared import Declared
from harness.inventory.model_config import config_items
from harness.inventory.side_files import side_files

QWEN = {"model_type": "qwen2", "sliding_window": 32768, "use_sliding_window": False, "eos_token_id": 2}
BART = {"decoder_start_token_id": 2, "forced_bos_token_id": 0, "eos_token_id": 2}
MEAN = {"pooling_mode_mean_tokens": True}


@pytest.mark.parametrize(
    ("reference", "files", "wrong"),
    [
        (QWEN, {"config.json": QWEN | {"sliding_window": None}}, ""),
        (QWEN, {"config.json": QWEN | {"use_sliding_window": True}}, "use_sliding_window"),
        (QWEN, {"generation_config.json": {"eos_token_id": [2, 9]}}, ""),
        (QWEN, {"generation_config.json": {"eos_token_id": [2, 262]}}, "eos_token_id"),
        (BART, {"generation_config.json": BART}, ""),
        (BART, {"config.json": BART | {"forced_bos_token_id": 5}}, "forced_bos_token_id"),
        (BART, {"config.json": BART | {"eos_token_id": 5}, "onnx/config.json": BART}, "eos_token_id"),
        (BART, {"1_Pooling/config.json": MEAN | {"include_prompt": True}}, ""),
        (BART, {"1_Pooling/config.json": {"pooling_mode_cls_token": True}}, "1_Pooling/config.json"),
    ],
)
def test_a_resaved_file_is_sound_and_a_changed_one_is_not(tmp_path, reference, files, wrong):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    declared = Declared(config={"model_type": "x"}, written=reference, poolings=["mean"], tokenizer_ends=[9])
    paths = [tmp_path / name for name in files]
    items = side_files([path.parent if "Pooling" in path.parent.name else path for path in paths], declared, None)
    items = [*items, *(config_items(files["config.json"], reference) if "config.json" in files else ())]
    assert [item.subject.rpartition(": ")[2] for item in items if item.verdict.is_fault] == ([wrong] if wrong else [])
