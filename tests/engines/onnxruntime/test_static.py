"""Exports that ONNX Runtime's own tools have quantized: static int8, and weights in 4 bits."""

import numpy as np
import pytest

from tests.conftest import ASSETS
from tests.helpers import artifact_of, unexamined
from tests.models import BERT
from tests.planted.artifacts import edited_export
from tests.planted.checkpoints import edited_checkpoint
from tests.quantize_onnx import BLOCKS, quantized_export

ROWS = [np.random.default_rng(length).integers(4, 512, length).tolist() for length in range(8, 136, 4)]


@pytest.fixture
def made(pool, settings, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ASSETS / "genai")  # the 4-bit quantizer needs onnx-ir
    _, export = pool.wait(artifact_of({"architecture": BERT}, {"backend": "onnxruntime"}, pool, settings))
    return lambda scheme: quantized_export(export, tmp_path / scheme, scheme, ROWS)


def served(dtypes, **paths):
    return {name: {"backend": "onnxruntime", "dtypes": dtypes, "path": str(path)} for name, path in paths.items()}


def times(factor, is_it):
    def change(model):
        from onnx import numpy_helper

        tensor = next(x for x in model.graph.initializer if is_it(x.name))
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(tensor) * factor), tensor.name))

    return change


@pytest.mark.parametrize("scheme", ["products", "inputs of products", *BLOCKS])
def test_a_sound_file_passes_with_nothing_unexamined(run, made, scheme):
    cells = run(BERT, served(["float32"] if scheme == "4 bits" else ["float32", "int8"], x=made(scheme))).cells
    assert [(cell.reason, unexamined(cell)) for cell in cells if cell.verdict != "pass"] == []


def test_the_defaults_fail_and_the_operators_that_do_the_harm_are_named(run, made):
    (cell,) = run(BERT, served("int8", x=made("defaults"))).cells
    assert cell.failed and "rounding the activations of Add" in cell.reason


@pytest.mark.parametrize(("factor", "said"), [(0.1, "clips"), (40, "is far too wide")])
def test_a_wrong_activation_scale_names_its_module(run, made, tmp_path, factor, said):
    change = times(factor, lambda name: "layer.1/output/dense/MatMul_output_0_scale" in name)
    (cell,) = run(BERT, served("int8", x=edited_export(made("products"), tmp_path / "wrong", change))).cells
    assert cell.failed and f"an activation scale of encoder.layer.1.output.dense {said}" in cell.reason


def test_wrong_scales_of_4_bits_name_their_matrix(run, made, tmp_path):
    wrong = edited_export(made("4 bits"), tmp_path / "wrong", times(1.1, lambda name: name.endswith("_scales")))
    (cell,) = run(BERT, served("float32", x=wrong)).cells
    assert cell.failed and ".weight is scaled by 1." in cell.reason


def test_a_bias_of_zeros_that_the_export_leaves_out_pairs_with_nothing(run, folders, tmp_path):
    """As the pooler's in sentence-transformers' models."""
    model = edited_checkpoint(folders(BERT)[0], tmp_path / "model", weights=lambda x: x["pooler.dense.bias"].fill(0))
    (cell,) = run({"model": str(model)}, {"x": {"backend": "onnxruntime"}}).cells
    assert cell.verdict == "pass", cell.reason
