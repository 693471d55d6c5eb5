"""Every output of an export, the files beside it, and what the CPU's provider hides. Each fault has a sound twin."""

import json
import shutil

import numpy as np
import pytest

from harness.engines.onnxruntime.layout import layout_of
from tests.helpers import artifact_of, probes, unexamined
from tests.models import BERT, GPT2, LLAMA, T5
from tests.planted.artifacts import add_output, edited_export
from tests.planted.checkpoints import as_embedder, edit_json, edited_checkpoint

pytestmark = pytest.mark.slow

INPUTS = {"prompts": ["▁5 ▁6 ▁7 ▁8", "▁9 ▁10"], "max_new_tokens": 4, "long_cap": 128}
RERANKER = """
import sys, torch, transformers
torch.manual_seed(0)
model = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1], num_labels=1).eval()
model.save_pretrained(sys.argv[2])
"""


@pytest.fixture
def made(pool, settings):
    def make(model, **convert):
        reference = {"architecture": model} if isinstance(model, dict) else {"model": str(model)}
        return pool.wait(artifact_of(reference, {"backend": "onnxruntime", "convert": convert}, pool, settings))

    return make


@pytest.fixture
def checked(run):
    def check(model, *paths, dtypes=("float32",), **options):
        variants = {str(n): {"backend": "onnxruntime", "path": str(x), "dtypes": dtypes} for n, x in enumerate(paths)}
        return run(
            model if isinstance(model, dict) else {"model": str(model)}, variants, inputs=INPUTS, **options
        ).cells

    return check


def node(kind, inputs, output, **attributes):
    import onnx

    return onnx.helper.make_node(kind, inputs, [output], **attributes)


def first_token(output):
    return [node("Constant", [], "zero", value_int=0), node("Gather", ["last_hidden_state", "zero"], output, axis=1)]


def test_a_sentence_embedding_is_the_exports_own(made, checked, tmp_path):
    masked_sum = [
        node("Cast", ["attention_mask"], "weights", to=1),
        node("Einsum", ["last_hidden_state", "weights"], "pooled", equation="btw,bt->bw"),
    ]
    normalized = node("LpNormalization", ["pooled"], "sentence_embedding")
    source, export = made(BERT)
    poolings = {"mean": masked_sum, "first": first_token("pooled")}
    exports = [
        edited_export(
            export, tmp_path / name, lambda x, nodes=nodes: add_output(x, "sentence_embedding", [*nodes, normalized])
        )
        for name, nodes in poolings.items()
    ]
    other = edited_export(export, tmp_path / "other", lambda x: add_output(x, "embedding", first_token("embedding")))
    mean, first, unknown = checked(as_embedder(source, tmp_path / "embedder"), *exports, other)
    assert (mean.verdict, probes(mean)["head"], mean.not_examined) == ("pass", "pass", [])
    assert (first.verdict, probes(first)["batched"], first.reason.endswith("[head]")) == ("drift", "pass", True)
    assert mean.worst_cosine > 0.99999 > 0.99 > first.worst_cosine
    assert (unknown.verdict, list(unexamined(unknown))) == ("inconclusive", ["the output embedding"])


def test_a_reranker_that_gives_only_logits_is_judged_by_them(made, checked, tmp_path, script):
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from safetensors.numpy import load_file

    source, export = made(BERT)
    model = edited_checkpoint(source, tmp_path / "reranker")
    script(RERANKER, source, model)
    tensors = load_file(model / "model.safetensors")

    def with_head(activation):
        def change(graph):
            for name in ("bert.pooler.dense.weight", "bert.pooler.dense.bias", "classifier.weight", "classifier.bias"):
                graph.graph.initializer.append(onnx.numpy_helper.from_array(tensors[name], name))
            del graph.graph.output[:]
            graph.graph.node.extend(first_token("first"))
            graph.graph.node.extend(
                [
                    node("Gemm", ["first", "bert.pooler.dense.weight", "bert.pooler.dense.bias"], "dense", transB=1),
                    node(activation, ["dense"], "pooled"),
                    node("Gemm", ["pooled", "classifier.weight", "classifier.bias"], "logits", transB=1),
                ]
            )
            graph.graph.output.append(
                onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 1])
            )

        folder = edited_export(export, tmp_path / activation, change)
        shutil.copy(model / "config.json", folder)
        return folder / "model.onnx"

    quantize_dynamic(right := with_head("Tanh"), rounded := tmp_path / "int8.onnx")
    sound, wrong = checked(model, right, with_head("Identity"))
    assert (sound.verdict, sound.effect.what) == ("pass", "rankings"), sound.not_examined
    assert (wrong.verdict, probes(wrong)["weights"], probes(wrong)["head"]) == ("drift", "pass", "drift")
    assert [cell.verdict for cell in checked(model, rounded, dtypes=("float32", "int8"))] == ["pass"] * 2


def test_an_export_stops_at_every_end_token(made, checked, tmp_path):
    model = edited_checkpoint(made(GPT2)[0], tmp_path / "model")
    first = json.loads((model / "config.json").read_text())["eos_token_id"]
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [first, 77]}))
    _, export = made(model)
    lacking = shutil.copytree(export, tmp_path / "lacking")
    edit_json(lacking / "generation_config.json", lambda values: values.update(eos_token_id=first))
    sound, wrong = checked(model, export, lacking)
    assert (sound.verdict, sound.not_examined, wrong.verdict) == ("pass", [], "mismatch")
    assert "generation_config.json: eos_token_id stops at" in wrong.reason


def test_the_file_that_is_named_is_among_those_that_run(tmp_path):
    roles = ("encoder_model", "decoder_model", "decoder_with_past_model", "decoder_model_merged")
    for present in (roles, roles[:3], (roles[0], *roles[2:]), roles[2:]):
        (folder := tmp_path / "+".join(present)).mkdir()
        files = [folder / f"{role}.onnx" for role in present]
        for file in files:
            file.touch()
        assert [file for file in files if file not in layout_of(file).graphs] == []


def test_a_named_decoder_runs_beside_a_merged_one(made, checked, tmp_path):
    import onnx

    folder = shutil.copytree(made(T5)[1], tmp_path / "export")
    (folder / "decoder_model.onnx").rename(folder / "decoder_model_merged.onnx")
    (sound,) = checked(T5, file := folder / "decoder_with_past_model.onnx")
    model = onnx.load(file)
    next(each for each in model.graph.node if each.op_type == "Softmax").op_type = "Hardmax"
    onnx.save(model, file)
    (wrong,) = checked(T5, file)
    assert (sound.verdict, wrong.verdict, probes(wrong)["prefill"]) == ("pass", "drift", "drift")


def test_a_norm_that_overflows_float16_fails_although_the_cpu_hides_it(made, checked, tmp_path):
    def outlier(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"][3] *= np.float32(1000)

    source, export = made(LLAMA, quantization="float16", cache=False)
    loud = edited_checkpoint(source, tmp_path / "loud", weights=outlier)
    (sound,) = checked(LLAMA, export, dtypes=["float16"])
    (wrong,) = checked(loud, made(loud, quantization="float16", cache=False)[1], dtypes=["float16"])
    assert (sound.verdict, probes(sound)["overflow"], sound.not_examined) == ("pass", "pass", [])
    assert (wrong.verdict, probes(wrong)["batched"]) == ("drift", "pass")
    assert wrong.reason.startswith("model.layers.1.input_layernorm overflows float16")
