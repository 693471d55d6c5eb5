"""Exports as other tools than Optimum leave them: onnxruntime-genai, the graph optimizer, and the hub's cache."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ASSETS
from tests.helpers import artifact_of, probes, unexamined
from tests.models import BERT, LLAMA
from tests.planted.artifacts import edited_export
from tests.planted.checkpoints import edit_json, edited_checkpoint

QWEN2 = {key: value for key, value in LLAMA.items() if key != "attention_bias"} | {"model_type": "qwen2"}
QWEN2 |= {"max_position_embeddings": 2048}
FUSE = """
import sys
from onnxruntime.transformers.optimizer import optimize_model
model = optimize_model(sys.argv[1], "bert", num_heads=4, hidden_size=64, opt_level=0)
assert model.get_fused_operator_statistics()["Attention"] == 2
model.convert_float_to_float16(keep_io_types=True)
model.save_model_to_file(sys.argv[1])
"""


def served(dtypes, **paths):
    return {name: {"backend": "onnxruntime", "dtypes": dtypes, "path": str(path)} for name, path in paths.items()}


def built_by_genai(source, destination, precision):
    line = ["-m", "onnxruntime_genai.models.builder", "-i", source, "-o", destination, "-p", precision, "-e", "cpu"]
    env = os.environ | {"PYTHONPATH": str(ASSETS / "genai")}
    subprocess.run([sys.executable, *line], cwd=destination.parent, env=env, check=True, capture_output=True)
    return destination


def scale_the_keys(width):
    def change(model):
        import onnx

        fused = next(x for x in model.graph.initializer if "qkv" in x.name and len(x.dims) == 2)
        values = onnx.numpy_helper.to_array(fused).copy()
        values[:, 64 : 64 + width] *= 1.05
        fused.CopyFrom(onnx.numpy_helper.from_array(values, fused.name))

    return change


@pytest.mark.slow
def test_an_export_of_onnxruntime_genai_is_examined_whole(run, folders, tmp_path):
    sound = built_by_genai(folders(QWEN2)[0], tmp_path / "sound", "fp32")
    keys, stop = edited_export(sound, tmp_path / "keys", scale_the_keys(32)), shutil.copytree(sound, tmp_path / "stop")
    edit_json(stop / "genai_config.json", lambda config: config["model"].update(eos_token_id=77))
    cells = run(QWEN2, served(["float32"], sound=sound, keys=keys, stop=stop)).cells
    assert [cell.verdict for cell in cells] == ["pass", "drift", "mismatch"], cells[0].reason
    assert (unexamined(cells[0]), probes(cells[0])["prefill"]) == ({}, "pass")
    assert "model.layers.0.self_attn.k_proj.weight is scaled by 1.05" in cells[1].reason


@pytest.mark.slow
def test_fused_attention_in_float16_is_paired_by_its_parts(run, folders, pool, settings, tmp_path):
    # Optimum's graph is fused only where it was traced with eager attention.
    eager = edited_checkpoint(folders(BERT)[0], tmp_path / "eager", config={"attn_implementation": "eager"})
    _, exported = pool.wait(artifact_of({"model": str(eager)}, {"backend": "onnxruntime"}, pool, settings))
    sound = shutil.copytree(exported, tmp_path / "sound")
    subprocess.run([sys.executable, "-c", FUSE, sound / "model.onnx"], check=True)
    keys = edited_export(sound, tmp_path / "keys", scale_the_keys(64))
    passed, failed = run(BERT, served(["float16"], sound=sound, keys=keys)).cells
    assert (passed.verdict, [x for x in unexamined(passed) if "tensor" in x or "reference's" in x]) == ("pass", [])
    assert "attention.self.key.weight is scaled by 1.05" in failed.reason


def test_external_data_is_read_from_behind_the_hubs_links(run, pool, settings, tmp_path):
    import onnx

    variant = {"backend": "onnxruntime", "convert": {"quantization": "int8"}}
    _, exported = pool.wait(artifact_of({"architecture": BERT}, variant, pool, settings))
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/abc/onnx"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    onnx.save(onnx.load(exported / "model.onnx"), blobs / "model.onnx", save_as_external_data=True, location="data")
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../../blobs/{file.rename(blobs / str(number)).name}")
    cells = run(BERT, served(["float32", "int8"], x=snapshot / "model.onnx")).cells
    assert [(cell.verdict, cell.reason) for cell in cells if cell.verdict != "pass"] == []
