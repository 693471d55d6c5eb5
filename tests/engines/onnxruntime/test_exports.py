"""Exports on a real ONNX Runtime, made by Optimum and by its own quantizer."""

import shutil

import pytest

from harness import registry
from harness.engine import EngineOptions
from harness.support.errors import HarnessError
from tests.helpers import artifact_of, probes, verdicts
from tests.models import BART, BERT, GPT2, T5
from tests.planted.artifacts import frozen_export
from tests.planted.catalogue import fine_tune
from tests.planted.checkpoints import edited_checkpoint


def exported(dtypes=("float32",), **convert):
    return {"backend": "onnxruntime", "dtypes": dtypes, "convert": convert}


def served(path, dtypes=("float32",), **more):
    return {"backend": "onnxruntime", "dtypes": dtypes, "path": str(path), **more}


@pytest.fixture
def made(pool, settings):
    def make(model, **convert):
        reference = {"architecture": model} if isinstance(model, dict) else {"model": str(model)}
        return pool.wait(artifact_of(reference, exported(**convert), pool, settings))

    return make


@pytest.mark.parametrize("model", [GPT2, T5, BERT], ids=lambda model: model["model_type"])
@pytest.mark.slow
def test_sound_exports_pass_in_each_scheme(run, model):
    variants = {"plain": exported(), "int8": exported(["float32", "int8"], quantization="int8")}
    if model is GPT2:
        variants |= {"half": exported(["float16"], quantization="float16"), "uncached": exported(cache=False)}
    cells = run(model, variants).cells
    assert [(cell.variant, cell.reason) for cell in cells if cell.verdict != "pass"] == []
    assert {(probes(cell)["weights"], probes(cell)["unoptimized"]) for cell in cells} == {("pass", "pass")}
    assert ("prefill" in probes(cells[0])) == (model is not BERT)
    assert cells[1].hides_below < 1e-3 < cells[2].hides_below


@pytest.mark.slow
def test_the_bias_of_barts_logits_is_one_of_its_weights(run, made, tmp_path):
    def shift(tensors):
        tensors["final_logits_bias"][0, 500] += 1

    source, sound = made(BART)
    shifted = edited_checkpoint(source, tmp_path / "shifted", weights=shift)
    variants = {"export": served(sound), "shifted export": served(made(shifted)[1])}
    for name, path in {"copy": edited_checkpoint(source, tmp_path / "copy"), "shifted copy": shifted}.items():
        variants[name] = {"backend": "transformers", "path": str(path)}
    cells = run(BART, {name.replace(" ", "-"): x for name, x in variants.items()}).cells
    found = [(cell.verdict, "final_logits_bias" in cell.reason) for cell in cells]
    assert found == [("pass", False), ("drift", True)] * 2, [cell.reason for cell in cells]


@pytest.mark.parametrize(
    ("model", "name"), [(GPT2, "position_ids"), (GPT2, "attention_mask"), (BERT, "attention_mask")]
)
@pytest.mark.slow
def test_what_tracing_froze_fails_in_a_batch_only(run, made, tmp_path, model, name):
    (cell,) = run(model, {"x": served(frozen_export(made(model)[1], tmp_path / "frozen", name))}).cells
    assert (cell.failed, probes(cell)["random"], probes(cell)["single"]) == (True, "drift", "pass")


@pytest.mark.slow
def test_another_checkpoint_and_a_wrong_graph_fail_in_int8(run, made, tmp_path):
    source, _ = made(BERT)
    base = edited_checkpoint(source, tmp_path / "base", weights=fine_tune)
    tanh = edited_checkpoint(source, tmp_path / "tanh", config={"hidden_act": "gelu_new"})
    other, wrong = run(BERT, {x.name: served(made(x, quantization="int8")[1]) for x in (base, tanh)}).cells
    assert "another checkpoint" in other.reason
    assert (wrong.verdict, wrong.link) == ("drift", "graph")
    files = {"sound": made(BERT, quantization="int8")[1], "wrong": made(tanh, quantization="int8")[1]}
    in_place = run(BERT, {name: served(path, load={"fold_constants": False}) for name, path in files.items()})
    assert [cell.verdict for cell in in_place.cells] == ["pass", "drift"]


