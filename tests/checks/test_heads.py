"""Heads that score each token, image encoders, and rerankers and embedders in GGUF files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from harness.support.errors import HarnessError
from tests.helpers import artifact_of, made_once, probes
from tests.models import BERT, MINILM
from tests.planted.artifacts import edited_export, edited_gguf
from tests.planted.checkpoints import as_embedder, edited_checkpoint, with_a_real_tokenizer

pytestmark = pytest.mark.slow

INPUTS = {"prompts": ["▁5 ▁6 ▁7 ▁8", "▁9 ▁10"], "long_cap": 128}
WITH_A_HEAD = """
import sys, torch, transformers
torch.manual_seed(0)
kind, labels = getattr(transformers, "AutoModelFor" + sys.argv[3]), int(sys.argv[4])
kind.from_pretrained(sys.argv[1], num_labels=labels).save_pretrained(sys.argv[2])
"""
OF_IMAGES = """
import json, pathlib, sys, torch, transformers
torch.manual_seed(0)
sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
sizes |= dict(image_size=32, patch_size=8)
if sys.argv[2] == "resnet":
    sizes = dict(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 2], layer_type="basic")
config = transformers.AutoConfig.for_model(sys.argv[2], num_labels=10, initializer_range=0.1, **sizes)
kind = transformers.AutoModel if sys.argv[2] == "dinov2" else transformers.AutoModelForImageClassification
model = kind.from_config(config)
for weight in model.state_dict().values():
    if weight.ndim == 1:
        weight.add_(0.1 * torch.rand_like(weight))
