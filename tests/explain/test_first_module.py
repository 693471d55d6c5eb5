"""The first module that differs, on each engine."""

import os
import shutil
import subprocess

import numpy as np
import pytest

from harness.sources.environments import Libraries, base_environment
from tests.helpers import artifact_of, case_of
from tests.models import BART, BERT, GPT2, LLAMA, MIXTURE, T5
from tests.planted.artifacts import edited_export, edited_gguf
from tests.planted.checkpoints import edited_checkpoint

GGUF = {"backend": "llama.cpp", "convert": {"quantization": "F32"}}
NEEDS_LLAMA_CPP = pytest.mark.needs("llama.cpp")
SPOIL_AND_MERGE = """
import onnx
from optimum.onnx import merge_decoders
graphs = [onnx.load(name) for name in ("decoder_model.onnx", "decoder_with_past_model.onnx")]
for model in graphs:
    [node for node in model.graph.node if node.op_type == "Softmax"][-1].op_type = "Hardmax"
merge_decoders(*graphs, save_path="decoder_model_merged.onnx", strict=False)
"""


def located(explanation):
    (cause,) = [cause for cause in explanation.causes if cause.plot]
    return cause.text


@pytest.fixture
def converted(pool, settings, tmp_path):
    """The variant whose files are the engine's own conversion of the model, with these changes."""

    def convert(model, variant, **changes):
        source, path = pool.wait(artifact_of({"architecture": model}, variant, pool, settings))
        if changes:
            source = edited_checkpoint(source, tmp_path / "edited", **changes)
            path = pool.wait(artifact_of({"model": str(source)}, variant, pool, settings))[1]
        return path

    return convert


def halved(name):
    return {"weights": lambda tensors: tensors[name].__imul__(np.linspace(0.5, 1, tensors[name].shape[-1]))}


@pytest.mark.parametrize(
    ("model", "changes", "place"),
    [
        (LLAMA, {"config": {"rope_theta": 3e4}}, "the attention of layer 0"),
        (LLAMA, halved("model.layers.1.mlp.up_proj.weight"), "the feed-forward of layer 1"),
        (LLAMA, halved("model.embed_tokens.weight"), "the embedding"),
        (LLAMA, halved("model.norm.weight"), "the norm (model.norm)"),
        (LLAMA, halved("lm_head.weight"), "the head"),
        (T5, halved("encoder.block.1.layer.0.SelfAttention.v.weight"), "the attention of encoder layer 1"),
        (BART, halved("model.decoder.layers.1.encoder_attn.v_proj.weight"), "the cross-attention of decoder layer 1"),
        (BERT, halved("encoder.layer.1.intermediate.dense.weight"), "the feed-forward of layer 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("backend", ["ctranslate2", pytest.param("transformers", marks=pytest.mark.slow)])
def test_each_kind_of_module(explained, converted, backend, model, changes, place):
    path = converted(model, {"backend": backend}, **changes)
    assert place in located(explained(case_of(model, backend=backend, path=str(path)), ranks=1, is_thorough=False))


@NEEDS_LLAMA_CPP
@pytest.mark.parametrize(
    ("model", "kind", "metadata", "place"),
    [
        (LLAMA, "F32", {"llama.rope.freq_base": 1.01e4}, "the attention of layer 0"),
        (LLAMA, "Q4_0", {"llama.attention.layer_norm_rms_epsilon": 1e-5}, "the norm of layer 0"),
        (MIXTURE, "F32", {"qwen3moe.expert_used_count": 3}, "the feed-forward of layer 0"),
    ],
)
def test_in_a_gguf_file(explained, converted, tmp_path, model, kind, metadata, place):
    source = converted(model, GGUF | {"convert": {"quantization": kind}}) / "model.gguf"
    file = edited_gguf(source, tmp_path / "wrong.gguf", metadata=metadata)
    text = located(explained(case_of(model, backend="llama.cpp", path=str(file)), is_thorough=False))
    assert f"differs is {place}" in text and (model is MIXTURE or "no other" in text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "operator", "other", "place"),
    [
        (GPT2, "Tanh", "Sigmoid", "the feed-forward of layer 1"),
        (BERT, "Softmax", "Hardmax", "the attention of layer 1"),
    ],
)
def test_a_wrong_operator_in_an_onnx_graph(explained, converted, tmp_path, model, operator, other, place):
    def change(graph):
        [node for node in graph.graph.node if node.op_type == operator][-1].op_type = other

    export = edited_export(converted(model, {"backend": "onnxruntime"}), tmp_path / "wrong", change)
    text = located(explained(case_of(model, backend="onnxruntime", path=str(export)), is_thorough=False))
    assert f"differs is {place}" in text


@pytest.mark.slow
def test_inside_a_merged_decoder(explained, converted, tmp_path):
    export = shutil.copytree(converted(T5, {"backend": "onnxruntime"}), tmp_path / "merged")
    variant = case_of(T5, backend="onnxruntime").variants["x"]
    exporter = variant.engine.converter.environment(variant, base_environment(), Libraries().index)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(exporter.overlays)}
    subprocess.run([exporter.python, "-c", SPOIL_AND_MERGE], cwd=export, env=variables, check=True)
    explanation = explained(case_of(T5, backend="onnxruntime", path=str(export)), is_thorough=False)
    assert "the cross-attention of decoder layer 1" in located(explanation)


def test_in_bfloat16_against_that_noise(explained):
    variant = {"backend": "tests.planted.modules:HalvesOneAttention", "dtypes": "bfloat16"}
    assert "the attention of layer 1" in located(explained(case_of(LLAMA, **variant), is_thorough=False))


def test_check_names_it_and_the_report_plots_it(call, folders, converted, tmp_path):
    wrong = converted(LLAMA, {"backend": "ctranslate2"}, **halved("model.layers.1.self_attn.v_proj.weight"))
    (tmp_path / "prompts.txt").write_text("▁5 ▁6 ▁7\n")
    done = call("check", folders(LLAMA)[0], wrong, "--prompts", "prompts.txt")
    assert "Cause: The first module that differs is the attention of layer 1" in done.stdout, done.stdout
    assert 'data-kind="layers"' in (tmp_path / "reports/latest/report.html").read_text()