def test_transformers_js_layout_with_external_data(run, made, tmp_path):
    import onnx

    (folder := tmp_path / "js/onnx").mkdir(parents=True)
    shutil.copy(made(BERT)[1] / "model.onnx", folder)
    model = onnx.load(made(BERT, quantization="int8")[1] / "model.onnx")
    onnx.save(model, file := folder / "model_quantized.onnx", save_as_external_data=True, location="weights_data")
    engine = registry.for_check(None, folder.parent)
    assert [engine.open(x, EngineOptions()).precisions("cpu") for x in (folder.parent, file)] == [
        ["float32"],
        ["float32", "quantized"],
    ]
    report = run(BERT, {"folder": served(folder.parent), "file": served(file, ["float32", "int8"])})
    assert [cell.reason for cell in report.cells if cell.verdict != "pass"] == []


@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
@pytest.mark.slow
def test_the_quantizers_own_defaults_pass_with_or_without_vnni(run, made, tmp_path, weights):
    from onnxruntime import quantization

    file = tmp_path / "q.onnx"
    quantization.quantize_dynamic(made(GPT2)[1] / "model.onnx", file, weight_type=quantization.QuantType[weights])
    assert set(verdicts(run(GPT2, {"x": served(file, ["float32", "int8"])})).values()) == {"pass"}


def test_a_scheme_that_cannot_be_simulated_and_a_fallback_are_not_passes(run, made, tmp_path):
    import numpy as np
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.ones((1, 4), np.int64))])

        def get_next(self):
            return next(self.batches, None)

    _, folder = made(BERT)
    static = tmp_path / "static.onnx"
    options = {"op_types_to_quantize": ["MatMul"], "quant_format": quantization.QuantFormat.QOperator}
    quantization.quantize_static(folder / "model.onnx", static, Calibration(), **options)
    variants = {
        "cannot simulate": served(static, ["int8"]),
        "has no CUDA": served(folder, load={"provider": "CUDAExecutionProvider"}),
        "gave the whole graph to CPU": served(folder, load={"provider": "AzureExecutionProvider"}),
    }
    report = run(BERT, variants)
    assert [(cell.verdict, cell.variant in cell.reason) for cell in report.cells] == [
        ("inconclusive", True),
        ("skip", True),
        ("skip", True),
    ]
    assert report.exit_status == 3


def test_a_wrong_call_gets_one_line(run, made, tmp_path):
    content = (made(BERT)[1] / "model.onnx").read_bytes()
    for words, broken in {"cut short": content[:-5000], "not an ONNX": b"", "LFS": b"version https://git-lfs"}.items():
        (bad := tmp_path / "bad.onnx").write_bytes(broken)
        with pytest.raises(HarnessError, match=words):
            registry.for_check(None, bad).open(bad, EngineOptions())
    with pytest.raises(HarnessError, match="of the kind encoder, and the reference is decoder"):
        run(GPT2, {"x": served(made(BERT)[1])})
    with pytest.raises(HarnessError, match="no decoder_model.onnx beside it"):
        run(T5, {"x": served(shutil.copy(made(T5)[1] / "encoder_model.onnx", tmp_path))})


def test_special_tokens_that_only_the_tokenizers_config_names_are_no_fault(run, folders):
    inputs = {"prompts": ["▁5 ▁6"], "max_new_tokens": 4, "long_cap": 130}
    (cell,) = run({"model": str(folders(GPT2)[0])}, {"x": {"backend": "onnxruntime"}}, inputs=inputs).cells
    assert (cell.verdict, probes(cell)["tokenizer"]) == ("pass", "pass")