model.save_pretrained(sys.argv[1])
settings = dict(image_processor_type="ViTImageProcessor", size=dict(height=32, width=32))
settings |= dict(image_mean=[0.5] * 3, image_std=[0.5] * 3)
pathlib.Path(sys.argv[1], "preprocessor_config.json").write_text(json.dumps(settings))
"""


@pytest.fixture
def made(pool, settings):
    def make(model, backend="onnxruntime", **convert):
        return pool.wait(artifact_of({"model": str(model)}, {"backend": backend, "convert": convert}, pool, settings))[
            1
        ]

    return make


@pytest.fixture
def checked(run):
    def check(model, backend, *paths, inputs=INPUTS, dtypes=("float32",)):
        variants = {str(n): {"backend": backend, "path": str(x), "dtypes": dtypes} for n, x in enumerate(paths)}
        return run({"model": str(model)}, variants, inputs=inputs).cells

    return check


@pytest.fixture
def with_a_head(folders, script, tmp_path):
    def make(kind, labels, architecture=BERT):
        model = shutil.copytree(seeded := folders(architecture)[0], tmp_path / kind)
        script(WITH_A_HEAD, seeded, model, kind, labels)
        return model

    return make


@pytest.fixture
def of_images(script):
    return lambda family: made_once(family, lambda folder: script(OF_IMAGES, folder, family))


def with_reversed(*names):
    """Changes a graph so that the values of its outputs of these names come in the opposite order."""

    def change(model):
        import onnx

        for node in (node for node in model.graph.node if node.output[0] in names):
            node.output[0] += "/before"
        for name in names:
            ends = [
                onnx.helper.make_node("Constant", [], [f"{name}/{n}"], value_ints=[x])
                for n, x in enumerate((-1, -9999, -1, -1))
            ]
            model.graph.node.extend(
                [*ends, onnx.helper.make_node("Slice", [f"{name}/before", *(x.output[0] for x in ends)], [name])]
            )

    return change


@pytest.mark.parametrize(
    ("kind", "labels", "output", "what"),
    [("TokenClassification", 4, "logits", "labellings"), ("QuestionAnswering", 2, "end_logits", "answers")],
)
def test_a_head_that_scores_each_token(checked, made, with_a_head, tmp_path, kind, labels, output, what):
    export = made(model := with_a_head(kind, labels))
    sound, wrong = checked(
        model, "onnxruntime", export, edited_export(export, tmp_path / "wrong", with_reversed(output))
    )
    assert (sound.verdict, probes(sound)["head"], sound.effect.what, sound.effect.changed) == ("pass", "pass", what, 0)
    assert (wrong.verdict, wrong.reason.endswith("[head]"), wrong.effect.changed > 0) == ("drift", True, True)

    def shift_a_bias(tensors):
        tensors["classifier.bias" if labels > 2 else "qa_outputs.bias"][0] += 0.5

    copy, shifted = (
        shutil.copytree(model, tmp_path / "copy"),
        edited_checkpoint(model, tmp_path / "shifted", weights=shift_a_bias),
    )
    assert [cell.verdict for cell in checked(model, "transformers", copy, shifted)] == ["pass", "drift"]


@pytest.mark.parametrize(
    ("family", "output"), [("vit", "logits"), ("resnet", "logits"), ("dinov2", "last_hidden_state")]
)
def test_an_image_encoder(checked, made, of_images, tmp_path, family, output):
    export = made(model := of_images(family))
    other_mean = shutil.copytree(export, tmp_path / "mean")
    own = json.loads((export / "preprocessor_config.json").read_text()) | {"image_mean": [0.485, 0.456, 0.406]}
    file, nested = other_mean / "preprocessor_config.json", other_mean / "processor_config.json"
    nested.write_text(json.dumps({"image_processor": own})) if family == "vit" else file.write_text(json.dumps(own))
    reversed_output = edited_export(export, tmp_path / "reversed", with_reversed(output))
    sound, wrong, normalized = checked(model, "onnxruntime", export, reversed_output, other_mean, inputs={})
    assert (sound.verdict, sound.not_examined, wrong.verdict) == ("pass", [], "drift"), sound.reason
    assert (normalized.verdict, "image_mean is [0.485" in normalized.reason) == ("drift", True)
    assert probes(normalized)["image-colours"] == "drift"
    (copy,) = checked(model, "transformers", shutil.copytree(model, tmp_path / "copy"), inputs={})
    assert copy.verdict == "pass", copy.reason


def test_an_image_classifier_in_int8_and_as_a_checkpoint_on_the_users_images(checked, made, of_images, tmp_path):
    from PIL import Image

    Image.new("RGB", (50, 30), (200, 30, 90)).save(file := tmp_path / "red.jpg")
    model, inputs = of_images("vit"), {"images": [str(file)]}
    cells = checked(model, "onnxruntime", made(model, quantization="int8"), inputs=inputs, dtypes=["float32", "int8"])
    cells += checked(model, "transformers", shutil.copytree(model, tmp_path / "copy"), inputs=inputs)
    assert [(cell.verdict, cell.outputs[0].input) for cell in cells] == [("pass", "red.jpg")] * 3, [
        x.reason for x in cells
    ]


@pytest.mark.parametrize("kind", ["detr", "clip", "wav2vec2"])
def test_a_task_that_cannot_be_checked_is_refused_before_recording(run, tmp_path, kind):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{kind}"}}')
    with pytest.raises(HarnessError, match="cannot be checked"):
        run({"model": str(tmp_path)}, {"x": {"backend": "onnxruntime"}})


@pytest.mark.needs("llama.cpp")
def test_a_reranker_is_run_as_llama_cpp_ranks(checked, made, with_a_head, tmp_path):
    from safetensors.numpy import load_file

    model = with_a_head("SequenceClassification", 1, BERT | {"type_vocab_size": 1, "vocab_size": 30522})
    for file in Path(snapshot_download(MINILM, allow_patterns="token*.json")).glob("token*.json"):
        shutil.copyfile(file, model / file.name)
    stock, weights = made(model, "llama.cpp") / "model.gguf", load_file(model / "model.safetensors")
    pooler = {f"cls.{kind}": np.array(weights[f"bert.pooler.dense.{kind}"]) for kind in ("weight", "bias")}
    whole = edited_gguf(stock, tmp_path / "whole.gguf", tensors=lambda tensors: tensors.update(pooler))
    sound, lacking = checked(model, "llama.cpp", whole, stock, inputs={})
    assert (sound.verdict, probes(sound)["head"], sound.effect.of) == ("pass", "pass", 6), sound.reason
    assert (lacking.verdict, "pooler" in lacking.reason) == ("drift", True), lacking.reason


@pytest.mark.needs("llama.cpp")
def test_a_decoder_that_embeds(checked, made, folders, tmp_path):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "head_dim": 32,
    }
    seeded, _ = folders(
        sizes | {"model_type": "qwen3", "num_key_value_heads": 1, "vocab_size": 49152, "tie_word_embeddings": True}
    )
    model = as_embedder(with_a_real_tokenizer(seeded, tmp_path / "decoder"), tmp_path / "embedder")
    file = made(model, "llama.cpp") / "model.gguf"
    last = edited_gguf(file, tmp_path / "last.gguf", metadata={"qwen3.pooling_type": 3})
    sound, wrong = checked(model, "llama.cpp", file, last, inputs={"long_cap": 128})
    assert (sound.verdict, probes(sound)["head"], sound.worst_cosine > 0.9999) == ("pass", "pass", True), sound.reason
    assert (wrong.verdict, "is lasttoken, and the reference pools by mean" in wrong.reason) == ("drift", True)
